"""Finds a request's route, calls it, and turns what it raises into an answer.

The routes, requests and responses are Starlette's. Its application class is not used, since its
layers of middleware and its search through every route cost more than a small call does.
"""

import inspect
from collections.abc import Iterable

from starlette import routing
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..core.errors import Error
from .lookups import IndexedRequest
from .responses import problem, refusal


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        """Each route's path must start with a fixed segment. The first matching route is used."""
        self._by_first_segment: dict[str, list[tuple[Route, bool]]] = {}
        for route in routes:
            takes_request = inspect.isroutine(route.endpoint)  # the other kind is an ASGI app
            group = self._by_first_segment.setdefault(_first_segment(route.path), [])
            group.append((route, takes_request))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # An empty Starlette router acknowledges lifespan events, and refuses WebSockets.
        if scope["type"] != "http":
            await routing.Router()(scope, receive, send)
            return
        response: ASGIApp
        try:
            route, takes_request = self._find(scope)
            if not takes_request:
                await route.endpoint(scope, receive, send)
                return
            response = await route.endpoint(IndexedRequest(scope, receive, send))
        except Error as error:
            response = refusal(error)
        except _NoRoute as error:
            response = error.response
        except HTTPException as error:  # from an application's `authorize`
            response = problem(error.status_code, "refused", error.detail, error.headers)
        except ClientDisconnect:
            response = Response(status_code=499)  # nobody is there to read it
        await response(scope, receive, send)

    def _find(self, scope: Scope) -> tuple[Route, bool]:
        path, method = _below_mount(scope), scope["method"]
        allowed: set[str] = set()
        for route, takes_request in self._by_first_segment.get(_first_segment(path), ()):
            if found := route.path_regex.match(path):
                if route.methods is None or method in route.methods:
                    scope["route"] = route
                    scope["path_params"] = scope.get("path_params", {}) | found.groupdict()
                    return route, takes_request
                allowed |= route.methods
        raise _NoRoute(_other_method(method, allowed) if allowed else _unknown(path))


class _NoRoute(Exception):
    def __init__(self, response: Response) -> None:
        self.response = response


def _first_segment(path: str) -> str:
    return path[1:].partition("/")[0]


def _below_mount(scope: Scope) -> str:
    path: str = scope["path"]
    if (mount := scope.get("root_path")) and f"{path}/".startswith(f"{mount}/"):
        return path.removeprefix(mount)
    return path


def _other_method(method: str, methods: set[str]) -> Response:
    allowed = ", ".join(sorted({"OPTIONS", *methods}))
    if method == "OPTIONS":
        return Response(None, 204, {"Allow": allowed})
    message = f"this path takes {allowed}, not {method}"
    return problem(405, "method_not_allowed", message, {"Allow": allowed})


def _unknown(path: str) -> Response:
    hint = "a session is at /sessions/{worker}/{session}, and jobs at /jobs/{worker}"
    if path.endswith(("/completions", "/responses", "/models")):
        hint = "an OpenAI client's base URL ends in /v1"
    return problem(404, "unknown_route", f"Not Found; {hint}")
