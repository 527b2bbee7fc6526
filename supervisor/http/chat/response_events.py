"""Writes a run in OpenAI's Responses format: a list of output items, and the events that build it.

An event's sequence number depends only on the log before it. So to resume a stream, the run is
rendered again from its start, and the events up to `starting_after` are not sent. A response that
is not streamed is built in the same way, by rendering the whole run and sending no events.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from supervisord_lite.runtime.chat import Reasoning, Source, ToolCall, ToolResult, Usage
from supervisord_lite.runtime.chat.conversation import as_text
from supervisord_lite.runtime.chat.parts import Part

from ...core.errors import Error, RunCancelled, RunFailed
from ...core.records import Batch, Run
from ..formats import line_of
from . import openai
from .answers import Answer, joined, too_long

type Item = dict[str, Any]

SEND_NOTHING = 2**62  # a value of `starting_after` that suppresses every event

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "mcp_call": "mcp"}


class ResponseEvents(Answer):
    def __init__(
        self,
        run: Run,
        head: dict[str, Any],
        limit: int,
        starting_after: int = -1,
        voided: Sequence[range] = (),
    ) -> None:
        """`head` has the response's fixed fields. `limit` is the most bytes of events to render."""
        super().__init__(voided)
        self.status = "queued" if head["background"] else "in_progress"
        self.error: Error | None = None
        self.output: list[Item] = []
        self._run, self._head, self._limit, self._size = run, head, limit, 0
        self._number, self._starting_after = -1, starting_after
        # The last item's text or summary part, while it is still being added to.
        self._open_part: Item | None = None
        self._pieces: list[str] = []  # the text of that part so far
        self._sources: list[Item] = []  # citations that are not yet attached to a message
        # The index in `output` of each call that the handler runs itself and that has no result
        # yet.
        self._calls: dict[str, int] = {}
        self.opening = self._event("response.created", response=self.response())
        self.status = "in_progress"
        self.opening += self._event("response.in_progress", response=self.response())

    def response(self) -> dict[str, Any]:
        if self._open_part is not None:
            self._open_part["text"] = "".join(self._pieces)
        usage, error = self.usage or Usage(0, 0), self.error
        tokens = {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }
        # The format has a fixed list of codes, so our own code goes in `reason`.
        failure = error and {
            "code": "server_error",
            "message": error.message,
            "reason": error.reason,
        }
        return self._head | {
            "status": self.status,
            "error": failure,
            "incomplete_details": None,
            "output": self.output,
            "usage": tokens if self.is_over else None,
        }

    def render(self, batch: Batch) -> bytes:
        self._size += len(batch.data)
        if self._size > self._limit and not self.is_over:
            self.is_over = True
            return self.fail(too_long(self._limit))
        return super().render(batch)

    def text(self, strings: bytes) -> bytes:
        written = self._ensure_open("message") + self._cite()
        self._pieces.append(joined(strings))
        lines = strings.split(b"\n")
        first, self._number = self._number + 1, self._number + len(lines)
        skipped = max(self._starting_after + 1 - first, 0)
        wanted = list(enumerate(lines[skipped:], first + skipped))
        event = (
            b'event: response.output_text.delta\ndata: {"type":"response.output_text.delta",'
            b'"sequence_number":%%d,%b,"logprobs":[],"delta":%%b}\n\n'
        ) % line_of(self._place())[1:-1]
        return written + (event * len(wanted)) % tuple(chain.from_iterable(wanted))

    def part(self, part: Part) -> bytes | None:
        match part:
            case Reasoning():
                written = self._ensure_open("reasoning")
                self._pieces.append(part.text)
                return written + self._text_event("reasoning_summary_text.delta", delta=part.text)
            case Source():
                self._sources.append({"type": "url_citation"} | openai.citation(part))
                return self._cite()
            case ToolCall(for_client=True):
                return self._call("function_call", part) + self._done(
                    len(self.output) - 1, "completed"
                )
            case ToolCall():  # `mcp_call` is the format's only item for a call that the server runs
                self._calls[part.id] = len(self.output)
                return self._call("mcp_call", part, server_label=self._head["model"])
            case ToolResult() if part.id in self._calls:
                return self._end_call(part)
        return None

    def finish(self) -> bytes:
        written = self._close("completed")
        self.status = "completed"
        if messages := [item for item in self.output if item["type"] == "message"]:
            messages[-1]["content"][0]["annotations"] += self._sources
        return written + self._event("response.completed", response=self.response())

    def fail(self, error: Error) -> bytes:
        if isinstance(error, RunFailed):
            written = self._close("incomplete")
            self.status = "cancelled" if isinstance(error, RunCancelled) else "failed"
            self.error = error
            return written + self._event("response.failed", response=self.response())
        # This error ends the stream but not the run. Raise the sequence number, so that the event
        # is sent even to a client that resumed from a later point.
        self._number = max(self._number, self._starting_after)
        fields = openai.error_of(error)
        outer = {name: fields[name] for name in ("code", "message", "param")}
        return self._event("error", **outer, error=fields)

    def on_read_error(self, error: Error) -> bytes:
        """Drops the connection if the failure is temporary and the client can resume the stream.

        An `error` event would take a sequence number that the next stream gives to another event.
        """
        if self._head["background"] and error.http_status == 503:
            raise ConnectionAbortedError
        return self.fail(error)

    def _ensure_open(self, kind: str) -> bytes:
        """Starts a "message" or "reasoning" item, unless one of that kind is already open."""
        if self._open_part is not None and self.output[-1]["type"] == kind:
            return b""
        parts: list[Item] = []
        if kind == "message":
            written = self._add(kind, role="assistant", content=parts)
            part: Item = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            written = self._add(kind, summary=parts)
            part = {"type": "summary_text", "text": ""}
        parts.append(part)
        self._open_part, self._pieces = part, []
        name = "content_part" if kind == "message" else "reasoning_summary_part"
        return written + self._text_event(f"{name}.added", part=part)

    def _close(self, status: str) -> bytes:
        """Ends the open text or summary, if there is one."""
        if (part := self._open_part) is None:
            return b""
        part["text"], self._open_part, self._pieces = "".join(self._pieces), None, []
        if self.output[-1]["type"] == "message":
            written = self._text_event("output_text.done", text=part["text"], logprobs=[])
            written += self._text_event("content_part.done", part=part)
        else:
            written = self._text_event("reasoning_summary_text.done", text=part["text"])
            written += self._text_event("reasoning_summary_part.done", part=part)
        return written + self._done(len(self.output) - 1, status)

    def _cite(self) -> bytes:
        """Attaches the pending sources to the open message. With none open, they stay pending."""
        if not self._sources or self._open_part is None or self.output[-1]["type"] != "message":
            return b""
        annotations, written = self._open_part["annotations"], []
        for annotation in self._sources:
            fields = {"annotation_index": len(annotations), "annotation": annotation}
            written.append(self._text_event("output_text.annotation.added", **fields))
            annotations.append(annotation)
        self._sources = []
        return b"".join(written)

    def _call(self, kind: str, call: ToolCall, **fields: Any) -> bytes:
        written = self._add(kind, call_id=call.id, name=call.name, arguments="", **fields)
        item, arguments = self.output[-1], as_text(call.arguments)
        item["arguments"] = arguments
        place = {"item_id": item["id"], "output_index": len(self.output) - 1}
        written += self._event(f"response.{kind}_arguments.delta", **place, delta=arguments)
        return written + self._event(
            f"response.{kind}_arguments.done", **place, arguments=arguments
        )

    def _end_call(self, result: ToolResult) -> bytes:
        index, output = self._calls.pop(result.id), as_text(result.output)
        if result.outcome == "success":
            self.output[index]["output"] = output
            return self._done(index, "completed")
        self.output[index]["error"] = {"type": "mcp_tool_execution_error", "content": output}
        return self._done(index, "failed")

    def _add(self, kind: str, **fields: Any) -> bytes:
        written, index = self._close("completed"), len(self.output)
        name = f"{_ID_PREFIXES[kind]}_{self._run.id}_{index}"
        self.output.append(item := {"id": name, "type": kind, "status": "in_progress", **fields})
        return written + self._event("response.output_item.added", output_index=index, item=item)

    def _done(self, index: int, status: str) -> bytes:
        item = self.output[index]
        item["status"] = status
        return self._event("response.output_item.done", output_index=index, item=item)

    def _place(self) -> dict[str, Any]:
        """Returns the fields by which an event refers to the last item's text or summary."""
        item = self.output[-1]
        inner = "content_index" if item["type"] == "message" else "summary_index"
        return {"item_id": item["id"], "output_index": len(self.output) - 1, inner: 0}

    def _text_event(self, kind: str, **fields: Any) -> bytes:
        return self._event(f"response.{kind}", **self._place(), **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._number += 1
        if self._number <= self._starting_after:
            return b""
        data = line_of({"type": kind, "sequence_number": self._number, **fields})
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def run_in(item_id: str) -> str:
    """The id of the run that an item is from."""
    return item_id.partition("_")[2].partition("_")[0]
