"""New ids, and this node's wall clock."""

import os
import time

from .core.clocks import NodeTime


def new_id() -> str:
    """Returns a unique id that starts with the time, so new ids are close together in an index.

    Nothing depends on the order of ids.
    """
    return f"{time.time_ns():016x}{os.urandom(8).hex()}"


def node_time() -> NodeTime:
    return NodeTime(time.time())
