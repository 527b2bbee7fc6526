"""One connection to PostgreSQL, which pipelines statements and can be aborted by another thread.

A connection that has its server process to itself is given the node's settings once, and prepares
its statements. One that *shares* server processes, through a pooler in transaction mode, must leave
nothing in them. It prepares nothing, never listens, and sets the settings for each transaction.
"""

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.errors import Diagnostic
from psycopg.pq import TransactionStatus

from .pg_clock import ServerClock
from .pg_pipeline import Pipeline, Query
from .pg_settings import APPLY
from .port import StoreError
from .sql import POSTGRES_NOW

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_SELECT_NOW = f"SELECT {POSTGRES_NOW}, pg_backend_pid()"
_SLOWEST_LINK = 2**20  # bytes a second; a large statement's timeout allows for this rate
_POLL_EVERY = 2  # milliseconds


class Connection:
    def __init__(self, raw: psycopg.Connection[Any], timeout: float, clock: ServerClock) -> None:
        self.raw = raw
        self.pid = 0  # the pid of the connection's server process
        self.began: float | None = None  # the server's time at the transaction's first round trip
        self.now: float | None = None  # the transaction's time: `began`, or a forecast of it
        self.clock = clock
        self.overdue_at: float | None = None
        self.is_shared = False
        self.is_listening = False
        self._opening: list[Query] = [(_BEGIN, ()), (_SELECT_NOW, ())]
        self._timeout = timeout
        self._pipeline = Pipeline(raw)
        self._unsent: list[Query] = []
        self._unsent_bytes = 0
        self._is_unreplicated = False
        raw.add_notice_handler(self._on_notice)
        # A descriptor of its own, because libpq may close its descriptor at any time.
        self._socket = socket.socket(fileno=os.dup(raw.fileno()))

    @property
    def hung_up(self) -> bool:
        """Whether the server has closed this idle connection. Only that makes it readable."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def wait_for_server(self, can_do_without: Callable[[], bool]) -> None:
        """Waits until a pooler has given this connection a server process.

        A pooler with none free accepts the client and queues its first statement, so this sends an
        empty one. Raises OperationalError at the timeout, or once `can_do_without` returns True.
        """
        link, give_up_at = self.raw.pgconn, time.monotonic() + self._timeout
        link.send_query(b"")
        while True:
            if not link.is_busy():
                if link.get_result() is None:
                    return
            elif self._pipeline.wait(_POLL_EVERY):
                continue
            elif can_do_without() or time.monotonic() > give_up_at:
                raise psycopg.OperationalError("the pooler has no server connection free")

    def configure(self, settings: dict[str, str], *, is_shared: bool) -> None:
        self.is_shared = is_shared
        applying = APPLY, [is_shared, list(settings), list(settings.values())]
        if is_shared:
            self._opening.insert(1, applying)
        else:
            self.fetch(*applying)
            self._pipeline.prepares = True

    @contextmanager
    def transaction(self, *instead_of_begin: str) -> Iterator[None]:
        self.began = self.now = None
        self._unsent = self._opening.copy()
        if instead_of_begin:
            self._unsent[:1] = [(sql, ()) for sql in instead_of_begin]
        try:
            yield
            if self.raw.pgconn.transaction_status == TransactionStatus.INERROR:
                # COMMIT would roll back, and report success.
                raise StoreError("PostgreSQL: the transaction had already failed")
            self.fetch("COMMIT")
        except BaseException:
            with contextlib.suppress(psycopg.Error):
                self.fetch("ROLLBACK")
            raise

    def send(self, sql: str, parameters: Sequence[Any] = (), size: int = 0) -> None:
        """Queues a statement. The next `fetch` sends it, and raises its error if it fails."""
        self._unsent.append((sql, parameters))
        self._unsent_bytes += size

    def fetch(self, sql: str, parameters: Sequence[Any] = (), size: int = 0) -> list[Any]:
        """Sends the queued statements and then this one, and returns this one's rows.

        `size` is the parameters' size in bytes, if they may be large.
        """
        unsent, self._unsent = self._unsent, []
        queries = [*(() if sql.startswith("ROLLBACK") else unsent), (sql, parameters)]
        self.expect_answer(size + self._unsent_bytes)
        asked_at, self._unsent_bytes = time.monotonic(), 0
        try:
            results = self._pipeline.run(queries)
        finally:
            self.overdue_at = None
        if self._is_unreplicated:
            self._is_unreplicated = False
            raise StoreError("PostgreSQL: a commit's wait for the standby was cancelled")
        if queries[0][0] == _BEGIN:
            [(began, self.pid)] = self._pipeline.rows(results[len(self._opening) - 1])
            self.began, self.now = began, self.now or began
            self.clock.note(asked_at, began)
        return self._pipeline.rows(results[-1])

    def expect_answer(self, size: int = 0) -> None:
        """Sets the deadline at which the pool aborts this connection if it is still waiting.

        The deadline allows extra time for sending `size` bytes.
        """
        self.overdue_at = time.monotonic() + self._timeout + size / _SLOWEST_LINK

    def listen(self, channel: str) -> None:
        """Listens on the channel, without putting its secret name in a statement's text.

        Monitoring roles can read that text, and LISTEN takes no parameter. So the name is passed
        through a setting.
        """
        self.is_listening = True
        self.send("SELECT set_config('supervisord_lite.channel', $1, false)", [channel])
        self.fetch("""DO $$ BEGIN
            EXECUTE 'LISTEN ' || quote_ident(current_setting('supervisord_lite.channel'));
        END $$""")

    def notifications(self, seconds: float) -> Iterator[str]:
        """Yields the payloads of notifications, until nothing has arrived for `seconds`."""
        while True:
            while notification := self.raw.pgconn.notifies():
                yield notification.extra.decode()
            if not self._pipeline.wait(int(seconds * 1000)):
                return

    def abort(self) -> None:
        """Shuts the socket down, so that a thread that is waiting on it gets an error."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.raw.close()
        self._socket.close()

    def _on_notice(self, notice: Diagnostic) -> None:
        """Detects a commit whose wait for a standby was cancelled. It succeeds with a warning.

        The warning has no code of its own, and its text is in the server's language.
        """
        if notice.source_function == "SyncRepWaitForLSN":
            self._is_unreplicated = True
