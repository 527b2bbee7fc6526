"""The process from which workers are forked. It has the runtime loaded, and none of your code.

A request is one byte on a socket, with descriptors attached. The first descriptor is a socket for
that child alone. On it the server reports the child's pid and later its exit status, and the child
reads which function to call. The other descriptors are passed to that function.

A child leaves the server's loop and exits as a script does. It inherits no state from
multiprocessing, so its handler is free to use that package. A child may also import more modules
and then become a forkserver itself (template.py).
"""

import contextlib
import gc
import os
import pickle
import select
import signal
import socket
import struct

from . import worker  # noqa: F401 (so that a child has nothing to import but its handler)
from .standard_streams import open_missing_streams

NUMBER = struct.Struct("q")  # a pid, the negated errno of a failed fork, or an exit status

_MOST_DESCRIPTORS = 16
# The server must survive these, since a service manager may signal every process and only the
# server can report the workers' exit statuses.
_CAUGHT = (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def main(requests: int) -> None:
    open_missing_streams()
    _reset_signals()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as in any script
    serve(requests)


def serve(requests: int) -> None:
    """Serves fork requests. Returns only in a child, after the requested function has returned."""
    gc.freeze()  # a garbage collection in a child would touch, and so copy, every page
    handlers = {number: signal.getsignal(number) for number in _CAUGHT}
    with socket.socket(fileno=requests) as supervisor:
        fds = _serve(supervisor)
    if not fds:
        os._exit(0)  # the `atexit` hooks of preloaded modules are for the children
    for fd in fds:
        os.set_inheritable(fd, False)
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    os.setsid()
    call = b""
    os.set_blocking(fds[0], True)  # it is not, if the application has set a default socket timeout
    # The socket is reset if the supervisor was killed before it had read this child's pid.
    with contextlib.suppress(ConnectionResetError), os.fdopen(fds[0], "rb") as child_socket:
        call = child_socket.read()
    if call:  # empty if the supervisor has given up on this child
        function, arguments = pickle.loads(call)
        function(*arguments, *fds[1:])


def _serve(supervisor: socket.socket) -> list[int]:
    """Forks for each request, and returns in the child with the request's descriptors.

    In the server, it returns an empty list once the supervisor has closed the socket and all the
    children have ended.
    """
    child_sockets: dict[int, int] = {}  # by pid
    wakeups, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in _CAUGHT:
        signal.signal(number, lambda *_: None)
    waiting = select.poll()
    for source in (wakeups, supervisor):
        waiting.register(source, select.POLLIN)
    accepts_requests = True
    while accepts_requests or child_sockets:
        if wakeups in dict(waiting.poll()):
            os.read(wakeups, 4096)
            _report_exits(child_sockets)
            continue
        request, fds, *_ = socket.recv_fds(supervisor, 1, _MOST_DESCRIPTORS)
        if not request:
            waiting.unregister(supervisor)
            accepts_requests = False
            continue
        try:
            pid = os.fork()
        except OSError as error:
            pid = -(error.errno or 1)
        if not pid:
            signal.set_wakeup_fd(-1)
            for fd in (wakeups, wake, *child_sockets.values()):
                os.close(fd)
            return fds
        _report(fds[0], pid)
        if pid > 0:
            child_sockets[pid] = fds.pop(0)
        for fd in fds:
            os.close(fd)
    return []


def _report_exits(child_sockets: dict[int, int]) -> None:
    while child_sockets and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        _report(child_socket := child_sockets.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]))
        os.close(child_socket)


def _report(child_socket: int, number: int) -> None:
    with contextlib.suppress(ConnectionError):
        os.write(child_socket, NUMBER.pack(number))


def _reset_signals() -> None:
    """Resets blocked and ignored signals, which every worker would inherit from an application."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in set(signal.Signals) - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores these
        if signal.getsignal(number) not in (signal.SIG_DFL, None):
            signal.signal(number, signal.SIG_DFL)
