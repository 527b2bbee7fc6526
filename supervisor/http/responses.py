"""JSON answers, errors, and work that ends when its client hangs up."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any

from msgspec import json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from ..core import errors
from .formats import error_body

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
