"""Runs uvicorn inside the node's event loop, leaving signals and logging as they are."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import uvicorn
from starlette.types import ASGIApp

from ..config import Settings
from ..config.parsers import Listen
from ..core.errors import StartError
from ..forks import withheld
from ..node import Listening, Node
from .access import Access
from .app import node_app, session_app
from .protocol import Protocol

_LAST_ANSWERS = 1.0  # seconds


@contextlib.asynccontextmanager
async def serve(node: Node) -> AsyncIterator[Listening | None]:
    """Gives None if the state folder's socket is all that it listens on."""
    settings = node.config.settings
    async with contextlib.AsyncExitStack() as stack:
        local = stack.enter_context(node.folder.listening(node.folder.http_socket))
        anyone = session_app(node.sessions, lambda *_: True)
        await stack.enter_async_context(_serving(anyone, local.dup(), settings))
        listening = None
        if listen := node.config.listen:
            access, listener = Access(node.token), _bind(listen)
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)
            url = f"http://{Listen(host, listener.getsockname()[1])}"
            await stack.enter_async_context(_serving(node_app(node, access), listener, settings))
            listening = Listening(url, lambda: f"{url}/{access.sign_in_query()}")
        yield listening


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
        http=type("Protocol", (Protocol,), {"settings": settings}),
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
