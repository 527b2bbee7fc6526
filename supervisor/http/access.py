"""Access control: the tokens, the dashboard's sign-in, and the checks of Host and Origin."""

import hmac
import re
import secrets
import time
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..config.parsers import Listen
from ..core.errors import BadRequest, Error, Forbidden, Unauthorized
from ..core.rights import RIGHTS, Right
from ..node import Node
from .responses import refusal

OPEN_PATHS = ("/healthz", "/readyz")
_GRANT = "supervisord_lite.grant"  # its key in a request's scope
_LINK_LASTS = 900  # seconds
_SIGNAL_NAME = re.compile(rb"(/(?:sessions/[^/]+|runs)/[^/]+/signals/).*")


class Grant(NamedTuple):
    """What a request may do."""

    name: str
    rights: Collection[Right]
    workers: Collection[str] | None = None  # None: all of them

    def check_worker(self, worker: str) -> None:
        if self.workers is not None and worker not in self.workers:
            raise Forbidden("forbidden", f"{self.name} is not for the worker {worker!r}")


EVERYTHING = Grant("the node's own token", RIGHTS)
SIGNED_IN = Grant("the dashboard's sign-in", ("read", "metrics"))


class Access:
    """Authenticates requests, and checks their rights.

    It asks the node for its tokens at each request, so a reload takes effect at once.

    A sign-in link gives a cookie that can read and do nothing else. The link soon expires, because
    it stays in a terminal's scrollback and in a browser's history.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._links: dict[str, float] = {}

    def grant(self, request: Request) -> Grant:
        """Returns what the request may do, or raises Unauthorized.

        The result is cached in the request's scope, since a batch asks once for each of its jobs.
        """
        grant: Grant | None = request.scope.get(_GRANT)
        if grant is None:
            grant = request.scope[_GRANT] = self._identify(request)
        return grant

    def _identify(self, request: Request) -> Grant:
        node = self._node
        if node.token is None:
            return EVERYTHING
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if _same(given := given.strip(), node.token):
                return EVERYTHING
            for name, token in node.scoped_tokens.items():
                if _same(given, token.value):
                    return Grant(f"the token {name!r}", token.allow, token.workers)
        cookie, value = self._cookie()
        if request.method == "GET" and _same(request.cookies.get(cookie, ""), value):
            return SIGNED_IN
        raise Unauthorized(
            "unauthorized",
            "send the token as `Authorization: Bearer TOKEN`; by default it is in "
            "state_dir/token. For the dashboard, open the link that "
            "`supervisord-lite dashboard` prints",
        )

    def check(self, request: Request, right: Right) -> Grant:
        """Raises unless the request has that right, for at least one worker."""
        grant = self.grant(request)
        if grant is not EVERYTHING:
            cancels = right == "send" and request.query_params.get("if_busy") == "cancel"
            for needed in (right, "control") if cancels else (right,):
                if needed not in grant.rights:
                    raise Forbidden("forbidden", f"{grant.name} does not allow {needed!r}")
        return grant

    def check_all_workers(self, request: Request, right: Right) -> None:
        """Raises unless the request has that right for all workers, as node-wide routes need."""
        if (grant := self.check(request, right)).workers is not None:
            raise Forbidden("forbidden", f"{grant.name} is for some workers only")

    def check_own_page(self, request: Request) -> None:
        """Raises Forbidden for a request from another origin, if the node has no token.

        `allowed_origins` lets a web page use sessions, but not act on processes.
        """
        if self._node.token is None and not _is_own_origin(request.headers):
            raise Forbidden("foreign_origin", "only the node's own dashboard may ask for this")

    def authorize(self, request: Request, worker: str, session: str) -> bool:
        self.grant(request).check_worker(worker)
        return True

    def sign_in_query(self) -> str:
        if self._node.token is None:
            return ""
        now = time.monotonic()
        self._links = {key: ends for key, ends in self._links.items() if ends > now}
        self._links[key := secrets.token_urlsafe(16)] = now + _LINK_LASTS
        return f"?key={key}"

    def sign_in(self, request: Request, response: Response) -> None:
        """Sets the cookie if the request has a valid link's key, or else checks its rights."""
        if self._links.get(request.query_params.get("key", ""), 0) > time.monotonic():
            response.set_cookie(*self._cookie(), httponly=True, samesite="strict")
        else:
            self.check_all_workers(request, "read")

    def _cookie(self) -> tuple[str, str]:
        """Returns the sign-in cookie's name and value.

        The name depends on the token, since a browser shares cookies between all ports of a host.
        """
        value = hmac.digest((self._node.token or "").encode(), b"dashboard", "sha256").hex()
        return f"supervisord-lite-{value[:8]}", value


class RequestFilter:
    """Middleware that refuses a request with a bad Host, Origin or path before it is routed."""

    def __init__(self, app: ASGIApp, node: Node | None = None) -> None:
        """`node` is None inside an application, which checks hosts and origins itself."""
        settings = node and node.config.settings
        self._app = app
        self._node = node
        self._hosts = {_hostname(host) for host in settings.allowed_hosts} if settings else set()
        self._origins = settings.allowed_origins if settings else ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._error_for(scope) if scope["type"] == "http" else None
        await (refusal(error) if error else self._app)(scope, receive, send)

    def _error_for(self, scope: Scope) -> Error | None:
        is_tokenless = self._node is not None and self._node.token is None
        if (is_tokenless or self._hosts) and scope["path"] not in OPEN_PATHS:
            # With no token, these checks keep out web pages that the user's browser has open.
            headers = Headers(scope=scope)
            name, origin = _hostname(headers.get("host", "")), headers.get("origin", "").lower()
            if not (Listen(name, 0).is_loopback or {name, "*"} & self._hosts):
                return Forbidden("foreign_host", "add this host to supervisor.allowed_hosts")
            is_allowed = _is_own_origin(headers) or {origin, "*"}.intersection(self._origins)
            if is_tokenless and not is_allowed:
                return Forbidden("foreign_origin", "add this origin to supervisor.allowed_origins")
        # Routing sees the decoded path, where a%2Fcancel would be another route of session a.
        raw_path = (scope.get("raw_path") or b"").lower()
        if b"%2f" in raw_path and b"%2f" in _SIGNAL_NAME.sub(rb"\1", raw_path):
            return BadRequest("bad_session_name", "a session name can't hold '/'")
        if "\ufffd" in scope["path"] and b"%ef%bf%bd" not in raw_path:
            return BadRequest("bad_session_name", "a session name must be encoded as UTF-8")
        return None


def _is_own_origin(headers: Headers) -> bool:
    """Whether the Origin header matches Host or is absent, as it is for a non-browser client."""
    host = headers.get("host", "").lower()
    return headers.get("origin", "").lower() in ("", f"http://{host}", f"https://{host}")


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())
