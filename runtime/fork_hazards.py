"""Says whether imports have left this process in a state that is unsafe to fork.

A forked child has only the thread that called fork. It would wait for ever for work from the other
threads, or for a lock that one of them held. It also shares each open descriptor with all other
forks, so their reads and writes on one connection would be interleaved. Using a GPU causes both
hazards: its driver starts threads, and keeps a device open. And a `TemporaryDirectory` would be
removed by the first fork to exit, while the others still use it.
"""

import contextlib
import fcntl
import gc
import os
import select
import socket
import stat
import sys
import threading
import time
import warnings
from pathlib import Path
lazy import tempfile

from . import kernel

_UNPATCHED = os.fork, select.select, socket.socket, threading.get_ident
_STATELESS_DEVICES = ("/dev/null", "/dev/random", "/dev/urandom", "/dev/zero")
_THREADS_END = 0.25  # seconds; the kernel lists a thread for a moment after it was joined


def is_patched() -> bool:
    """Whether gevent or the like has replaced parts of the standard library."""
    return (os.fork, select.select, socket.socket, threading.get_ident) != _UNPATCHED


class Hazards:
    """Detects what imports have done to the process. Create it before those imports."""

    def __init__(self) -> None:
        self._open_before = kernel.open_descriptors()

    def find(self) -> str | None:
        """Describes the first hazard, such as "started a thread". None if forking is safe."""
        if is_patched():
            return "patched the standard library, as gevent does"
        for fd, name in kernel.open_descriptors().items():
            if fd not in self._open_before and not _may_be_shared(fd, name):
                return f"left {_in_words(fd, name)} open"
        if _has_temporary_folder():
            return "made a temporary folder"
        if _has_children():
            return "started a process"
        if names := [one.name for one in threading.enumerate()[1:]]:
            return f"started a thread ({', '.join(names)})"
        return "started a thread" if _threads_outlast_a_fork() else None


def reseed() -> None:
    """Reseeds NumPy and PyTorch after a fork, or every fork would draw the same numbers.

    The standard `random` module reseeds itself.
    """
    for name in ("numpy.random", "torch.random"):
        if generator := sys.modules.get(name):
            generator.seed()


def _may_be_shared(fd: int, name: str) -> bool:
    """Whether forks can share this descriptor: a file in append mode, or a stateless device."""
    is_log = stat.S_ISREG(os.fstat(fd).st_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND
    return bool(is_log) or name in _STATELESS_DEVICES


def _in_words(fd: int, name: str) -> str:
    mode = os.fstat(fd).st_mode
    if stat.S_ISCHR(mode):
        return f"a GPU or another device ({name})"
    return "a socket" if stat.S_ISSOCK(mode) else name


def _has_temporary_folder() -> bool:
    made = (one for one in gc.get_objects() if type(one) is tempfile.TemporaryDirectory)
    return any(Path(one.name).exists() for one in made)


def _has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass  # reaped a child that had already ended
        return True
    return False


def _threads_outlast_a_fork() -> bool:
    """Forks once as a test, and returns whether this process still has other threads.

    Some libraries, such as NumPy's OpenBLAS, stop their threads before a fork, and so are safe.
    """
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (pid := os.fork()):
            os._exit(0)
    with contextlib.suppress(ChildProcessError):  # a module may have set SIGCHLD to be ignored
        os.waitpid(pid, 0)
    give_up_at = time.monotonic() + _THREADS_END
    while time.monotonic() < give_up_at:
        if (own := kernel.resources_of(os.getpid())) and own.threads == 1:
            return False
        time.sleep(0.005)
    return True
