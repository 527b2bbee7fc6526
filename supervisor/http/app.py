"""Puts the routes together into ASGI applications."""

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..config import Settings
from ..core.errors import Unavailable
from ..node import Node
from ..sessions.service import Sessions
from . import chat, dashboard, openapi
from .access import EVERYTHING, Access, RequestFilter
from .debug import DebugRoutes
from .jobs import JobRoutes
from .listener import too_many_connections
from .lists import ListRoutes
from .responses import answer
from .routing import Router
from .sessions import Authorize, Check, SessionRoutes, try_later
lazy from .metrics import scrape  # a node that is never scraped does without prometheus-client

_EXPOSED_HEADERS = (
    "Accept-Ranges",
    "Content-Disposition",
    "Content-Location",
    "Content-Range",
    "ETag",
    "Retry-After",
    "X-Run-Id",
    "X-Session-Id",
)
_ALIVE = {"status": "ok"}


def session_app(sessions: Sessions, authorize: Authorize) -> ASGIApp:
    """Returns the routes for an application to mount.

    The routes that list sessions and runs are left out, since `authorize` checks one session.
    """
    return RequestFilter(Router(_work_routes(sessions, authorize, lambda *_: EVERYTHING)))


def owner_app(sessions: Sessions) -> ASGIApp:
    """Returns routes with no authentication, for a socket that only the node's owner can reach."""
    routes = _work_routes(sessions, lambda *_: True, lambda *_: EVERYTHING)
    return RequestFilter(Router(routes + ListRoutes(sessions, lambda *_: EVERYTHING).routes()))


def node_app(node: Node, access: Access) -> ASGIApp:
    app = Router(node_routes(node, access))
    return RequestFilter(_with_cors(app, node.config.settings), node)


def node_routes(node: Node, access: Access) -> list[Route]:
    return [
        *_work_routes(node.sessions, access.authorize, access.check),
        *ListRoutes(node.sessions, access.check).routes(),
        *_NodeRoutes(node, access).routes(),
        *DebugRoutes(node, access).routes(),
        *dashboard.routes(access),
        openapi.route(access),
    ]


def overflow_app(settings: Settings) -> ASGIApp:
    """Returns the application for connections past the limits. It answers once, and closes."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # A node that is full is alive, and a restart would only bring the same clients back.
        is_probe = scope["path"] == "/healthz"
        response = answer(_ALIVE) if is_probe else try_later(scope, too_many_connections())
        response.headers["Connection"] = "close"
        await response(scope, receive, send)

    return _with_cors(app, settings)


def _work_routes(sessions: Sessions, authorize: Authorize, check: Check) -> list[Route]:
    routes = SessionRoutes(sessions, authorize, check)
    return [*routes.routes(), *JobRoutes(routes).routes(), *chat.routes(routes)]


def _with_cors(app: ASGIApp, settings: Settings) -> ASGIApp:
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        expose_headers=_EXPOSED_HEADERS,
    )


class _NodeRoutes:
    def __init__(self, node: Node, access: Access) -> None:
        self._node = node
        self._access = access

    def routes(self) -> list[Route]:
        return [
            Route("/healthz", self._health),
            Route("/readyz", self._readiness),
            Route("/metrics", self._metrics),
            Route("/services/{name}/restart", self._restart, methods=["POST"]),
        ]

    async def _health(self, request: Request) -> Response:
        return answer(_ALIVE)

    async def _readiness(self, request: Request) -> Response:
        node = self._node
        node.check_running()
        if not node.sessions.can_write:
            raise Unavailable("store_unavailable", "this node can't write to its store")
        for name, service in node.tree.services.items():
            expected = service.wanted or service.config.autostart
            if service.kind == "worker" and expected and not service.ready:
                raise Unavailable("not_ready", f"no process of {name} is ready")
        return answer({"status": "ready"})

    async def _metrics(self, request: Request) -> Response:
        self._access.check(request, "metrics")
        return await scrape(self._node, request.headers.get("accept", ""))

    async def _restart(self, request: Request) -> Response:
        self._access.check_all_workers(request, "control")
        self._access.check_own_page(request)
        await self._node.restart(name := request.path_params["name"])
        return answer({"restarted": name})
