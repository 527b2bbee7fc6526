"""OpenAI's chat completions. `model` names the worker, and the request is the message."""

import time
from contextlib import AsyncExitStack, suppress
from typing import Any

from msgspec import Raw, Struct, json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..core.errors import Error, RunFailed, TooLarge
from ..core.records import Batch
from ..sessions.service import Reader
from .access import Access
from .answers import END, Answer, each_line, status_and_headers, voided_by
from .event_stream import EventStream
from .requests import read_fields, time_limits
from .responses import answer, while_connected
from .sessions import SessionRoutes

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {"unauthorized": "invalid_api_key", "unknown_worker": "model_not_found"}


class _Wanted(Struct):
    model: str
    stream: bool | None = None


class OpenAI:
    """It is itself the ASGI application of a completion, which has work left after its response."""

    def __init__(self, routes: SessionRoutes, access: Access) -> None:
        self._routes = routes
        self._sessions = routes.sessions
        self._access = access
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", self, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{model}", self._models),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as afterwards:
            try:
                response = await self._complete(Request(scope, receive), afterwards)
            except Error as error:
                response = _refusal(error)
            await response(scope, receive, send)

    async def _complete(self, request: Request, afterwards: AsyncExitStack) -> Response:
        self._access.check(request)
        with self._routes.bodies.of(request) as body:
            text = await body.message()
            wanted = read_fields(text, _Wanted)
            model, streamed = wanted.model, wanted.stream
            if (name := request.headers.get("x-session-id")) is not None:
                message = self._routes.message(request, self._sessions.key(model, name), text)
            else:
                message = self._sessions.job(model, "openai", text, *time_limits(request))
            reader = afterwards.enter_context(self._sessions.reader(message.key))
            run = await self._sessions.stream(reader, message)
        del text, message  # the store has it now, and the wait may be long
        afterwards.push_async_callback(self._cancel_the_rest, reader)
        head = {"id": f"chatcmpl-{run.id}", "created": int(time.time()), "model": model}
        headers = {"X-Run-Id": run.id, "X-Request-Id": run.id}
        if streamed:
            chunks = _Chunks(head)
            return EventStream(reader.keep_open(), chunks.format, None, headers, chunks.opening)
        content = await while_connected(request.receive, self._whole(reader))
        said = {"role": "assistant", "content": content}
        choice = {"index": 0, "message": said, "finish_reason": "stop"}
        return answer(head | {"object": "chat.completion", "choices": [choice]}, 200, headers)

    async def _whole(self, reader: Reader) -> Raw:
        """Nothing is sent until the end, so here a rewind does no harm."""
        batches: list[Batch] = []
        size, limit = 0, self._sessions.limits.event
        while (page := await reader.next()) is not None:
            batches += page
            if (size := size + sum(len(batch.data) for batch in page)) > limit:
                problem = f"the answer is past the limit of {limit:,} bytes; ask for a stream"
                raise TooLarge("too_large", problem)
        return Raw(b'"%b"' % b"".join(map(_Content(voided_by(batches)).render, batches)))

    async def _cancel_the_rest(self, reader: Reader) -> None:
        """This format can't resume, so a run that has lost its reader is of no use to anyone."""
        with suppress(Error):
            if not reader.finished:
                await self._sessions.cancel(reader.key, reader.run)
                while await reader.next() is not None:
                    pass

    async def _models(self, request: Request) -> Response:
        facts = {"object": "model", "created": self._started, "owned_by": "supervisord-lite"}
        name = request.path_params.get("model")
        try:
            self._access.check(request)
            if name is not None:
                self._sessions.check_worker(name)
        except Error as error:
            return _refusal(error)
        if name is None:
            models = [{"id": worker} | facts for worker in self._sessions.workers]
            return answer({"object": "list", "data": models})
        return answer({"id": name} | facts)


class _Chunks(Answer):
    def __init__(self, head: dict[str, Any]) -> None:
        super().__init__()
        fields = json.encode(head | {"object": "chat.completion.chunk"})[1:-1]
        self._head = b'data: {%b,"choices":[{"index":0,"delta":' % fields
        self.opening = self._head + b'{"role":"assistant","content":""},"finish_reason":null}]}\n\n'

    def text(self, strings: bytes) -> bytes:
        return each_line(strings, self._head + b'{"content":', b'},"finish_reason":null}]}\n\n')

    def finish(self) -> bytes:
        return self._head + b'{},"finish_reason":"stop"}]}\n\n' + END

    def fail(self, error: Error) -> bytes:
        return b"data: %b\n\n" % json.encode(_error(error, 500)) + END


class _Content(Answer):
    """The inside of one JSON string."""

    def text(self, strings: bytes) -> bytes:
        return strings.replace(b'"\n"', b"")[1:-1]

    def finish(self) -> bytes:
        return b""

    def fail(self, error: Error) -> bytes:
        raise error


def _refusal(error: Error) -> Response:
    status, headers = status_and_headers(error)
    response = answer(_error(error, status), status, headers)
    if isinstance(error, RunFailed):
        # It has had its retries, and OpenAI's clients would send it twice more.
        response.headers["X-Should-Retry"] = "false"
    return response


def _error(error: Error, status: int) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = _CODES.get(error.reason, error.reason)
    return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}
