"""New ids, and this node's wall clock."""

import os
import time

from .core.clocks import NodeTime


def new_id() -> str:
    """Unique, and close to its neighbours in an index. Nothing depends on the order."""
    return f"{time.time_ns():016x}{os.urandom(8).hex()}"


def node_time() -> NodeTime:
    return NodeTime(time.time())
