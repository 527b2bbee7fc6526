"""Connections to PostgreSQL that never hang: the node's own, a listener, and borrowed ones."""

import asyncio
import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from ..core.errors import BadRequest
from .port import StoreError

_SLOWEST_LINK = 2**20  # bytes a second that a large statement is given time for


@contextmanager
def failures() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        # The text of a bad URL's error quotes the URL, password and all.
        malformed = isinstance(error, psycopg.ProgrammingError) and error.sqlstate is None
        text = "the URL is malformed" if malformed else str(error).partition("\n")[0]
        raise StoreError(f"PostgreSQL: {text}") from None


class _Connection:
    def __init__(self, raw: psycopg.Connection[Any], patience: float) -> None:
        self.raw = raw
        self.overdue_at: float | None = None
        self._patience = patience
        self._cursor = psycopg.Cursor(raw, row_factory=tuple_row)

    def fetch(self, sql: str, parameters: Any = None) -> list[Any]:
        self.overdue_at = time.monotonic() + self._patience + _size(parameters) / _SLOWEST_LINK
        try:
            self._cursor.execute(sql, parameters, binary=True)
            return self._cursor.fetchall() if self._cursor.rownumber is not None else []
        finally:
            self.overdue_at = None

    def sever(self) -> None:
        """Wakes the thread that is waiting on it, with an error."""
        with (
            contextlib.suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(self.raw.fileno())) as duplicate,
        ):
            duplicate.shutdown(socket.SHUT_RDWR)


class Connections:
    """As many as there are threads in the store at once. One that goes silent is cut."""

    def __init__(self, url: str, patience: float, fsync: bool) -> None:
        self._url = url
        self._patience = patience
        self._fsync = fsync
        self._idle: list[_Connection] = []
        self._busy: set[_Connection] = set()
        self._closed = False
        threading.Thread(target=self._cut_overdue, name="store-watch", daemon=True).start()

    def connect(self) -> _Connection:
        raw = psycopg.connect(
            self._url,
            autocommit=True,
            connect_timeout=max(2, round(self._patience)),
            fallback_application_name="supervisord-lite",
            client_encoding="UTF8",
        )
        connection = _Connection(raw, self._patience * 2)
        milliseconds = str(int(self._patience * 1000))
        settings = {
            # The server frees the locks of a node that froze in mid-transaction.
            "idle_in_transaction_session_timeout": milliseconds,
            "lock_timeout": milliseconds,
            "default_transaction_isolation": "read committed",
            "plan_cache_mode": "force_generic_plan",
            # Plans are cached, and one made while a table was empty would scan it for ever.
            "enable_seqscan": "off",
            "enable_hashjoin": "off",
            "enable_mergejoin": "off",
            "enable_bitmapscan": "off",
            "jit": "off",
        }
        with self.watched(connection):
            [(durability,)] = connection.fetch("SHOW synchronous_commit")
            if not self._fsync or durability == "off":
                settings["synchronous_commit"] = "on" if self._fsync else "off"
            connection.fetch(
                "SELECT set_config(name, value, false) "
                "FROM unnest(%s::text[], %s::text[]) AS settings(name, value)",
                [list(settings), list(settings.values())],
            )
        return connection

    def fetch(self, sql: str, parameters: Any) -> list[Any]:
        with self._taken() as connection:
            return connection.fetch(sql, parameters)

    @contextmanager
    def transaction(self) -> Iterator[_Connection]:
        with self._taken() as connection:
            connection.fetch("BEGIN")
            try:
                yield connection
            except BaseException:
                with contextlib.suppress(psycopg.Error):
                    connection.fetch("ROLLBACK")
                raise
            if connection.raw.pgconn.transaction_status == psycopg.pq.TransactionStatus.INERROR:
                connection.fetch("ROLLBACK")  # COMMIT would do the same, and report success
                raise StoreError("PostgreSQL: the transaction had already failed")
            connection.fetch("COMMIT")

    def close(self) -> None:
        self._closed = True
        for connection in list(self._busy):
            connection.sever()
        self._drop_idle()

    @contextmanager
    def _taken(self) -> Iterator[_Connection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.connect()
        try:
            with self.watched(connection):
                yield connection
        finally:
            if connection.raw.closed or self._closed:
                connection.raw.close()
                self._drop_idle()  # whatever broke this one has broken those too
            else:
                self._idle.append(connection)

    @contextmanager
    def watched(self, connection: _Connection) -> Iterator[None]:
        self._busy.add(connection)
        try:
            yield
        finally:
            self._busy.discard(connection)

    def _drop_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().raw.close()

    def _cut_overdue(self) -> None:
        while not self._closed:
            time.sleep(min(self._patience / 4, 0.5))
            for connection in list(self._busy):
                if (overdue_at := connection.overdue_at) and overdue_at < time.monotonic():
                    connection.sever()


class Listener:
    """Passes each notification's payload on, and "" whenever some may have been missed."""

    def __init__(self, connections: Connections, channel: str, hear: Callable[[str], None]) -> None:
        self._connections = connections
        self._channel = channel
        self._hear = hear
        self._closed = False
        self._connection: _Connection | None = None
        threading.Thread(target=self._listen, name="store-listen", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        if self._connection:
            self._connection.sever()

    def _listen(self) -> None:
        while not self._closed:
            try:
                connection = self._connection = self._connections.connect()
                with contextlib.closing(connection.raw):
                    self._relay(connection)
            except psycopg.Error:
                time.sleep(0.2)

    def _relay(self, connection: _Connection) -> None:
        with self._connections.watched(connection):
            while not self._closed:
                connection.fetch(f'LISTEN "{self._channel}"')  # again and again, as a ping
                self._hear("")
                for notice in connection.raw.notifies(timeout=10):
                    self._hear(notice.payload)


class AsyncLoan:
    """An application's AsyncConnection, made usable from a store thread."""

    def __init__(self, raw: psycopg.AsyncConnection[Any]) -> None:
        self._raw = raw
        self._loop = asyncio.get_running_loop()

    def fetch(self, sql: str, parameters: Any = None) -> list[Any]:
        async def fetch() -> list[Any]:
            cursor = psycopg.AsyncCursor(self._raw, row_factory=tuple_row)
            await cursor.execute(sql, parameters, binary=True)
            return await cursor.fetchall() if cursor.rownumber is not None else []

        return asyncio.run_coroutine_threadsafe(fetch(), self._loop).result()


def lend(connection: object) -> AsyncLoan | _Connection:
    """Wraps an application's connection for `borrow`. Call it on the connection's own loop."""
    if not isinstance(connection, psycopg.Connection | psycopg.AsyncConnection):
        kind = type(connection).__name__
        raise BadRequest("bad_connection", f"a psycopg 3 connection is needed, not {kind}")
    idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    if idle and connection.autocommit:
        raise BadRequest("bad_connection", "the connection must be inside a transaction")
    if isinstance(connection, psycopg.AsyncConnection):
        return AsyncLoan(connection)
    return _Connection(connection, 0)


@contextmanager
def borrow(loan: AsyncLoan | _Connection) -> Iterator[AsyncLoan | _Connection]:
    loan.fetch("SAVEPOINT supervisord_lite")
    try:
        yield loan
    except BaseException:
        loan.fetch("ROLLBACK TO supervisord_lite")
        raise
    loan.fetch("RELEASE supervisord_lite")


def _size(parameters: Any) -> int:
    columns = parameters if isinstance(parameters, list) else ()
    blobs = (c for c in columns if isinstance(c, list) and isinstance(c[0], bytes))
    return sum(len(blob or b"") for column in blobs for blob in column)
