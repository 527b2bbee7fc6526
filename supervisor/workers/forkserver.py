"""Starts forkservers (runtime/forkserver.py), and asks them for processes.

multiprocessing's own would block the event loop, import the application's `__main__` in every
child, be shared with the application, and report its own death as its children's exit.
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

_ANSWER = 10.0  # seconds, which include starting the server on a loaded machine
_QUICK_ANSWER = 2.0
_STATUS_FOLLOWS = 0.25  # seconds after a process has ended
# Variables that the dynamic linker, the C library or the interpreter reads once, as it starts.
_READ_AT_START = re.compile(r"(DY)?LD_|MALLOC_|GLIBC_|OPENSSL_|LC_|LANG$|TZ$|PYTHON(?!PATH$)")

type _Variables = frozendict[str, str]


class Forked:
    """A process that waits to be told what to do."""

    def __init__(self, pid: int, line: socket.socket) -> None:
        self.pid = pid
        self._line = line

    async def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """The function also gets the descriptors that the process was forked with."""
        with contextlib.suppress(OSError):  # it has died, which its caller will see
            call = pickle.dumps((function, arguments))
            await asyncio.get_running_loop().sock_sendall(self._line, call)
            self._line.shutdown(socket.SHUT_WR)

    async def reap(self) -> int | None:
        """Call it once the process has ended. None if the server is gone or frozen."""
        with self._line:
            return await _read_number(self._line, _STATUS_FOLLOWS)


class Forkserver:
    """It is started when it is needed, and again if it has died or does not answer."""

    def __init__(self, variables: _Variables, lineage: Lineage) -> None:
        self._variables = variables
        self._lineage = lineage
        self._tag = lineage.new_tag(worker=False)
        self._process: subprocess.Popen[bytes] | None = None
        self._has_answered = False
        self._turn = asyncio.Lock()  # a queue at the server would look like a server that is stuck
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
        async with self._turn:
            for _ in range(3):
                self.warm_up()
                patience = _QUICK_ANSWER if self._has_answered else _ANSWER
                if forked := await request_fork(self._requests, fds, patience):
                    self._has_answered = True
                    return forked
                self.close()
        raise OSError("the forkserver does not answer; see the supervisor's standard error")

    def close(self) -> None:
        """The processes that it has forked go on."""
        self._while_running.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process, self._has_answered = None, False


class Forkservers:
    """Workers share one, unless their `env` sets a variable that a process reads as it starts."""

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
    requests: socket.socket, fds: Sequence[int], patience: float = _QUICK_ANSWER
) -> Forked | None:
    """None if the server at the socket's other end has died, or does not answer in time."""
    with contextlib.ExitStack() as unless_forked:
        line, theirs = socket.socketpair()
        unless_forked.enter_context(line).setblocking(False)
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(requests, [b"."], [theirs.fileno(), *fds])
        pid = await _read_number(line, patience)
        if pid is None:
            return None
        if pid < 0:
            raise OSError(f"can't start a process: {os.strerror(-pid)}")
        unless_forked.pop_all()
        return Forked(pid, line)


async def _read_number(line: socket.socket, timeout: float) -> int | None:
    try:
        async with asyncio.timeout(timeout):
            data = await asyncio.get_running_loop().sock_recv(line, NUMBER.size)
    except TimeoutError, ConnectionError:
        return None
    return int(NUMBER.unpack(data)[0]) if data else None
