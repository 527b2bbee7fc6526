"""Accepts connections, and reserves some file descriptors for the node's own use.

The kernel gives each new descriptor the lowest free number. So a connection's number tells how many
descriptors are in use, whether by the node or by an application that embeds it. Connections with a
number below the *ceiling* are served, and the numbers above it stay free for the node.

A connection above the ceiling is kept only until it has been sent a 503, and only a few are kept at
once. They are limited by a count and not by a range of numbers, because the node's own files could
fill such a range. At that limit accepting pauses, and further clients wait in the kernel's backlog.
After the pause, connections that have not sent a request are refused without waiting for one, so
that a liveness probe behind them is reached in time.
"""

import asyncio
import contextlib
import logging
import resource
import socket
import time
from collections.abc import Callable

from starlette.types import ASGIApp

from ..config import Config
from ..core.errors import Unavailable
from ..forks import withheld
from .protocol import Connection, Site

log = logging.getLogger("supervisord_lite")

# The numbers of descriptors that are reserved.
_FOR_A_WORKER_PROCESS = 16
_FOR_A_PROGRAM_PROCESS = 6
_FOR_THE_STORE_AND_THE_REST = 64
_ALWAYS_SERVED = 16  # by each listener, so the command line works while the port is full
_REFUSED_AT_ONCE = 32  # by each listener
_LISTENERS = 2

_BACKLOG = 4096
_ACCEPTS_A_TURN = 64
_PAUSE = 0.005  # seconds
_SWEEP_EVERY = 1.0  # seconds
_SWEPT_AT_ONCE = 1000  # connections checked in one sweep; the rest wait for the next
_WARN_EVERY = 60.0  # seconds
_SHUTDOWN_GRACE = 1.0  # seconds


def descriptor_ceiling(config: Config) -> int:
    """Returns the lowest descriptor number that is reserved for the node."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserve = (
        _FOR_A_WORKER_PROCESS * sum(w.processes + w.spares for w in config.workers.values())
        + _FOR_A_PROGRAM_PROCESS * sum(program.processes for program in config.programs.values())
        + _FOR_THE_STORE_AND_THE_REST
        + _LISTENERS * (_ALWAYS_SERVED + _REFUSED_AT_ONCE)
    )
    # The allowances are generous, and a large configuration must leave its clients something.
    return max(limit - reserve, limit // 4)


class Listener:
    """Serves `app` on a bound socket while its context lasts, and `overflow` past the limits."""

    def __init__(
        self, bound: socket.socket, config: Callable[[], Config], app: ASGIApp, overflow: ASGIApp
    ) -> None:
        self._socket = bound
        self._config = config
        self._site = Site(app)
        self._overflow = Site(overflow)
        self._served: dict[Connection, int] = {}  # with the number of its descriptor
        self._refused: set[Connection] = set()
        self._opening: set[asyncio.Task[None]] = set()
        self._ceiling = descriptor_ceiling(config())
        self._loop = asyncio.get_running_loop()
        self._resuming: asyncio.TimerHandle | None = None
        self._sweeping: asyncio.TimerHandle | None = None
        self._unswept: list[Connection] = []
        self._warn_at = 0.0

    async def __aenter__(self) -> None:
        self._socket.setblocking(False)
        self._socket.listen(_BACKLOG)
        self._loop.add_reader(self._socket.fileno(), self._accept)

    async def __aexit__(self, *_: object) -> None:
        self._loop.remove_reader(self._socket.fileno())
        if self._resuming:
            self._resuming.cancel()
        try:
            if self._opening:
                await asyncio.wait(self._opening)
            for end in (Connection.close_after_answer, Connection.abort):
                for connection in self._connections():
                    end(connection)
                if requests := self._site.requests | self._overflow.requests:
                    await asyncio.wait(requests, timeout=_SHUTDOWN_GRACE)
        finally:
            if self._sweeping:
                self._sweeping.cancel()

    def _connections(self) -> list[Connection]:
        return [one for one in (*self._served, *self._refused) if one.is_made]

    def _accept(self) -> None:
        self._follow_configuration()
        most = self._config().settings.limits.connections
        for _ in range(_ACCEPTS_A_TURN):
            if len(self._refused) >= _REFUSED_AT_ONCE:
                self._pause()
                return
            try:
                client, _ = self._socket.accept()
            except BlockingIOError:
                return
            except ConnectionError:  # the client left while it was in the backlog
                continue
            except OSError as error:  # an embedding application has used the reserve up, say
                self._warn(f"{error.strerror}; raise the limit with `ulimit -n`")
                self._pause()
                return
            if len(self._served) >= most:
                self._warn(f"{most:,} are open; raise supervisor.limits.connections")
                self._open(client, serve=False)
            elif client.fileno() >= self._ceiling and len(self._served) >= _ALWAYS_SERVED:
                self._warn("descriptors are running out; raise their limit with `ulimit -n`")
                self._open(client, serve=False)
            else:
                self._open(client, serve=True)

    def _open(self, client: socket.socket, *, serve: bool) -> None:
        while_open = contextlib.ExitStack()
        while_open.enter_context(withheld(client.fileno()))

        def forget(connection: Connection) -> None:
            while_open.close()
            self._served.pop(connection, None)
            self._refused.discard(connection)

        async def attach() -> None:
            try:
                await self._loop.connect_accepted_socket(lambda: connection, client)
            except OSError:
                forget(connection)
                client.close()

        connection = Connection(self._site if serve else self._overflow, forget)
        if serve:
            self._served[connection] = client.fileno()
        else:
            self._refused.add(connection)
        self._opening.add(task := self._loop.create_task(attach()))
        task.add_done_callback(self._opening.discard)
        self._sweeping = self._sweeping or self._loop.call_later(_SWEEP_EVERY, self._sweep)

    def _pause(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._resuming = self._loop.call_later(_PAUSE, self._resume_once_read)

    def _resume_once_read(self) -> None:
        """Resumes accepting once the newest connections have had time to be read.

        On a busy loop, the pause alone can be over before that.
        """
        step = self._resume_once_read if self._opening else self._resume
        self._resuming = self._loop.call_later(_PAUSE, step)

    def _resume(self) -> None:
        if len(self._refused) >= _REFUSED_AT_ONCE:
            for connection in list(self._refused):
                connection.refuse_if_silent(too_many_connections())
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _sweep(self) -> None:
        self._follow_configuration()
        now = time.monotonic()
        self._unswept = self._unswept or self._connections()
        for connection in self._unswept[-_SWEPT_AT_ONCE:]:
            if connection in self._served or connection in self._refused:
                connection.drop_if_stalled(now)
        del self._unswept[-_SWEPT_AT_ONCE:]
        is_needed = self._served or self._refused or self._unswept
        self._sweeping = self._loop.call_later(_SWEEP_EVERY, self._sweep) if is_needed else None

    def _follow_configuration(self) -> None:
        """Recomputes the ceiling, and closes connections above it if a reload has lowered it.

        A reload that adds processes needs descriptors for them. The clients can reconnect and
        resume.
        """
        before, self._ceiling = self._ceiling, descriptor_ceiling(self._config())
        if self._ceiling < before:
            for connection, number in list(self._served.items())[_ALWAYS_SERVED:]:
                if number >= self._ceiling and connection.is_made:
                    connection.abort()

    def _warn(self, why: str) -> None:
        if (now := time.monotonic()) >= self._warn_at:
            self._warn_at = now + _WARN_EVERY
            log.warning("refusing HTTP connections: %s", why)


def too_many_connections() -> Unavailable:
    problem = "this node has all the connections that it can take; try again, or close some"
    return Unavailable("too_many_connections", problem)
