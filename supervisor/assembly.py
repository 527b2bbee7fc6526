"""Makes a node with its frontends."""

from contextlib import AbstractAsyncContextManager

from . import control
from .config import Config
from .node import Node
lazy from .http.server import serve  # a node with programs alone does without


def assemble(config: Config) -> Node:
    return Node(config, control.serve, _serve_http)


def _serve_http(node: Node) -> AbstractAsyncContextManager[str | None]:
    return serve(node)
