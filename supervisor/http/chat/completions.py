"""The route of OpenAI's chat completions.

The format can't express a tool call that the handler runs itself, so those are left out.
"""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from msgspec import Struct, json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from supervisord_lite.runtime.chat import Reasoning, Source, ToolCall, Usage
from supervisord_lite.runtime.chat.conversation import call_of
from supervisord_lite.runtime.chat.parts import Part

from ...core.errors import Error
from ..formats import line_of
from ..requests import read_fields
from ..responses import answer, while_connected
from . import answers, openai
from .answers import END, Answer, AnswerStream, each_line, voided_by
from .gate import Gate
from .openai import BadField


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _RequestFields(Struct):
    model: str
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    logprobs: bool | None = None
    modalities: list[str] | None = None

    def check(self) -> None:
        if self.n not in (None, 1):
            raise BadField("n", "must be 1, as a run has one answer")
        if self.logprobs:
            raise BadField(
                "logprobs", "is not supported, as handlers don't yield log probabilities"
            )
        if set(self.modalities or ()) - {"text"}:
            raise BadField("modalities", "can only be text")


class Completions:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._sessions = gate.sessions

    def routes(self) -> list[Route]:
        return [
            self._gate.route("POST", "/v1/chat/completions", "send", self._complete, openai.refuse)
        ]

    async def _complete(self, request: Request, cleanup: AsyncExitStack) -> Response:
        with self._gate.bodies.of(request) as body:
            text = await body.message()
            wanted = read_fields(text, _RequestFields)
            wanted.check()
            call = await openai.start(self._gate, request, cleanup, wanted.model, text)
        del text  # free the body, as the store has it and the wait may be long
        cleanup.push_async_callback(openai.cancel_if_abandoned, self._sessions, call)
        created = openai.created_at(call.run)
        head = {"id": f"chatcmpl-{call.run.id}", "created": created, "model": wanted.model}
        if wanted.stream:
            voided = await openai.voided_so_far(self._sessions, call)
            with_usage = bool(wanted.stream_options and wanted.stream_options.include_usage)
            chunks = _Chunks(voided, head, with_usage=with_usage)
            return AnswerStream(call.reader, chunks, call.headers, chunks.opening)
        gathering = answers.read_all(answers.to_the_end(call.reader), self._sessions.limits.event)
        batches = await while_connected(request.receive, gathering)
        whole = _Whole(voided_by(batches))
        for batch in batches:
            whole.render(batch)
        return answer(head | whole.fields(), 200, call.headers)


class _Completion(Answer):
    """Collects the tool calls and citations, for both the streamed and the whole answer."""

    def __init__(self, voided: Sequence[range]) -> None:
        super().__init__(voided)
        self.calls: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []

    def add(self, delta: dict[str, Any]) -> bytes:
        """Adds a delta to the message, and returns the bytes to send for it."""
        return b""

    def part(self, part: Part) -> bytes | None:
        match part:
            case Reasoning():
                return self.add({"reasoning_content": part.text})
            case ToolCall(for_client=True):
                self.calls.append(call := call_of(part.id, part.name, part.arguments))
                return self.add({"tool_calls": [{"index": len(self.calls) - 1} | call]})
            case Source():
                cited = openai.citation(part)
                self.annotations.append({"type": "url_citation", "url_citation": cited})
                return b""
        return None

    @property
    def finish_reason(self) -> str:
        return "tool_calls" if self.calls else "stop"

    @property
    def tokens(self) -> dict[str, int]:
        usage = self.usage or Usage(0, 0)
        return {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }


class _Chunks(_Completion):
    def __init__(self, voided: Sequence[range], head: dict[str, Any], *, with_usage: bool) -> None:
        super().__init__(voided)
        self._with_usage = with_usage
        self._head = b"data: {%b," % line_of(head | {"object": "chat.completion.chunk"})[1:-1]
        self._delta = self._head + b'"choices":[{"index":0,"delta":'
        self.opening = self.add({"role": "assistant", "content": ""})

    def add(self, delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
        ending = b',"finish_reason":%b}]}\n\n' % json.encode(finish_reason)
        return self._delta + line_of(delta) + ending

    def text(self, strings: bytes) -> bytes:
        return each_line(strings, self._delta + b'{"content":', b'},"finish_reason":null}]}\n\n')

    def finish(self) -> bytes:
        # All the annotations come at once, as OpenAI's client can't merge two lists of them.
        cited = {"annotations": self.annotations} if self.annotations else {}
        usage = self._head + b'"choices":[],"usage":%b}\n\n' % json.encode(self.tokens)
        return self.add(cited, self.finish_reason) + usage * self._with_usage + END

    def fail(self, error: Error) -> bytes:
        return b"data: %b\n\n" % line_of({"error": openai.error_of(error)}) + END


class _Whole(_Completion):
    def __init__(self, voided: Sequence[range]) -> None:
        super().__init__(voided)
        self._content: list[str] = []
        self._reasoning: list[str] = []

    def add(self, delta: dict[str, Any]) -> bytes:
        self._reasoning.append(delta.get("reasoning_content", ""))
        return b""

    def text(self, strings: bytes) -> bytes:
        self._content.append(answers.joined(strings))
        return b""

    def finish(self) -> bytes:
        return b""

    def fail(self, error: Error) -> bytes:
        raise error

    def fields(self) -> dict[str, Any]:
        content = "".join(self._content)
        extras = {
            "reasoning_content": "".join(self._reasoning),
            "tool_calls": self.calls,
            "annotations": self.annotations,
        }
        message: dict[str, Any] = {
            "role": "assistant",
            "content": content or (None if self.calls else ""),
        }
        message |= {name: value for name, value in extras.items() if value}
        choice = {"index": 0, "message": message, "finish_reason": self.finish_reason}
        return {"object": "chat.completion", "choices": [choice], "usage": self.tokens}
