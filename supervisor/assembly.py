"""Builds a `Node`, and gives it its frontends: the control socket and the two HTTP servers."""

from . import control
from .config import Config
from .node import Frontends, Node
lazy from .http import server  # a node that only runs programs never imports this


def assemble(config: Config, *, is_init: bool = False) -> Node:
    frontends = Frontends(
        control.serve,
        lambda node: server.serve_locally(node),  # the lambda defers the lazy import
        lambda node: server.serve_on_port(node),
    )
    return Node(config, frontends, is_init=is_init)
