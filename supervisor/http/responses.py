"""JSON answers, errors, and work that ends when its client hangs up."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec import json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core import errors
from .codings import ACCEPTED
from .formats import Format, error_body
from .receiver import has_all_arrived
from .writes import SLICE, write

#: Some caches keep any answer that does not forbid it, even a 404 or the answer to a signed URL.
NO_STORE = {"Cache-Control": "no-store"}

_STATUS_OF_REASON = {
    "request_timeout": 408,
    "precondition_failed": 412,
    "unsupported_encoding": 415,
    "bad_range": 416,
    "fail": 422,
    "bad_message": 422,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    415: {"Accept-Encoding": ACCEPTED},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_KEEP_ALIVE = 15  # seconds
_JSON = [(b"cache-control", b"no-store"), (b"content-type", b"application/json")]


class _Json(Response):
    def __init__(self, body: bytes, status: int, headers: Mapping[str, str] | None) -> None:
        self.status_code = status
        self.body = body
        self.raw_headers = [*_JSON, (b"content-length", b"%d" % len(body))]
        if headers:
            self.headers.update(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, headers = self.status_code, self.raw_headers
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send_last(send, bytes(self.body))


async def send_last(send: Send, body: bytes) -> None:
    """Ends an answer with these bytes."""
    if len(body) <= SLICE:
        await send({"type": "http.response.body", "body": body})
        return
    with suppress(OSError):  # its reader was dropped
        await write(send, body)
        await send({"type": "http.response.body"})


def stream_headers(format: Format) -> dict[str, str]:
    """Returns a stream's headers, which ask proxies not to buffer or change it."""
    return {
        "Content-Type": format.content_type,
        "Cache-Control": "no-store, no-transform",
        "X-Accel-Buffering": "no",
        "X-Content-Type-Options": "nosniff",
    }


def next_keep_alive(tick: Callable[[], None]) -> asyncio.TimerHandle:
    """Schedules `tick` for the next keep-alive.

    The time is rounded to a whole second, so that idle streams share the event loop's wake-ups.
    """
    loop = asyncio.get_running_loop()
    return loop.call_at(round(loop.time()) + _KEEP_ALIVE, tick)


def answer(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return _Json(json.encode(value), status, headers)


def refusal(error: errors.Error, **about_the_run: str) -> Response:
    status = _STATUS_OF_REASON.get(error.reason) or error.http_status
    if isinstance(error, errors.RunFailed):
        why = {"reason": error.reason, "message": error.message}
        return answer({"run": error.run, **about_the_run, "error": why}, status)
    return _Json(error_body(error), status, _HEADERS.get(status))


def problem(
    status: int, reason: str, message: object, headers: Mapping[str, str] | None = None
) -> Response:
    """Returns an error response with this status, for a refusal that has no Error class."""
    return _Json(error_body(errors.Error(reason, str(message))), status, headers)


async def while_connected[T](receive: Receive, work: Awaitable[T]) -> T:
    """Awaits `work`. If the client leaves first, cancels it and raises ClientDisconnect.

    The request's body must have been read. ASGI reports a disconnect only through `receive`, so on
    an application's own server an extra task has to wait on that.
    """
    task = asyncio.current_task()
    assert task
    known = receive.loss() if has_all_arrived(receive) else None
    loss = known or asyncio.create_task(_disconnect(receive))
    is_working, has_hung_up = True, False

    def hang_up(_: object) -> None:
        nonlocal has_hung_up
        if is_working:
            has_hung_up = task.cancel()

    loss.add_done_callback(hang_up)
    try:
        return await work
    except asyncio.CancelledError:
        if has_hung_up and task.cancelling() == 1:  # nothing else has cancelled it too
            raise ClientDisconnect from None
        raise
    finally:
        is_working = False
        if has_hung_up:
            task.uncancel()
        loss.remove_done_callback(hang_up)
        if not known:
            loss.cancel()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
