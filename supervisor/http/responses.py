"""JSON answers, errors, and streams that end when their client hangs up."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any

from msgspec import json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core import errors
from ..core.records import Batch
from ..sessions.service import Reader
from .formats import Format, error_body
from .outgoing import Renderings, write

_KEEP_ALIVE = 15.0
_WITH_THE_END = 2**16  # last bytes that go in one write with the end of the response
_STATUS_OF_REASON = {"fail": 422, "request_timeout": 408}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def answer(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.encode(value), status, headers, "application/json")


def refusal(error: errors.Error) -> Response:
    status = _STATUS_OF_REASON.get(error.reason) or error.http_status
    if isinstance(error, errors.RunFailed):
        body = {"run": error.run, "error": {"reason": error.reason, "message": error.message}}
        return answer(body, status)
    return Response(error_body(error), status, _HEADERS.get(status), "application/json")


async def on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, errors.Error):
        return refusal(error)
    if isinstance(error, HTTPException):
        reason = {404: "unknown_route", 405: "method_not_allowed"}.get(error.status_code, "refused")
        hint = "; a session is at /sessions/{worker}/{session}"
        if request.url.path.endswith(("/completions", "/models")):
            hint = "; an OpenAI client's base URL ends in /v1, and it may use chat completions"
        hint *= reason == "unknown_route"
        body = error_body(errors.Error(reason, f"{error.detail}{hint}"))
        return Response(body, error.status_code, error.headers, "application/json")
    return Response(status_code=499)  # nobody is there to read it


HANDLERS: dict[Any, Any] = dict.fromkeys((errors.Error, HTTPException, ClientDisconnect), on_error)


async def while_connected[T](receive: Receive, work: Awaitable[T]) -> T:
    """Raises ClientDisconnect if the client leaves first. The body must have been read."""
    async with asyncio.timeout(None) as scope:

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            scope.reschedule(0)

        watcher = asyncio.create_task(watch())
        try:
            return await work
        except asyncio.CancelledError:
            if scope.expired():
                raise ClientDisconnect from None
            raise
        finally:
            watcher.cancel()


class EventStream(Response):
    """Takes over a reader that is open and in position, and closes it."""

    def __init__(
        self,
        reader: Reader,
        format: Format,
        renderings: Renderings | None = None,
        headers: Mapping[str, str] | None = None,
        opening: bytes = b"",
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers(
            {
                "Content-Type": format.content_type,
                "Cache-Control": "no-store, no-transform",
                "X-Accel-Buffering": "no",
                "X-Content-Type-Options": "nosniff",
                **(headers or {}),
            }
        )
        self._reader = reader
        self._format = format
        self._renderings = renderings
        self._opening = opening

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE, self._tick)
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            last = (
                b""
                if scope["method"] == "HEAD"
                else await while_connected(receive, self._pump(send))
            )
            await send({"type": "http.response.body", "body": last})
        except ClientDisconnect, OSError:  # the latter is also a reader being dropped
            pass
        finally:
            self._timer.cancel()
            self._reader.close()

    async def _pump(self, send: Send) -> bytes:
        """Returns the last bytes of the stream."""
        reader, format = self._reader, self._format
        body = self._opening
        try:
            while True:
                if body:
                    await write(send, body, reader.paced)
                del body  # it may be large, and the wait long
                if (batches := await reader.next()) is None:
                    return b""
                body = self._render(batches) if batches else format.keep_alive
                del batches
                if reader.finished and len(body) <= _WITH_THE_END:
                    return body
        except errors.Error as error:
            return format.cut_short(error)

    def _render(self, batches: list[Batch]) -> bytes:
        render, shared = self._format.render, self._renderings
        if shared and self._reader.has_company:
            return b"".join([shared.of(batch, render) for batch in batches])
        return b"".join(map(render, batches))

    def _tick(self) -> None:
        self._reader.nudge()
        self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE, self._tick)
