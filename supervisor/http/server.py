"""Runs uvicorn inside the node's event loop, leaving signals and logging as they are."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ..config import Settings
from ..config.parsers import Listen
from ..core.errors import Error, StartError
from ..forks import withheld
from ..node import Node
from .access import Access
from .app import node_app, overflow_app, session_app
from .formats import error_body
from .requests import PATIENCE

_LONGEST_HEAD = 2**16
_LAST_ANSWERS = 1.0  # seconds


@contextlib.asynccontextmanager
async def serve(node: Node) -> AsyncIterator[str | None]:
    """Gives the URL, unless the state folder's socket is all that it listens on."""
    settings = node.config.settings
    async with contextlib.AsyncExitStack() as stack:
        local = stack.enter_context(node.folder.listening(node.folder.http_socket))
        anyone = session_app(node.sessions, lambda *_: True)
        await stack.enter_async_context(_serving(anyone, local.dup(), settings))
        url = None
        if listen := node.config.listen:
            access, listener = Access(node.token), _bind(listen)
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)
            url = f"http://{Listen(host, listener.getsockname()[1])}"
            await stack.enter_async_context(_serving(node_app(node, access), listener, settings))
            node.sign_in_link = lambda: f"{url}/{access.sign_in_query()}"
        yield url


def _bind(listen: Listen) -> socket.socket:
    try:
        return socket.create_server(
            listen, family=socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        )
    except OSError as error:
        problem = str(error.strerror).partition(" (")[0]
        raise StartError(f"can't listen on {listen}: {problem}; change supervisor.listen") from None


@contextlib.asynccontextmanager
async def _serving(
    app: ASGIApp, listener: socket.socket, settings: Settings
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        http=type("Protocol", (_Protocol,), {"settings": settings}),
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        proxy_headers=False,
        backlog=4096,
        timeout_keep_alive=75,  # longer than proxies keep theirs, so that they close first
    )
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        with withheld(listener.fileno()):
            yield
    finally:
        state = server.server_state
        server.servers[0].close()
        for connection in list(state.connections):
            connection.shutdown()
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=_LAST_ANSWERS)
        for connection in list(state.connections):
            connection.transport.abort()
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=_LAST_ANSWERS)


class _Protocol(HttpToolsProtocol):
    """Adds the bounds that uvicorn leaves out: on connections, and on a request's head."""

    settings: Settings

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.access_log = False  # URLs hold signatures
        self.logger = logging.getLogger("supervisord_lite.http")
        self._head = 0  # bytes of the head that is being read
        self._in_body = False
        self._timer: asyncio.TimerHandle | None = None
        self._while_open = contextlib.ExitStack()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._while_open.enter_context(withheld(transport.get_extra_info("socket").fileno()))
        self._over_limit = len(self.connections) > self.settings.limits.connections
        if self._over_limit:
            self.app = overflow_app(self.settings)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._while_open.close()
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head += 0 if self._in_body else len(data)
        super().data_received(data)
        if self._head > _LONGEST_HEAD:
            self._refuse(431, Error("too_large", f"the headers are past {_LONGEST_HEAD:,} bytes"))
        elif self._head or (self._in_body and self.cycle.response_complete):
            self._expect_head()

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self._head, self._in_body = 0, True
        super().on_headers_complete()
        if self._over_limit:
            self.shutdown()  # once it has its answer

    def on_message_complete(self) -> None:
        self._in_body = False
        super().on_message_complete()

    def _expect_head(self) -> None:
        patience = 1 if self._over_limit else PATIENCE
        self._timer = self._timer or self.loop.call_later(patience, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, status: int, error: Error) -> None:
        body = error_body(error)
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        if not self.transport.is_closing():
            self.transport.write(STATUS_LINE[status] + head % len(body) + body)
            self.transport.close()
