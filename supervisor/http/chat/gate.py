"""Wraps every chat route: checks the caller, formats errors, and cleans up after the response."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ...core.errors import Error, RunFailed
from ...core.rights import Right
from ..requests import check_spelling
from ..responses import refusal
from ..sessions import SessionRoutes

#: A route's function. The exit stack that it is given is closed once the response has ended.
type Endpoint = Callable[[Request, AsyncExitStack], Awaitable[Response]]
#: Writes an error in the format's own shape, given its status and headers.
type Refuse = Callable[[Error, int, dict[str, str]], Response]


class Gate:
    def __init__(self, routes: SessionRoutes) -> None:
        self.sessions = routes.sessions
        self.bodies = routes.bodies
        self.message = routes.message
        self._check = routes.check
        self._admit = routes.admit

    def route(
        self, method: str, path: str, right: Right, endpoint: Endpoint, refuse: Refuse
    ) -> Route:
        guarded = _Guarded(lambda request: self._check(request, right), endpoint, refuse)
        return Route(path, guarded, methods=[method])

    async def admit(self, request: Request, worker: str, session: str) -> str:
        """Returns the session's key. Raises Error if the request may not chat in that session."""
        key = await self._admit(request, worker, session)
        self.sessions.check_worker(worker, for_chat=True)
        return key


class _Guarded:
    def __init__(
        self, check: Callable[[Request], object], endpoint: Endpoint, refuse: Refuse
    ) -> None:
        self._check, self._endpoint, self._refuse = check, endpoint, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        async with AsyncExitStack() as cleanup:
            try:
                self._check(request)
                check_spelling(request)
                response = await self._endpoint(request, cleanup)
            except Error as error:
                response = self._refuse(error, *_status_and_headers(error))
            await response(scope, receive, send)


def _status_and_headers(error: Error) -> tuple[int, dict[str, str]]:
    """Returns the HTTP status and headers for an error.

    Chat clients retry after a 409 or a 5xx, so an error that a retry would not fix becomes a 422.
    """
    usual = refusal(error)
    headers = {k.title(): v for k, v in usual.headers.items() if not k.startswith("content-")}
    if isinstance(error, RunFailed) or usual.status_code == 409:
        return 422, headers | {"X-Should-Retry": "false"}
    return usual.status_code, headers
