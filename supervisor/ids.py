"""New ids, and this node's wall clock."""

import time
import uuid

from .core.clocks import NodeTime


def new_id() -> str:
    """Unique, and close to its neighbours in an index. Nothing depends on the order."""
    return uuid.uuid7().hex


def node_time() -> NodeTime:
    return NodeTime(time.time())
