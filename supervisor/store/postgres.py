"""The store as a PostgreSQL schema, which any number of nodes share."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from typing import Any

import msgspec
from msgspec.structs import astuple

from ..core.clocks import StoreTime
from ..core.errors import StartError
from ..core.records import Session, worker_of
from .database import Database, Values
from .pg_connection import blob_bytes
from .pg_errors import failures
from .pg_loans import Loan
from .pg_pool import AWAITS_CLIENT, Connections, check_url, relay
from .pg_rendering import arrays_of, for_each_row, for_one_row
from .pg_start import prepare
from .port import SECOND_WRITER, Hint, StoreError
from .repositories import Repositories
from .repositories.base import KEY, TIME
from .repositories.nodes import Nodes
from .repositories.sessions import SELECT, Sessions
from .schema import COMMITS, NODES, SESSIONS, VERSIONS, check_format
from .sql import FROM_ROWS, NOW, SKIP_LOCKED, Parameter, Statement, joined, singles

_LONGEST_HINT = 7900  # NOTIFY takes under 8,000 bytes
_LARGEST_WRITE = 2**28  # an array, and a statement's parameters together, must be under 1 GB
_WRITER, _NUMBER = COMMITS["writer"], COMMITS["number"]
_CHANNEL, _PAYLOAD = Parameter("channel", str), Parameter("payload", str)
_NOTIFY = Statement(t"SELECT pg_notify({_CHANNEL}, {_PAYLOAD})", _CHANNEL, _PAYLOAD)
_NOW = Statement(t"SELECT {NOW}")
_FORMAT = t"SELECT max(version) FROM {VERSIONS}"


class _Sessions(Sessions):
    """Never waits for a lock, so no node or application can hold the others' commits up."""

    _LOCK = Statement(t"{SELECT} WHERE key = {KEY} {SKIP_LOCKED}", KEY)
    # An INSERT would wait for another's INSERT of that key. A transaction can hold only so many
    # advisory locks, so keys share them. EXISTS could be planned as a hash of the whole table.
    _CREATE = Statement(
        t"""INSERT INTO {SESSIONS} ({SESSIONS.fields})
        SELECT {joined(t"{column}" for column in SESSIONS.columns.values())} {FROM_ROWS}
        WHERE CASE WHEN (SELECT true FROM {SESSIONS} AS s WHERE s.key = {KEY}) THEN false
            ELSE pg_try_advisory_xact_lock(hashtext('{SESSIONS}'), hashtext({KEY}) & 255) END
        ON CONFLICT DO NOTHING""",
        *SESSIONS.columns.values(),
    )
    # The server's own timeout does not cover a client that stops halfway through an exchange.
    _SILENT_SINCE = Parameter("since", float)
    _EVICT = Statement(
        t"""SELECT pg_terminate_backend(pid) FROM {NODES} JOIN pg_stat_activity
            ON application_name = client AND usename = current_user
        WHERE expires_at <= {TIME} AND {AWAITS_CLIENT}
            AND date_part('epoch', coalesce(xact_start, state_change)) < {_SILENT_SINCE}""",
        TIME,
        _SILENT_SINCE,
    )

    def __init__(self, database: Database, timeout: float) -> None:
        super().__init__(database)
        self._timeout = timeout

    def abandoned(self, now: StoreTime, limit: int) -> list[Session]:
        self._db.write(self._EVICT, now, now + -self._timeout)
        return super().abandoned(now, limit)

    def lock(self, keys: Collection[str]) -> list[Session]:
        found = self._lock(keys)
        if missing := set(keys).difference(found):
            new = [astuple(Session(key, worker_of(key))) for key in missing]
            self._db.write_each(self._CREATE, new)
            found |= self._lock(missing)
        # Only now: whoever removed the session has committed its tombstone, and let go of its row.
        found |= self._deleted(key for key, session in found.items() if not session.version)
        return list(found.values())

    def _lock(self, keys: Collection[str]) -> dict[str, Session]:
        rows = self._db.select_each(self._LOCK, singles(keys))
        return {session.key: session for session in starmap(Session, rows)}


