"""Opens the standard streams that a process was started without."""

import os
import sys


def open_missing_streams() -> None:
    """Opens /dev/null as each missing standard stream. Call it before opening anything else.

    A new descriptor gets the lowest free number. So a socket or the store could become standard
    output and have the log written into it, and libuv aborts when it closes a number below 3.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
        name = ("stdin", "stdout", "stderr")[fd]
        if getattr(sys, name) is None:
            mode = "w" if fd else "r"
            setattr(sys, name, os.fdopen(fd, mode, 1, errors="backslashreplace", closefd=False))
    os.close(fd)
