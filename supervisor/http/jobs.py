"""The routes under /jobs and /runs, whose callers name no session.

Each job and run still has a session, and the request must be allowed to use that session.
"""

import io
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from typing import Any

from msgspec import Raw
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..core.errors import BadRequest
from ..core.keys import name_of, worker_of
from ..core.records import Outcome
from ..core.rights import Right
from ..core.sending import MOST_AT_ONCE
from ..sessions.service import messages
from . import requests
from .responses import answer, while_connected
from .sessions import Endpoint, SessionRoutes

_LONGEST_WAIT = 20.0  # seconds for a result; a proxy gives up on a request that is silent for long


class JobRoutes:
    def __init__(self, routes: SessionRoutes) -> None:
        self._routes = routes
        self._sessions = routes.sessions
        self._bodies = routes.bodies

    def routes(self) -> list[Route]:
        return [
            self._route("POST", "/jobs/{worker}", "send", self._send),
            self._route("POST", "/jobs/{worker}/batch", "send", self._send_batch),
            self._route("POST", "/runs/results", "read", self._results),
            self._route("POST", "/runs/cancel", "control", self._cancel),
            *(
                self._route(
                    method, "/runs/{run}" + path, right, partial(self._in_its_session, endpoint)
                )
                for method, path, right, endpoint in self._routes.of_one_run()
            ),
        ]

    def _route(
        self,
        method: str,
        path: str,
        right: Right,
        endpoint: Callable[[Request], Awaitable[Response]],
    ) -> Route:
        async def checked(request: Request) -> Response:
            self._routes.check(request, right)
            requests.check_spelling(request)
            return await endpoint(request)

        return Route(path, checked, methods=[method])

    async def _permit(self, request: Request, key: str) -> None:
        await self._routes.permit(request, worker_of(key), name_of(key))

    async def _in_its_session(self, endpoint: Endpoint, request: Request) -> Response:
        key = await self._sessions.queries.key_of_run(request.path_params["run"])
        await self._permit(request, key)
        return await endpoint(request, key)

    async def _send(self, request: Request) -> Response:
        worker = request.path_params["worker"]
        message = messages.job(worker, b"", requests.terms(request))
        await self._permit(request, message.key)
        self._sessions.check_worker(worker)
        with self._bodies.of(request) as body:
            message.body = await body.message()
            return await self._routes.send(request, message, body)

    async def _send_batch(self, request: Request) -> Response:
        worker, terms = request.path_params["worker"], requests.terms(request)
        first = requests.parameter(request, "from", requests.whole_number) or 0
        with self._bodies.of(request) as body:
            lines = islice(filter(bytes.strip, io.BytesIO(await body.content())), MOST_AT_ONCE)
            batch = messages.batch(worker, lines, first, terms, self._bodies.codec)
            for message in batch:
                await self._permit(request, message.key)
            self._sessions.check_worker(worker)
            runs = await self._sessions.send_some(batch)
        return answer({"runs": [run.id for run in runs]}, 202)

    async def _results(self, request: Request) -> Response:
        permit = partial(self._permit, request)
        waiting = self._sessions.outcomes(await self._ids(request), _LONGEST_WAIT, permit)
        page = await while_connected(request.receive, waiting)
        return answer({"runs": list(map(_view, page))})

    async def _cancel(self, request: Request) -> Response:
        permit = partial(self._permit, request)
        return answer({"runs": await self._sessions.cancel_all(await self._ids(request), permit)})

    async def _ids(self, request: Request) -> list[str]:
        with self._bodies.of(request) as body:
            ids = requests.read_fields(await body.message(), list[str])
        if not 1 <= len(ids) <= MOST_AT_ONCE:
            raise BadRequest("bad_request", f"send a list of 1 to {MOST_AT_ONCE:,} runs' ids")
        return ids


def _view(outcome: Outcome) -> dict[str, Any]:
    field = "result" if outcome.status == "done" else "error"
    return {"run": outcome.run, "status": outcome.status, field: Raw(outcome.data or b"null")}