class _Nodes(Nodes):
    _CHECK = Statement(_FORMAT)
    _NUMBER_COMMIT = Statement(
        t"""INSERT INTO {COMMITS} VALUES ({_WRITER}, {_NUMBER})
        ON CONFLICT (writer) DO UPDATE SET number = {_NUMBER}
        RETURNING ({_FORMAT}), (SELECT number FROM {COMMITS} WHERE writer = {_WRITER})""",
        _WRITER,
        _NUMBER,
    )
    # A write, because that is what waits for a transaction that still holds the row.
    _LAST_COMMIT = Statement(
        t"""INSERT INTO {COMMITS} AS t VALUES ({_WRITER}, 0)
        ON CONFLICT (writer) DO UPDATE SET number = t.number RETURNING number""",
        _WRITER,
    )
    _FORGET_COMMITS = COMMITS.delete("writer")

    def check_format(self) -> None:
        check_format(self._db.select(self._CHECK)[0][0], "the store")

    def probe(self) -> None:
        """Numbering the commit is a write."""

    def number_commit(self, writer: str, number: int) -> int | None:
        # Not `write_each`, which may travel with COMMIT: `last_commit` waits only for a locked row.
        [(found, previous)] = self._db.write(self._NUMBER_COMMIT, writer, number)
        check_format(found, "the store")
        return None if previous is None else int(previous)

    def last_commit(self, writer: str) -> int:
        return int(self._db.write(self._LAST_COMMIT, writer)[0][0])

    def _forget_commits(self, nodes: Sequence[str]) -> None:
        writers = [node + suffix for node in nodes for suffix in ("", SECOND_WRITER)]
        self._db.write_each(self._FORGET_COMMITS, singles(writers))


class PostgresStore(Database, Repositories):
    shared = True

    def __init__(
        self,
        url: str,
        schema: str,
        *,
        timeout: float = 5,
        fsync: bool = True,
        check_identity: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`timeout` is how long, in seconds, a silent server or a frozen node is waited for.

        If `check_identity` raises, the database is left as it was.
        """
        Database.__init__(self)
        Repositories.__init__(self, self)
        self.sessions = _Sessions(self, timeout)
        self.nodes = _Nodes(self)
        self._schema = schema
        check_url(url)
        try:
            found = prepare(url, schema, check_identity, fsync=fsync)
        except StoreError as error:
            raise StartError(f"can't open the store: {error}") from None
        self.identity, self.description = found.identity, found.description
        self._channel = found.channel
        self._connections = Connections(url, timeout, fsync)
        self._connections.pooler_keeps_sessions = found.pooler_keeps_sessions

    def adopt(self, connection: object) -> Loan:
        return Loan(connection)

    def now(self) -> StoreTime:
        began = self._ambient and self._ambient.began
        return StoreTime(began or self.select(_NOW)[0][0])

    def instant(self, timestamp: float) -> StoreTime:
        return StoreTime(timestamp)

    def hint(self, sender: str, hint: Hint) -> None:
        payload = msgspec.json.encode((sender, *hint))
        if len(payload) > _LONGEST_HINT:
            payload = msgspec.json.encode((sender, None, []))
        self._send(*for_one_row(_NOTIFY, self._schema, (self._channel, payload.decode())))

    def listen(self, receiver: str, callback: Callable[[Hint], None]) -> None:
        def hear(payload: str) -> None:
            try:
                sender, *hint = msgspec.json.decode(
                    payload, type=tuple[str, list[str] | None, list[str]]
                )
            except msgspec.DecodeError:  # some may have been missed
                callback(Hint(None, ()))
            else:
                if sender != receiver:
                    callback(Hint(*hint))  # type: ignore[arg-type]

        arguments = self._connections, self._channel, hear
        threading.Thread(target=relay, args=arguments, name="store-listen", daemon=True).start()

    def compact(self) -> bool:
        """That is autovacuum's job."""
        return False

    def scrub(self) -> bool:
        """The server's files are its own to clear."""
        return True

    def use_reserve(self) -> None:
        """It has none."""

    def close(self) -> None:
        self._connections.close()

    def select(self, statement: Statement, *values: Any) -> list[Any]:
        return self._fetch(*for_one_row(statement, self._schema, values))

    write = select

    def select_each(self, statement: Statement, rows: Values) -> list[Any]:
        if not rows:
            return []
        sql = for_each_row(statement, self._schema, is_select=True)
        return self._fetch(sql, arrays_of(statement, rows))

    def write_each(self, statement: Statement, rows: Values) -> None:
        if not rows:
            return
        arrays = arrays_of(statement, rows)
        if len(rows) == 1 or blob_bytes(arrays) <= _LARGEST_WRITE:
            self._send(for_each_row(statement, self._schema, is_select=False), arrays)
            return
        rows, half = list(rows), len(rows) // 2
        with self.transaction():
            self.write_each(statement, rows[:half])
            self.write_each(statement, rows[half:])

    def _fetch(self, sql: str, parameters: Any) -> list[Any]:
        with failures():
            if ambient := self._ambient:
                found: list[Any] = ambient.fetch(sql, parameters)
                return found
            return self._connections.fetch(sql, parameters)

    def _send(self, sql: str, parameters: Any) -> None:
        """In a transaction, this costs no round trip of its own."""
        with failures():
            (self._ambient.send if self._ambient else self._fetch)(sql, parameters)

    @contextmanager
    def _outermost(self, connection: Loan | None) -> Iterator[Any]:
        with failures(), (connection or self._connections).transaction() as begun:
            yield begun
