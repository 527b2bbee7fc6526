"""Writes a run as the chunks from which the AI SDK builds an assistant's message."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json, to_builtins

from supervisord_lite.runtime import chat
from supervisord_lite.runtime.chat.conversation import as_text
from supervisord_lite.runtime.chat.parts import Part

from ...core.errors import Error, RunCancelled
from ...core.records import Batch
from ..formats import line_of
from .answers import END, Answer, each_line, rewound

type UiPart = dict[str, Any]

_OUTPUT_STATES = ("output-available", "output-error", "output-denied")


class Chunks(Answer):
    def __init__(self, voided: Sequence[range] = (), approved: Collection[str] = ()) -> None:
        """No approval is requested for the tool calls whose ids are in `approved`."""
        super().__init__(voided)
        self.approvals: set[str] = set()  # the ids of the approvals requested so far
        self._approved = approved
        # The ids of the tool calls sent so far; the client throws on a chunk about any other call.
        self._calls: set[str] = set()
        self._has_client_calls = False
        self._open: str | None = None  # "text" or "reasoning", while such a part is open
        self._count = 0  # the number of text and reasoning parts, which gives their ids
        self._cursor = 0  # the id of the next event

    def render(self, batch: Batch) -> bytes:
        """Renders the batch and, once an approval has been requested, updates the `cursor`."""
        self._cursor = batch.last_id + 1
        written = super().render(batch)
        if written and self._metadata() and not self.is_over:
            written += chunk(type="message-metadata", messageMetadata=self._metadata())
        return written

    def text(self, strings: bytes) -> bytes:
        return self._append("text", strings)

    def part(self, part: Part) -> bytes:
        if isinstance(part, chat.Reasoning):
            return self._append("reasoning", line_of(part.text))
        fields = self._chunk_of(part)
        # A chunk that is transient, or only updates an earlier part, does not end the open text.
        is_change = fields.get("transient") or fields["type"].startswith(("tool-out", "tool-app"))
        if fields["type"] == "tool-approval-request" and fields["approvalId"] in self._approved:
            return b""
        return (b"" if is_change else self.close()) + chunk(**fields)

    def other_events(self, name: str, lines: bytes) -> bytes:
        head = b'data: {"type":%b,"data":' % json.encode(f"data-{name}")
        return self.close() + each_line(lines, head, b"}\n\n")

    def finish(self) -> bytes:
        return self._finish("tool-calls" if self._has_client_calls else "stop")

    def pause(self) -> bytes:
        """Ends the stream but not the run, as a client sends approvals only after a stream ends."""
        self.is_over = True
        return self._finish("tool-calls")

    def fail(self, error: Error) -> bytes:
        if isinstance(error, RunCancelled):
            return self.close() + chunk(type="abort") + END
        return self.close() + chunk(type="error", errorText=error.message) + END

    def on_rewind(self) -> bytes:
        """Tells the client to discard the current step.

        Version 6 of the `ai` package does not know this chunk, and raises an error that quotes
        `reason`.
        """
        return chunk(type="reset-step", reason=rewound().message)

    def on_read_error(self, error: Error) -> bytes:
        """Drops the connection if the failure is temporary.

        The client resumes after a broken connection, but never after an `error` chunk.
        """
        if error.http_status == 503:
            raise ConnectionAbortedError
        return self.fail(error)

    def close(self) -> bytes:
        """Ends the open text or reasoning part, if there is one."""
        kind, self._open = self._open, None
        return chunk(type=f"{kind}-end", id=str(self._count)) if kind else b""

    def earlier(self, parts: Iterable[UiPart]) -> bytes:
        """Returns chunks that rebuild the parts that the message had before this run."""
        return b"".join([self._rebuild(part) + self.close() for part in parts])

    def _append(self, kind: str, strings: bytes) -> bytes:
        start = b""
        if self._open != kind:
            start = self.close()
            self._open, self._count = kind, self._count + 1
            start += chunk(type=f"{kind}-start", id=str(self._count))
        head = b'data: {"type":"%b-delta","id":"%d","delta":' % (kind.encode(), self._count)
        return start + each_line(strings, head, b"}\n\n")

    def _chunk_of(self, part: Part) -> dict[str, Any]:
        match part:
            case chat.ToolCall():
                self._calls.add(part.id)
                self._has_client_calls |= part.for_client
                call = {"toolCallId": part.id, "toolName": part.name, "input": _input_of(part)}
                return {
                    "type": "tool-input-available",
                    "providerExecuted": not part.for_client,
                } | call
            case chat.ToolResult() if part.id in self._calls:
                return _output_of(part) | {"toolCallId": part.id}
            case chat.Approval() if part.id in self._calls:
                self.approvals.add(part.id)
                return {
                    "type": "tool-approval-request",
                    "approvalId": part.id,
                    "toolCallId": part.id,
                }
            case chat.Source():
                return {
                    "type": "source-url",
                    "sourceId": part.url,
                    "url": part.url,
                } | _without_nulls(title=part.title)
            case chat.File():
                return {"type": "file", "url": part.url, "mediaType": part.media_type}
            case chat.Data():
                options = _without_nulls(id=part.id, transient=part.transient or None)
                return {"type": f"data-{part.name}", "data": part.data} | options
        return {"type": f"data-{part.event_name}", "data": to_builtins(part)}

    def _rebuild(self, part: UiPart) -> bytes:
        kind = part["type"]
        if kind in ("text", "reasoning"):
            return self._append(kind, line_of(part.get("text", "")))
        if kind == "step-start":
            return chunk(type="start-step")
        if "toolCallId" not in part:
            return chunk(**part)
        self._calls.add(part["toolCallId"])
        call = {"toolCallId": part["toolCallId"]}
        # Send the input as a stream. A complete input would make the client call its tool again.
        written = chunk(
            type="tool-input-start",
            toolName=part.get("toolName", kind.removeprefix("tool-")),
            **call,
            **_without_nulls(dynamic=kind == "dynamic-tool" or None),
            **_pick(part, "providerExecuted"),
        )
        text = json.encode(part.get("input", {})).decode()
        written += chunk(type="tool-input-delta", inputTextDelta=text, **call)
        if (state := part.get("state")) in _OUTPUT_STATES:
            written += chunk(type=f"tool-{state}", **call, **_pick(part, "output", "errorText"))
        return written

    def _metadata(self) -> dict[str, Any]:
        return {"cursor": self._cursor} if self.approvals else {}

    def _finish(self, reason: str) -> bytes:
        metadata = self._metadata()
        if usage := self.usage:
            metadata["usage"] = {
                "inputTokens": usage.input_tokens,
                "outputTokens": usage.output_tokens,
                "totalTokens": usage.input_tokens + usage.output_tokens,
            }
        fields = _without_nulls(finishReason=reason, messageMetadata=metadata or None)
        return self.close() + chunk(type="finish", **fields) + END


def chunk(**fields: Any) -> bytes:
    return b"data: %b\n\n" % line_of(fields)


def _input_of(call: chat.ToolCall) -> Any:
    """Returns the call's arguments, decoded. If a model gave invalid JSON, they stay as text."""
    if isinstance(call.arguments, str):
        with suppress(DecodeError):
            return json.decode(call.arguments)
    return call.arguments


def _output_of(result: chat.ToolResult) -> dict[str, Any]:
    if result.outcome == "success":
        return {"type": "tool-output-available", "output": result.output}
    if result.outcome == "error":
        return {"type": "tool-output-error", "errorText": as_text(result.output)}
    return {"type": "tool-output-denied"}


def _without_nulls(**fields: Any) -> dict[str, Any]:
    """Drops the fields that are None, because the client rejects null for an optional field."""
    return {name: value for name, value in fields.items() if value is not None}


def _pick(part: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: part[name] for name in names if name in part}
