"""Keeps a node's file descriptors out of any fork of the application that embeds the node.

Other processes learn that a node has died when its pipes, sockets and lock are closed, and the
kernel closes each only when its last copy is closed. Close-on-exec does not help with a fork that
never calls exec, such as a worker of a process pool. So an at-fork hook drops the fork's copies.
"""

import contextlib
import os
from collections.abc import Iterator

_withheld: set[int] = set()


@contextlib.contextmanager
def withheld(fd: int) -> Iterator[None]:
    """Keeps the descriptor out of any fork that is made during the block.

    Leave the block before closing the descriptor, because its number may be reused at once.
    """
    _withheld.add(fd)
    try:
        yield
    finally:
        _withheld.discard(fd)


def _drop_withheld() -> None:
    """Points the withheld descriptors at /dev/null in a new fork.

    They are not closed, because the fork's copies of the objects that own them may close them
    later.
    """
    if _withheld:
        null = os.open(os.devnull, os.O_RDWR)
        while _withheld:
            os.dup2(null, _withheld.pop(), inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_drop_withheld)
