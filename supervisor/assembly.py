"""Makes a node with its frontends."""

from contextlib import AbstractAsyncContextManager

from . import control
from .config import Config
from .node import Listening, Node
lazy from .http.server import serve  # a node with programs alone does without


def assemble(config: Config, *, is_init: bool = False) -> Node:
    return Node(config, control.serve, _serve_http, is_init=is_init)


def _serve_http(node: Node) -> AbstractAsyncContextManager[Listening | None]:
    return serve(node)
