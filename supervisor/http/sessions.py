"""The routes under /sessions."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from msgspec import Raw
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from ..core.errors import BadRequest, Forbidden, RunFailed, Unavailable
from ..core.keys import key_of, name_of
from ..core.outcomes import raw_result_of
from ..core.rights import Right
from ..core.sending import IfBusy
from ..core.urls import session_path
from ..sessions.service import Message, Sessions, messages
from . import requests
from .access import Grant
from .artifacts import download
from .bodies import Bodies, Body
from .event_stream import EventStream, Renderings
from .formats import FORMATS, Format
from .last_event import LastEvent
from .requests import flag, parameter, whole_number
from .responses import NO_STORE, answer, refusal, while_connected

#: Says whether a request may use a worker's session. It may be async, and may raise.
type Authorize = Callable[[Request, str, str], bool | Awaitable[bool]]
type Endpoint = Callable[[Request, str], Awaitable[Response]]
#: Raises unless the request has that right. It is called before the session is known.
type Check = Callable[[Request, Right], Grant]
type Row = tuple[str, str, Right, Endpoint]  # a route's method, path, required right and endpoint


class SessionRoutes:
    def __init__(self, sessions: Sessions, authorize: Authorize, check: Check) -> None:
        self.sessions = sessions
        self.bodies = Bodies(sessions.limits)
        self.check = check
        self._authorize = authorize
        self._urls = sessions.urls
        self._renderings = Renderings()

    def routes(self) -> list[Route]:
        table: list[Row] = [
            ("POST", "", "send", self._send),
            ("GET", "/events", "read", self._events),
            ("GET", "", "read", self._describe),
            ("DELETE", "", "control", self._delete),
            ("POST", "/cancel", "control", self._cancel),
            ("POST", "/signals/{name:path}", "control", self._signal),
            ("GET", "/state", "read", self._state),
            ("GET", "/runs", "read", self._runs),
            ("GET", "/runs/{run}", "read", self._run),
            ("GET", "/runs/{run}/steps", "read", self._steps),
            ("GET", "/runs/{run}/artifacts/{artifact}", "read", self._artifact),
        ]
        session = "/sessions/{worker}/{session}"
        return [
            Route(session + path, self._guarded(right, endpoint), methods=[method])
            for method, path, right, endpoint in table
        ]

    def of_one_run(self) -> list[Row]:
        """The endpoints that can serve a path with a `{run}`, given the key of its session."""
        return [
            ("GET", "", "read", self._run),
            ("GET", "/events", "read", self._events),
            ("GET", "/steps", "read", self._steps),
            ("POST", "/cancel", "control", self._cancel),
            ("POST", "/signals/{name:path}", "control", self._signal),
            ("POST", "/retry", "control", self._retry),
        ]

    async def admit(self, request: Request, worker: str, session: str) -> str:
        """Returns the session's key, or raises if the request may not use the session."""
        await self.permit(request, worker, session)
        return self.sessions.key(worker, session)

    async def permit(self, request: Request, worker: str, session: str) -> None:
        allowed = self._authorize(request, worker, session)
        if allowed is not True and inspect.isawaitable(allowed):
            allowed = await allowed
        if not allowed:
            raise Forbidden("forbidden", "this request may not use that session")

    def message(self, request: Request, key: str, body: bytes, if_busy: IfBusy = "wait") -> Message:
        """Makes a message with the request's options. `if_busy` is the default for that option."""
        return messages.to_session(key, body, requests.terms(request, if_busy))

    async def send(self, request: Request, message: Message, body: Body) -> Response:
        """Answers with the run's id, its result or its events, as the request asks."""
        block, wait = requests.block(request), parameter(request, "wait", flag)
        accept = request.headers.get("accept", "")
        if "text/event-stream" in accept or FORMATS["ndjson"].content_type in accept:
            if parameter(request, "last", flag):
                ask = partial(self.sessions.ask, message, block)
                return LastEvent(
                    ask,
                    body,
                    _format(request),
                    lambda: self._run_headers(request, message, message.run),
                )
            return await self._send_and_stream(request, message, block)
        place = {"session": name_of(message.key)} if message.job else {}
        if not wait:
            sending = self.sessions.send(message, block)
            run = await (while_connected(request.receive, sending) if block else sending)
            url = _mount(request) + self._urls.events(message.key, run.id)
            return answer({"run": run.id, **place, "events": url}, 202)
        asking = self.sessions.ask(message, block, on_accepted=body.release)
        end = await while_connected(request.receive, asking)
        try:
            return answer({"run": end.run, **place, "result": Raw(raw_result_of(end))})
        except RunFailed as error:
            return refusal(error, **place)

    def _guarded(
        self, right: Right, endpoint: Endpoint
    ) -> Callable[[Request], Awaitable[Response]]:
        signable = endpoint in (self._events, self._artifact)

        async def guarded(request: Request) -> Response:
            worker, session = request.path_params["worker"], request.path_params["session"]
            requests.check_spelling(request)
            if signable and self._is_signed(request, key_of(worker, session)):
                return await endpoint(request, self.sessions.key(worker, session))
            self.check(request, right)
            return await endpoint(request, await self.admit(request, worker, session))

        return guarded

    def _is_signed(self, request: Request, key: str) -> bool:
        run = _named_run(request)
        return bool(run and self._urls.allows(key, run, request.query_params.get("sig", "")))

    async def _send(self, request: Request, key: str) -> Response:
        with self.bodies.of(request) as body:
            return await self.send(request, self.message(request, key, await body.message()), body)

    async def _send_and_stream(self, request: Request, message: Message, block: float) -> Response:
        format, cursor = _format(request), requests.cursor(request)
        with self.sessions.reader(message.key) as reader:
            sending = self.sessions.stream(reader, message, block, cursor)
            run = await (while_connected(request.receive, sending) if block else sending)
            if reader.finished:
                return Response(status_code=204)
            headers = self._run_headers(request, message, run.id)
            return EventStream(reader.keep_open(), format, self._renderings, headers)

    def _run_headers(self, request: Request, message: Message, run: str) -> dict[str, str]:
        url = _mount(request) + self._urls.events(message.key, run)
        place = {"X-Session-Id": name_of(message.key)} if message.job else {}
        return {"X-Run-Id": run, "Content-Location": url, **place}

    async def _events(self, request: Request, key: str) -> Response:
        format, cursor = _format(request), requests.cursor(request)
        run, follow = _named_run(request), parameter(request, "follow", flag)
        with self.sessions.reader(key) as reader:
            try:
                await reader.seek(cursor, run, follow=bool(follow))
            except Unavailable as error:
                return try_later(request.scope, error)
            if reader.finished:
                return Response(status_code=204, headers=NO_STORE)
            return EventStream(reader.keep_open(), format, self._renderings)

    async def _describe(self, request: Request, key: str) -> Response:
        return answer(await self.sessions.queries.describe(key))

    async def _delete(self, request: Request, key: str) -> Response:
        await self.sessions.delete(key)
        return Response(status_code=204)

    async def _cancel(self, request: Request, key: str) -> Response:
        run = await self.sessions.cancel(key, _named_run(request))
        return answer({"run": run and run.id, "cancelled": run is not None})

    async def _signal(self, request: Request, key: str) -> Response:
        name, run_id = request.path_params["name"], _named_run(request)
        with self.bodies.of(request) as body:
            run = await self.sessions.signal(key, name, await body.message(), run_id)
        return answer({"run": run.id, "signal": name}, 202)

    async def _retry(self, request: Request, key: str) -> Response:
        run, fresh = request.path_params["run"], bool(parameter(request, "fresh", flag))
        retry = await self.sessions.retry(key, run, fresh=fresh)
        return answer({"run": retry.id, "retry_of": run}, 202)

    async def _state(self, request: Request, key: str) -> Response:
        return answer(await self.sessions.queries.state(key))

    async def _runs(self, request: Request, key: str) -> Response:
        start, limit = parameter(request, "from", whole_number) or 0, requests.page_size(request)
        runs, following = await self.sessions.queries.runs(key, start, limit)
        url = f"{_mount(request)}{session_path(key)}/runs?from={following}&limit={limit}"
        return answer({"runs": [_mounted(request, run) for run in runs], "next": following and url})

    async def _run(self, request: Request, key: str) -> Response:
        run = await self.sessions.queries.describe_run(key, request.path_params["run"])
        return answer(_mounted(request, run))

    async def _steps(self, request: Request, key: str) -> Response:
        start = parameter(request, "from", whole_number) or 0
        page = await self.sessions.queries.steps(key, request.path_params["run"], start)
        return answer(_mounted(request, page))

    async def _artifact(self, request: Request, key: str) -> Response:
        run, name = request.path_params["run"], request.path_params["artifact"]
        return download(request, *await self.sessions.queries.artifact(key, run, name))


