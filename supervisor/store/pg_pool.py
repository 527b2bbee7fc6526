"""The pool of a node's own connections to PostgreSQL.

No call waits for ever. Each statement has a deadline, and a watchdog thread shuts down the socket
of any connection that is overdue. The server process of a broken connection may still hold locks,
so the pool remembers it and terminates it through the next connection that is used.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from ..core.errors import StartError
from .pg_clock import ServerClock
from .pg_connection import Connection
from .pg_errors import is_refusal
from .pg_poolers import Fetch, pooler_keeps_sessions
from .pg_settings import durability_for, settings_for
from .port import StoreError

log = logging.getLogger("supervisord_lite")

# Only a backend that is waiting for its client may be terminated. If it is waiting for a standby,
# terminating it would complete the commit without the standby.
AWAITS_CLIENT = "wait_event_type = 'Client'"
_POLL_EVERY = 0.002  # seconds between checks for a free connection
_POOLER_ASSIGNS_WITHIN = (
    0.05  # seconds within which a pooler assigns a server process, if one is free
)
_PING = 2  # seconds between a listener's checks of its connection
_POLL_STORE_EVERY = 0.5  # seconds between polls of the store by a node that can't listen


def check_url(url: str) -> None:
    """Raises StartError if the URL is malformed, without showing any of it.

    libpq's own errors would quote the URL. And if a password contains @ or /, libpq reads a part of
    it as the host, which its errors also show.
    """
    credentials = url.partition("://")[2].rpartition("@")[0]
    with contextlib.suppress(psycopg.Error, UnicodeError):
        conninfo_to_dict(url)
        if {"@", "/"}.isdisjoint(credentials):
            return
    raise StartError("the store's URL is malformed; percent-encode any @, /, % or space in a value")


class Connections:
    """A pool with a connection for each thread that is using the store at the same time."""

    def __init__(self, url: str, timeout: float, fsync: bool) -> None:
        self.pooler_keeps_sessions = False  # until `examine_pooler` has shown that it does
        self._url = url
        self._name = f"supervisord-lite {os.urandom(8).hex()}"
        self._timeout = timeout
        self._fsync = fsync
        self._clock = ServerClock()
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._open: set[Connection] = set()  # idle, busy, or on their way from one to the other
        # The pids of backends that may not have noticed that their connection broke, each with a
        # time. A backend that is shared through a pooler is ours only while it is in a transaction
        # that began by that time.
        self._lost: dict[int, float] = {}
        self._silent = False  # the last try to connect timed out
        self._probing = threading.Lock()
        self.closed = threading.Event()
        threading.Thread(target=self._abort_overdue, name="store-watch", daemon=True).start()

    @contextmanager
    def taken(self) -> Iterator[Connection]:
        connection = self._reuse() or self._connect_or_wait()
        self._busy.add(connection)
        sound = True
        try:
            if self.closed.is_set():
                raise StoreError("PostgreSQL: the store is closed")
            if self._lost:
                self._terminate_lost(connection)
            yield connection
        except (psycopg.Error, StoreError) as error:
            # Discard this connection and the idle ones unless the server only refused the
            # statement. After a failover they may lead to a standby, or to nothing.
            sound = is_refusal(error)
            if connection.raw.broken:
                began = connection.began if connection.is_shared else sys.float_info.max
                self._lost[connection.pid] = began or 0
            raise
        finally:
            self._busy.discard(connection)
            if sound and connection.raw.pgconn.transaction_status == TransactionStatus.IDLE:
                self._idle.append(connection)
            else:
                connection.close()
            if not sound or self.closed.is_set():
                self._drop_idle()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self.taken() as connection, connection.transaction():
            yield connection

    def fetch(self, sql: str, parameters: Sequence[Any], size: int) -> list[Any]:
        """Runs one statement, and commits it."""
        with self.taken() as connection:
            if not connection.is_shared:
                return connection.fetch(sql, parameters, size)
            # A shared connection's settings last for one transaction.
            with connection.transaction():
                return connection.fetch(sql, parameters, size)

    def examine_pooler(self) -> None:
        @contextmanager
        def dial() -> Iterator[tuple[Fetch, int]]:
            with contextlib.closing(self._dial()) as connection:
                self._busy.add(connection)
                try:
                    yield connection.fetch, connection.raw.info.backend_pid
                finally:
                    self._busy.discard(connection)

        self.pooler_keeps_sessions = pooler_keeps_sessions(dial)

    def close(self) -> None:
        self.closed.set()
        for connection in list(self._busy):
            connection.abort()
        self._drop_idle()

    def _reuse(self) -> Connection | None:
        with contextlib.suppress(IndexError):
            while (connection := self._idle.pop()).hung_up:
                connection.close()
            return connection
        return None

    def _connect_or_wait(self) -> Connection:
        """Opens a connection or, if that is refused, waits for one of the pool's to be free.

        The server, the role or a pooler may be at its limit on connections.
        """
        try:
            return self._connect()
        except psycopg.errors.ConnectionTimeout:
            raise
        except psycopg.OperationalError:
            give_up_at = time.monotonic() + self._timeout
            while time.monotonic() < give_up_at and self._has_any():
                if connection := self._reuse():
                    return connection
                time.sleep(_POLL_EVERY)
            raise

    def _has_any(self) -> bool:
        return any(not (one.raw.closed or one.is_listening) for one in self._open.copy())

    def _connect(self) -> Connection:
        # While the server is not answering, only one caller tries to connect and the others fail at
        # once. Otherwise each queued call would wait for a timeout of its own.
        probing = self._silent
        if probing and not self._probing.acquire(blocking=False):
            raise StoreError("PostgreSQL: the server is not answering")
        silent = False
        try:
            connection = self._dial()
        except psycopg.errors.ConnectionTimeout:
            silent = True
            raise
        finally:
            self._silent = silent
            if probing:
                self._probing.release()
        self._open.difference_update([one for one in self._open.copy() if one.raw.closed])
        self._open.add(connection)
        self._busy.add(connection)
        try:
            if self.pooler_keeps_sessions:  # the pooler may have none free until one of ours closes
                due = time.monotonic() + _POOLER_ASSIGNS_WITHIN
                connection.wait_for_server(lambda: bool(self._idle) and time.monotonic() > due)
            self._configure(connection)
        except BaseException:
            self._busy.discard(connection)
            connection.close()
            raise
        return connection

    def _dial(self) -> Connection:
        try:
            raw = psycopg.connect(
                self._url,
                autocommit=True,
                prepare_threshold=None,
                connect_timeout=min(max(round(self._timeout), 2), 10),
                application_name="supervisord-lite",
                client_encoding="UTF8",
            )
            return Connection(raw, self._timeout * 2, self._clock)
        except (OSError, UnicodeError) as error:  # no descriptor left, or an impossible host name
            raise StoreError(f"PostgreSQL: can't connect: {error}") from None

    def _configure(self, connection: Connection) -> None:
        [(inherited, connection.pid)] = connection.fetch(
            "SELECT pg_catalog.current_setting('synchronous_commit'), pg_catalog.pg_backend_pid()"
        )
        server = connection.raw.info
        is_shared = connection.pid != server.backend_pid and not self.pooler_keeps_sessions
        self._lost.pop(connection.pid, None)
        durability = durability_for(inherited, fsync=self._fsync)
        settings = settings_for(server.server_version, self._name, self._timeout, durability)
        connection.configure(settings, is_shared=is_shared)

    def _terminate_lost(self, connection: Connection) -> None:
        """Terminates the backends of broken connections.

        Otherwise they would hold their locks until TCP gave up, which takes hours.
        """
        lost = self._lost.copy()
        alive = connection.fetch(
            f"""SELECT pid, CASE WHEN {AWAITS_CLIENT} THEN pg_terminate_backend(pid) END
            FROM unnest($1::int[], $2::float8[]) AS lost(pid, began)
            JOIN pg_stat_activity USING (pid)
            WHERE application_name = $3 AND coalesce(date_part('epoch', xact_start), 0) <= began""",
            [list(lost), list(lost.values()), self._name],
        )
        for pid in lost.keys() - {pid for pid, _ in alive}:
            self._lost.pop(pid, None)

    def _drop_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _abort_overdue(self) -> None:
        while not self.closed.wait(min(self._timeout / 4, 0.5)):
            for connection in list(self._busy):
                if (overdue_at := connection.overdue_at) and overdue_at < time.monotonic():
                    connection.abort()


def relay(connections: Connections, channel: str, hear: Callable[[str], None]) -> None:
    """Calls `hear` with each notification's payload, and with "" if some may have been missed."""
    can_listen = True
    while not connections.closed.is_set():
        with contextlib.suppress(psycopg.Error, StoreError):
            if can_listen:
                _listen(connections, channel, hear)
                can_listen = False
        hear("")
        connections.closed.wait(_POLL_STORE_EVERY)


def _listen(connections: Connections, channel: str, hear: Callable[[str], None]) -> None:
    """Listens until the connection fails, and then raises. Returns if LISTEN is not possible."""
    with connections.taken() as connection:
        if connection.is_shared:
            log.warning(
                "the store is behind a pooler in transaction mode, where this node can't "
                "listen; it will look for other nodes' commits twice a second"
            )
            return
        connection.listen(channel)
        hear("")
        while True:
            for payload in connection.notifications(_PING):
                hear(payload)
            connection.listen(channel)  # again, as a ping
