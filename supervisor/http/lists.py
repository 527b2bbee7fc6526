"""The routes that find sessions and runs."""

from collections.abc import Collection
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..core.errors import BadRequest
from ..sessions.service import Sessions
from . import requests
from .responses import answer
from .sessions import Check


class ListRoutes:
    def __init__(self, sessions: Sessions, check: Check) -> None:
        self._sessions = sessions
        self._check = check

    def routes(self) -> list[Route]:
        return [Route("/sessions/{worker}", self._of_sessions), Route("/runs", self._of_runs)]

    async def _of_sessions(self, request: Request) -> Response:
        worker, given = request.path_params["worker"], request.query_params
        self._workers(request, worker)
        _check_known(request, "prefix", "after")
        prefix, limit = given.get("prefix", ""), requests.page_size(request)
        found, after = await self._sessions.lists.sessions(
            worker, prefix, given.get("after"), limit
        )
        return answer({"sessions": found, "next": _next(request, "after", after)})

    async def _of_runs(self, request: Request) -> Response:
        given = request.query_params
        workers = self._workers(request, given.get("worker") or None)
        _check_known(request, "worker", "status", "since", "before")
        found, before = await self._sessions.lists.runs(
            workers,
            given.get("status") or None,
            requests.parameter(request, "since", requests.timestamp_or_age),
            given.get("before"),
            requests.page_size(request),
        )
        return answer({"runs": found, "next": _next(request, "before", before)})

    def _workers(self, request: Request, worker: str | None) -> Collection[str] | None:
        """Returns the workers to list: the named one, or else the token's. None means all."""
        grant = self._check(request, "read")
        if worker is None:
            return grant.workers
        grant.check_worker(worker)
        self._sessions.check_worker(worker)
        return [worker]


def _check_known(request: Request, *names: str) -> None:
    """Refuses unknown parameters. A misspelt filter would otherwise match too much."""
    for name in request.query_params.keys() - {*names, "limit"}:
        raise BadRequest("bad_parameter", f"{name}: unknown; there are {', '.join(names)}, limit")


def _next(request: Request, name: str, cursor: str | None) -> str | None:
    query = dict(request.query_params) | {name: cursor}
    return cursor and f"{quote(request.url.path)}?{urlencode(query)}"