def try_later(scope: Scope, error: Unavailable) -> Response:
    """Returns the error's response or, instead of a 503 to an EventSource, a short stream.

    An EventSource gives up for good after a 503, but reconnects after a stream ends.
    """
    accepted = Headers(scope=scope).get("accept", "") if scope.get("method") == "GET" else ""
    if error.http_status == 503 and "text/event-stream" in accepted:
        sse = FORMATS["json"]
        return Response(sse.cut_short(error), headers=NO_STORE, media_type=sse.content_type)
    return refusal(error)


def _named_run(request: Request) -> str | None:
    return request.path_params.get("run") or request.query_params.get("run")


def _format(request: Request) -> Format:
    wants_ndjson = FORMATS["ndjson"].content_type in request.headers.get("accept", "")
    name = request.query_params.get("format", "ndjson" if wants_ndjson else "json")
    if name not in FORMATS:
        raise BadRequest("bad_parameter", f"format: {name!r} is not one of {', '.join(FORMATS)}")
    return FORMATS[name]


def _mount(request: Request) -> str:
    return quote(request.scope.get("root_path", ""))


def _mounted(request: Request, view: dict[str, Any]) -> dict[str, Any]:
    paths = [name for name in ("events", "next_steps") if view.get(name)]
    return view | {name: _mount(request) + view[name] for name in paths}
