"""Keeps a node's descriptors from any fork of the application that it runs in.

The kernel tells of a node's death by closing its pipes, sockets and lock, but only once the last
copy of each is closed. Close-on-exec is no help against a fork that goes on, as in a process pool.
"""

import contextlib
import os
from collections.abc import Iterator

_withheld: set[int] = set()


@contextlib.contextmanager
def withheld(fd: int) -> Iterator[None]:
    """Leave the block before closing it, since its number is soon another file's."""
    _withheld.add(fd)
    try:
        yield
    finally:
        _withheld.discard(fd)


def _disown() -> None:
    """They stay open, on /dev/null, as the fork's copies of their owners may still close them."""
    if _withheld:
        null = os.open(os.devnull, os.O_RDWR)
        while _withheld:
            os.dup2(null, _withheld.pop(), inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_disown)
