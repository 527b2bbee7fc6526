"""A node's own connections to PostgreSQL, which never hang."""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from ..core.errors import StartError
from .port import StoreError, StoreFull
from .sql import POSTGRES_NOW

# Only such a backend may be ended. One that awaits a standby would commit without it.
AWAITS_CLIENT = "wait_event_type = 'Client'"
_SELECT_NOW = f"SELECT {POSTGRES_NOW}"
_SLOWEST_LINK = 2**20  # bytes a second that a large statement is given time for
_PING = 10  # seconds between a listener's checks of its connection


@contextmanager
def failures() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        summary = str(error).partition("\n")[0]  # the rest can quote stored values
        kind = StoreFull if isinstance(error, psycopg.errors.DiskFull) else StoreError
        raise kind(f"PostgreSQL: {summary}") from None


def check_url(url: str) -> None:
    """libpq's errors quote a bad URL, and it reads a password with @ or / in part as the host."""
    credentials = url.partition("://")[2].rpartition("@")[0]
    with contextlib.suppress(psycopg.Error, UnicodeError):
        conninfo_to_dict(url)
        if {"@", "/"}.isdisjoint(credentials):
            return
    raise StartError("the store's URL is malformed; percent-encode any @, /, % or space in a value")


class Connection:
    def __init__(self, raw: psycopg.Connection[Any], timeout: float) -> None:
        self.raw = raw
        self.pid = 0  # of its backend
        self.began: float | None = None  # the server's time at the transaction's first round trip
        self.overdue_at: float | None = None
        self._timeout = timeout
        self._unsent: list[tuple[str, Any]] = []
        # A descriptor of its own, because libpq closes its one whenever it likes.
        self._socket = socket.socket(fileno=os.dup(raw.fileno()))

    @property
    def hung_up(self) -> bool:
        """An idle connection is readable only if the server has closed it."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def begin(self) -> None:
        self.began = None
        self._unsent = [("BEGIN", None), (_SELECT_NOW, None)]

    def send(self, sql: str, parameters: Any = None) -> None:
        """It travels with the next `fetch`, which also raises its errors."""
        self._unsent.append((sql, parameters))

    def fetch(self, sql: str, parameters: Any = None) -> list[Any]:
        unsent, self._unsent = self._unsent, []
        statements = [*(() if sql.startswith("ROLLBACK") else unsent), (sql, parameters)]
        size = sum(blob_bytes(values) for _, values in statements)
        self.overdue_at = time.monotonic() + self._timeout + size / _SLOWEST_LINK
        try:
            with self.raw.pipeline() if len(statements) > 1 else contextlib.nullcontext():
                cursors = [self.raw.execute(*statement, binary=True) for statement in statements]
        finally:
            self.overdue_at = None
        if statements[0][0] == "BEGIN":
            [(self.began,)] = cursors[1].fetchall()
        return cursors[-1].fetchall() if cursors[-1].rownumber is not None else []

    def listen(self, channel: str) -> None:
        """LISTEN takes no parameter, and monitoring roles can read a statement's text."""
        self.send("SELECT set_config('supervisord_lite.channel', %s, false)", [channel])
        self.fetch("""DO $$ BEGIN
            EXECUTE 'LISTEN ' || quote_ident(current_setting('supervisord_lite.channel'));
        END $$""")

    def sever(self) -> None:
        """Wakes the thread that is waiting on it, with an error."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.raw.close()
        self._socket.close()


class Connections:
    """As many as there are threads in the store at once. One that goes silent is cut."""

    def __init__(self, url: str, timeout: float, fsync: bool) -> None:
        self._url = url
        self._name = f"supervisord-lite {os.urandom(8).hex()}"  # tells other nodes whose they are
        self._timeout = timeout
        self._fsync = fsync
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._lost: set[int] = set()  # backends that may not know that their connection broke
        self._silent = False  # the last try to connect timed out
        self._probing = threading.Lock()
        self.closed = threading.Event()
        threading.Thread(target=self._cut_overdue, name="store-watch", daemon=True).start()

    @contextmanager
    def taken(self) -> Iterator[Connection]:
        connection = self._reuse() or self._connect()
        self._busy.add(connection)
        sound = True
        try:
            if self.closed.is_set():
                raise StoreError("PostgreSQL: the store is closed")
            if self._lost:
                self._end_lost(connection)
            yield connection
        except psycopg.Error, StoreError:
            # After a failover it may be talking to a standby, or to nobody. So may the others.
            sound = False
            if connection.raw.broken:
                self._lost.add(connection.pid)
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
        with self.taken() as connection:
            connection.begin()
            try:
                yield connection
                if connection.raw.pgconn.transaction_status == TransactionStatus.INERROR:
                    # COMMIT would roll back, and report success.
                    raise StoreError("PostgreSQL: the transaction had already failed")
                connection.fetch("COMMIT")
            except BaseException:
                with contextlib.suppress(psycopg.Error):
                    connection.fetch("ROLLBACK")
                raise

    def close(self) -> None:
        self.closed.set()
        for connection in list(self._busy):
            connection.sever()
        self._drop_idle()

    def _reuse(self) -> Connection | None:
        with contextlib.suppress(IndexError):
            while (connection := self._idle.pop()).hung_up:
                connection.close()
            return connection
        return None

    def _connect(self) -> Connection:
        # While the server is silent one caller tries it, or each queued call would wait its turn.
        probing = self._silent
        if probing and not self._probing.acquire(blocking=False):
            raise StoreError("PostgreSQL: the server is not answering")
        silent = False
        try:
            connection = Connection(self._dial(), self._timeout * 2)
        except psycopg.errors.ConnectionTimeout:
            silent = True
            raise
        except (OSError, UnicodeError) as error:  # no descriptor left, or an impossible host name
            raise StoreError(f"PostgreSQL: can't connect: {error}") from None
        finally:
            self._silent = silent
            if probing:
                self._probing.release()
        self._busy.add(connection)
        try:
            self._configure(connection)
        except BaseException:
            self._busy.discard(connection)
            connection.close()
            raise
        return connection

    def _dial(self) -> psycopg.Connection[Any]:
        return psycopg.connect(
            self._url,
            autocommit=True,
            prepare_threshold=0,
            connect_timeout=min(max(round(self._timeout), 2), 10),
            application_name=self._name,
            client_encoding="UTF8",
        )

    def _configure(self, connection: Connection) -> None:
        milliseconds = str(int(self._timeout * 1000))
        settings = {
            # Frees the locks of a node that froze, though not after a pipeline: see `_end_lost`.
            "idle_in_transaction_session_timeout": milliseconds,
            "lock_timeout": milliseconds,
            "default_transaction_isolation": "read committed",
            "plan_cache_mode": "force_generic_plan",
            # Plans are cached, and one made while a table was empty would scan it for ever.
            "enable_seqscan": "off",
            "enable_hashjoin": "off",
            "enable_mergejoin": "off",
            "enable_bitmapscan": "off",
            "enable_sort": "off",
            "jit": "off",
        }
        [(durability, connection.pid)] = connection.fetch(
            "SELECT current_setting('synchronous_commit'), pg_backend_pid()"
        )
        self._lost.discard(connection.pid)
        # Always set, so that a reload of the server's configuration can't turn it off.
        durable = "on" if durability == "off" else durability
        settings["synchronous_commit"] = durable if self._fsync else "off"
        connection.fetch(
            "SELECT set_config(name, value, false) "
            "FROM unnest(%s::text[], %s::text[]) AS settings(name, value)",
            [list(settings), list(settings.values())],
        )

    def _end_lost(self, connection: Connection) -> None:
        """They would hold their locks until TCP gave up, which takes hours."""
        lost = list(self._lost)
        alive = connection.fetch(
            f"""SELECT pid, CASE WHEN {AWAITS_CLIENT} THEN pg_terminate_backend(pid) END
            FROM pg_stat_activity WHERE pid = ANY(%s) AND application_name = %s""",
            [lost, self._name],
        )
        self._lost -= set(lost).difference(pid for pid, _ in alive)

    def _drop_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _cut_overdue(self) -> None:
        while not self.closed.wait(min(self._timeout / 4, 0.5)):
            for connection in list(self._busy):
                if (overdue_at := connection.overdue_at) and overdue_at < time.monotonic():
                    connection.sever()


def relay(connections: Connections, channel: str, hear: Callable[[str], None]) -> None:
    """Passes each notification's payload on, and "" whenever some may have been missed."""
    while not connections.closed.is_set():
        with contextlib.suppress(psycopg.Error, StoreError), connections.taken() as connection:
            while True:
                connection.listen(channel)  # again and again, as a ping
                hear("")
                for notice in connection.raw.notifies(timeout=_PING):
                    hear(notice.payload)
        connections.closed.wait(0.2)


def blob_bytes(parameters: Any) -> int:
    columns = parameters if isinstance(parameters, list) else ()
    blobs = (c for c in columns if isinstance(c, list) and isinstance(c[0], bytes))
    return sum(len(blob or b"") for column in blobs for blob in column)
