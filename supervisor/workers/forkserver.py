"""Starts forkservers (runtime/forkserver.py), and asks them for processes.

The forkserver of `multiprocessing` is not used. It would block the event loop, import the
application's `__main__` in every child, be shared with the application, and report its own death
as its children's exit.
"""

import asyncio
import contextlib
import os
import pickle
import re
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from supervisord_lite.runtime import forkserver, kernel
from supervisord_lite.runtime.forkserver import NUMBER

from ..forks import withheld
from ..processes.environment import inherited
from ..processes.helpers import helper_command
from ..processes.lineage import Lineage

_FIRST_ANSWER_TIMEOUT = 10.0  # seconds, which include starting the server on a loaded machine
_ANSWER_TIMEOUT = 2.0
_STATUS_TIMEOUT = 0.25  # seconds to wait for the exit status once a process has ended
# Variables that the dynamic linker, the C library or the interpreter reads once, as it starts.
_READ_AT_START = re.compile(r"(DY)?LD_|MALLOC_|GLIBC_|OPENSSL_|LC_|LANG$|TZ$|PYTHON(?!PATH$)")

type _Variables = frozendict[str, str]


class Forked:
    """A newly forked process, which waits for `call` to tell it what to run."""

    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.pid = pid
        self._connection = connection

    async def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Has the process call the function, which also gets the descriptors given to `fork`."""
        with contextlib.suppress(OSError):  # the process has died, which the caller will notice
            call = pickle.dumps((function, arguments))
            await asyncio.get_running_loop().sock_sendall(self._connection, call)
            self._connection.shutdown(socket.SHUT_WR)

    async def reap(self) -> int | None:
        """Returns the ended process's exit status, or None if its forkserver is gone or frozen."""
        with self._connection:
            return await _read_number(self._connection, _STATUS_TIMEOUT)


class Forkserver:
    """One forkserver. It is started on demand, and restarted if it dies or does not answer."""

    def __init__(self, variables: _Variables, lineage: Lineage) -> None:
        self._variables = variables
        self._lineage = lineage
        self._tag = lineage.new_tag(worker=False)
        self._process: subprocess.Popen[bytes] | None = None
        self._has_answered = False
        # One request at a time, because a request that queued at the server could time out.
        self._fork_lock = asyncio.Lock()
        self._while_running = contextlib.ExitStack()

    def warm_up(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self.close()
        self._requests, theirs = socket.socketpair()
        self._while_running.enter_context(self._requests)
        self._while_running.enter_context(withheld(self._requests.fileno()))
        with theirs, kernel.tagging(self._tag):
            self._process = subprocess.Popen(
                helper_command(forkserver, theirs.fileno()),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=inherited() | dict(self._variables),
                start_new_session=True,
            )
        self._lineage.enter(self._tag, self._process.pid)

    async def fork(self, fds: Sequence[int]) -> Forked:
        async with self._fork_lock:
            for _ in range(3):
                self.warm_up()
                timeout = _ANSWER_TIMEOUT if self._has_answered else _FIRST_ANSWER_TIMEOUT
                if forked := await request_fork(self._requests, fds, timeout):
                    self._has_answered = True
                    return forked
                self.close()
        raise OSError("the forkserver does not answer; see the supervisor's standard error")

    def close(self) -> None:
        """Kills the forkserver. The processes that it has forked keep running."""
        self._while_running.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process, self._has_answered = None, False


class Forkservers:
    """A node's forkservers.

    Workers share one, unless their `env` sets a variable that is only read when a process starts.
    """

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._servers: dict[_Variables, Forkserver] = {}

    def for_env(self, env: Mapping[str, str]) -> Forkserver:
        variables = frozendict({name: env[name] for name in env if _READ_AT_START.match(name)})
        if variables not in self._servers:
            self._servers[variables] = Forkserver(variables, self._lineage)
        return self._servers[variables]

    def close(self) -> None:
        for server in self._servers.values():
            server.close()


async def request_fork(
    requests: socket.socket, fds: Sequence[int], timeout: float = _ANSWER_TIMEOUT
) -> Forked | None:
    """Asks a forkserver for a process. Returns None if it has died or does not answer in time."""
    with contextlib.ExitStack() as unless_forked:
        connection, theirs = socket.socketpair()
        unless_forked.enter_context(connection).setblocking(False)
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(requests, [b"."], [theirs.fileno(), *fds])
        pid = await _read_number(connection, timeout)
        if pid is None:
            return None
        if pid < 0:
            raise OSError(f"can't start a process: {os.strerror(-pid)}")
        unless_forked.pop_all()
        return Forked(pid, connection)


async def _read_number(connection: socket.socket, timeout: float) -> int | None:
    try:
        async with asyncio.timeout(timeout):
            data = await asyncio.get_running_loop().sock_recv(connection, NUMBER.size)
    except TimeoutError, ConnectionError:
        return None
    return int(NUMBER.unpack(data)[0]) if data else None
