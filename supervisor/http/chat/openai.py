"""What OpenAI's two formats share: `model` names the worker, and the request is the message."""

import hashlib
import re
import string
import time
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from msgspec import json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from supervisord_lite.runtime.chat import Source
from supervisord_lite.runtime.events import REWIND

from ...core.errors import BadRequest, Error, Forbidden
from ...core.keys import name_of
from ...core.records import Run
from ...ids import new_id
from ...sessions.service import Reader, Sessions
from ..responses import answer
from .answers import to_the_end, voided_by
from .gate import Gate

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {"unauthorized": "invalid_api_key", "unknown_worker": "model_not_found"}
_FIELD_IN_ERROR = re.compile(r"(?:at `\$\.|required field `)([^`]+)`$")  # msgspec's wording


class BadField(BadRequest):
    def __init__(self, field: str, problem: str, reason: str = "unsupported_parameter") -> None:
        super().__init__(reason, f"`{field}` {problem}")
        self.field = field


class Call(NamedTuple):
    """A request whose run is on disk."""

    run: Run
    reader: Reader
    is_repeat: bool  # the idempotency key matched an earlier request

    @property
    def headers(self) -> dict[str, str]:
        return headers_of(self.run)


async def start(
    gate: Gate,
    request: Request,
    cleanup: AsyncExitStack,
    model: str,
    body: bytes,
    *,
    in_background: bool = False,
) -> Call:
    key = await gate.admit(request, model, _session_name(request, body))
    message = gate.message(request, key, body)
    message.job = "x-session-id" not in request.headers
    if message.idempotency is None and not in_background:
        gate.sessions.tie_to_this_node(message)
    reader = cleanup.enter_context(gate.sessions.reader(key))
    run = await gate.sessions.stream(reader, message)
    return Call(run, reader, run.id != message.run)


async def cancel_if_abandoned(sessions: Sessions, call: Call) -> None:
    """Cancels a run whose client has left, unless a client could come back for the answer."""
    with suppress(Error):
        if call.run.caller and not call.reader.finished:
            await sessions.cancel(call.run.key, call.run.id)
            async for _ in to_the_end(call.reader):
                pass


async def voided_so_far(sessions: Sessions, call: Call) -> list[range]:
    if not call.is_repeat:
        return []
    return voided_by([one async for one in sessions.queries.logged(call.run) if one.name == REWIND])


def headers_of(run: Run) -> dict[str, str]:
    name = quote(name_of(run.key), safe=f"{string.punctuation} ")  # a client may send it back
    return {"X-Run-Id": run.id, "X-Request-Id": run.id, "X-Session-Id": name}


def created_at(run: Run) -> int:
    return int(float(run.accepted or 0))


def citation(source: Source) -> dict[str, Any]:
    """Returns a citation with an empty range, because a source applies to the whole answer."""
    return {"url": source.url, "title": source.title or "", "start_index": 0, "end_index": 0}


def refuse(error: Error, status: int, headers: dict[str, str]) -> Response:
    return answer({"error": error_of(error, status)}, status, headers)


def error_of(error: Error, status: int = 500) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    named = _FIELD_IN_ERROR.search(error.message)
    field = error.field if isinstance(error, BadField) else named and named[1]
    code = _CODES.get(error.reason, error.reason)
    return {"message": error.message, "type": kind, "param": field, "code": code}


class Models:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        return [
            self._gate.route("GET", "/v1/models", "send", self._list, refuse),
            self._gate.route("GET", "/v1/models/{model}", "send", self._one, refuse),
        ]

    async def _list(self, request: Request, _: AsyncExitStack) -> Response:
        models = []
        for worker in self._gate.sessions.chat_workers:
            with suppress(Forbidden):
                models.append(await self._model(request, worker))
        return answer({"object": "list", "data": models})

    async def _one(self, request: Request, _: AsyncExitStack) -> Response:
        return answer(await self._model(request, request.path_params["model"]))

    async def _model(self, request: Request, name: str) -> dict[str, Any]:
        await self._gate.admit(request, name, _session_name(request, b""))
        owner = "supervisord-lite"
        return {"id": name, "object": "model", "created": self._started, "owned_by": owner}


def _session_name(request: Request, body: bytes) -> str:
    """Returns the session that `X-Session-Id` names, or else a name for a new job session.

    With an idempotency key the name is derived from the request, so a repeat finds the same job.
    """
    if (name := request.headers.get("x-session-id")) is not None:
        return name
    if "idempotency-key" not in request.headers:
        return f"openai-{new_id()}"
    # The credentials are hashed too, as two users of one application may pick the same key.
    headers = [request.headers.get(name) for name in ("idempotency-key", "authorization", "cookie")]
    return f"openai-{hashlib.sha256(json.encode(headers) + body).hexdigest()[:32]}"
