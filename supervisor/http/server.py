"""Serves a node on its port and on the state folder's socket, inside the node's event loop."""

import contextlib
import socket
import sys
from collections.abc import AsyncIterator

from starlette.types import ASGIApp

from ..config.parsers import Listen
from ..core.errors import StartError
from ..forks import withheld
from ..node import Listening, Node
from .access import Access
from .app import node_app, overflow_app, owner_app
from .listener import Listener

_UNSENT_IN_THE_KERNEL = 2**17
# A Python that was built with old headers lacks the name.
_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25 if sys.platform == "linux" else 0x201)


@contextlib.asynccontextmanager
async def serve_locally(node: Node) -> AsyncIterator[None]:
    """Serves the state folder's socket, which it makes anew each time it is entered."""
    anyone = owner_app(node.sessions)  # only the folder's owner can reach the socket
    with node.folder.listening(node.folder.http_socket) as bound:
        async with _listener(node, bound, anyone):
            yield


@contextlib.asynccontextmanager
async def serve_on_port(node: Node) -> AsyncIterator[Listening | None]:
    """Serves the node's TCP port. Yields None if the configuration names no port."""
    if not (listen := node.config.listen):
        yield None
        return
    access = Access(node)
    with _bind(listen) as bound, withheld(bound.fileno()):
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host)
        url = f"http://{Listen(host, bound.getsockname()[1])}"
        async with _listener(node, bound, node_app(node, access)):
            yield Listening(url, lambda: f"{url}/{access.sign_in_query()}")


def _listener(node: Node, bound: socket.socket, app: ASGIApp) -> Listener:
    return Listener(bound, lambda: node.config, app, overflow_app(node.config.settings))


def _bind(listen: Listen) -> socket.socket:
    try:
        bound = socket.create_server(
            listen, family=socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        )
    except OSError as error:
        problem = str(error.strerror).partition(" (")[0]
        raise StartError(f"can't listen on {listen}: {problem}; change supervisor.listen") from None
    # Connections inherit these.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Without this limit the kernel buffers megabytes for each slow reader, and the reader seems
    # stalled until that buffer has drained.
    with contextlib.suppress(OSError):
        bound.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, _UNSENT_IN_THE_KERNEL)
    return bound
