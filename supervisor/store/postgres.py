"""The store as a PostgreSQL schema, which any number of nodes share.

Writes cost no round trip of their own: they travel with the next read, or with COMMIT. So a
transaction takes two trips, one to lock and read its sessions and one for the rest. If the node
already knows the sessions, it takes one: it *assumes* that they are unchanged and predicts the
server's time, and the server checks both before it carries out the writes.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import astuple

from ..core.clocks import StoreTime
from ..core.errors import StartError
from ..core.keys import worker_of
from ..core.records import Session
from .database import Database, Values
from .pg_clock import MOST_AHEAD, MOST_BEHIND
from .pg_connection import Connection
from .pg_errors import failures
from .pg_loans import Loan
from .pg_pipeline import Query
from .pg_pool import AWAITS_CLIENT, Connections, check_url, relay
from .pg_rendering import blob_bytes, for_each_row, for_one_row
from .pg_start import prepare
from .port import SECOND_WRITER, Hint, StoreError
from .repositories import Repositories
from .repositories.base import KEY, TIME, WORKER
from .repositories.nodes import Nodes
from .repositories.sessions import SELECT, Sessions
from .schema import COMMITS, FORMAT, NODES, SESSIONS, VERSIONS, check_format
from .sql import FROM_ROWS, NOW, SKIP_LOCKED, Parameter, Statement, Table, joined, singles

_LONGEST_HINT = 7900  # NOTIFY takes under 8,000 bytes
_LARGEST_WRITE = 2**28  # an array, and a statement's parameters together, must be under 1 GB
_WRITER, _NUMBER = COMMITS["writer"], COMMITS["number"]
_CHANNEL, _PAYLOAD = Parameter("channel", str), Parameter("payload", str)
_NOTIFY = Statement(
    t"""SELECT pg_notify({_CHANNEL}, {_PAYLOAD})
    WHERE EXISTS (SELECT FROM {NODES} WHERE id <> {NODES["id"]} AND expires_at > {NOW})""",
    _CHANNEL,
    _PAYLOAD,
    NODES["id"],
)
_NOW = Statement(t"SELECT {NOW}")
_FORMAT = t"SELECT max(version) FROM {VERSIONS}"
_AS_ASSUMED = Table("as_assumed")  # a function, which is named with its schema as a table is
_ASSUME_TIME = Statement(
    t"SELECT {_AS_ASSUMED}({NOW} - {TIME} BETWEEN {str(-MOST_AHEAD)} AND {str(MOST_BEHIND)})", TIME
)
_EMPTY = ", ".join(msgspec.json.encode(value).decode() for value in astuple(Session("", ""))[2:])
# These show that a session has changed. The version is not enough, as it starts again when a job's
# session is removed and made again.
_CHANGE_COLUMNS = [SESSIONS[name] for name in ("version", "used_at")]
_STORED = ", ".join(column.name for column in _CHANGE_COLUMNS)
_ASSUMED = joined(t"{column}" for column in _CHANGE_COLUMNS)
_key_and_change_columns = attrgetter("key", *(column.name for column in _CHANGE_COLUMNS))


class _Sessions(Sessions):
    """Locks sessions without waiting, so no node or application can delay the others' commits."""

    _LOCK = Statement(t"{SELECT} WHERE key = {KEY} {SKIP_LOCKED}", KEY)
    # A plain INSERT would wait for another transaction's INSERT of the same key, so this first
    # tries an advisory lock. A transaction can hold only a limited number of those, so the keys
    # share 256. The subquery avoids EXISTS, which could be planned as a hash of the whole table.
    _CREATE = Statement(
        t"""INSERT INTO {SESSIONS} ({SESSIONS.fields}) SELECT {KEY}, {WORKER}, {_EMPTY} {FROM_ROWS}
        WHERE CASE WHEN (SELECT true FROM {SESSIONS} AS s WHERE s.key = {KEY}) THEN false
            ELSE pg_try_advisory_xact_lock(hashtext('{SESSIONS}'), hashtext({KEY}) & 255) END
        ON CONFLICT DO NOTHING""",
        KEY,
        WORKER,
    )
    _ASSUME = Statement(
        t"""SELECT {_AS_ASSUMED}((
            SELECT ({_STORED}) IS NOT DISTINCT FROM ({_ASSUMED})
            FROM {SESSIONS} WHERE key = {KEY} {SKIP_LOCKED}
        )) {FROM_ROWS}""",
        KEY,
        *_CHANGE_COLUMNS,
    )
    # _EVICT terminates the backends of nodes that have lost their lease, to free their locks. The
    # server's own timeout does not cover a client that stops halfway through an exchange.
    _SILENT_SINCE = Parameter("since", float)
    _EVICT = Statement(
        t"""SELECT pg_terminate_backend(pid) FROM {NODES} JOIN pg_stat_activity
            ON application_name = client AND usename = current_user
        WHERE expires_at <= {TIME} AND {AWAITS_CLIENT}
            AND date_part('epoch', coalesce(xact_start, state_change)) < {_SILENT_SINCE}""",
        TIME,
        _SILENT_SINCE,
    )

    def __init__(self, store: PostgresStore, timeout: float) -> None:
        super().__init__(store)
        self._store = store
        self._timeout = timeout

    def abandoned(self, now: StoreTime, limit: int) -> list[Session]:
        self._db.write(self._EVICT, now, now + -self._timeout)
        return super().abandoned(now, limit)

    def lock(self, keys: Collection[str]) -> list[Session]:
        self._db.write_each(self._CREATE, [(key, worker_of(key)) for key in keys])
        rows = self._db.select_each(self._LOCK, singles(keys))
        found = {session.key: session for session in starmap(Session, rows)}
        # Read tombstones only after locking. By then a transaction that removed the session has
        # committed its tombstone and released the row.
        found |= self._deleted(key for key, session in found.items() if not session.version)
        return list(found.values())

    def assume(self, sessions: Collection[Session]) -> bool:
        if is_worth_it := self._store.assume_time():
            self._db.write_each(self._ASSUME, list(map(_key_and_change_columns, sessions)))
        return is_worth_it


class _Nodes(Nodes):
    _CHECK = Statement(_FORMAT)
    _AFTER = Parameter("after", int)
    _LAST = Statement(t"SELECT number FROM {COMMITS} WHERE writer = {_WRITER}", _WRITER)
    # If the format is too new, the writer has given up on this commit, or an earlier one was lost,
    # the number becomes NULL. The table refuses that, which fails the transaction.
    _NUMBER_COMMIT = Statement(
        t"""INSERT INTO {COMMITS} AS t
        SELECT {_WRITER}, CASE WHEN ({_FORMAT}) <= {str(FORMAT)} THEN {_NUMBER} END {FROM_ROWS}
        ON CONFLICT (writer) DO UPDATE
        SET number = CASE WHEN excluded.number > t.given_up AND t.number >= {_AFTER}
            THEN excluded.number END""",
        _WRITER,
        _NUMBER,
        _AFTER,
    )
    # This waits for a commit that holds the writer's row, and makes a commit that has not yet
    # reached the server fail.
    _GIVE_UP = Statement(
        t"""INSERT INTO {COMMITS} VALUES ({_WRITER}, 0, {_NUMBER})
        ON CONFLICT (writer) DO UPDATE SET given_up = {_NUMBER} RETURNING number""",
        _WRITER,
        _NUMBER,
    )
    _FORGET_COMMITS = COMMITS.delete("writer")

    def check_format(self) -> None:
        check_format(self._db.select(self._CHECK)[0][0], "the store")

    def probe(self) -> None:
        """Checks the format, for a clear error. Numbering the commit serves as the test write."""
        self.check_format()

    def number_commit(self, writer: str, number: int, after: int = 0) -> None:
        self._db.write_each(self._NUMBER_COMMIT, [(writer, number, after)])

    def has_lost(self, writer: str, number: int) -> bool:
        return any(last < number for (last,) in self._db.select(self._LAST, writer))

    def has_committed(self, writer: str, number: int) -> bool:
        return bool(self._db.write(self._GIVE_UP, writer, number)[0][0] == number)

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
        known = self._ambient and self._ambient.now
        return StoreTime(known or self.select(_NOW)[0][0])

    def assume_time(self) -> bool:
        """Makes `now` return a predicted time in this transaction. Returns False if it can't."""
        connection = self._ambient
        # Through a pooler, the node must learn the server process's pid before that process takes
        # locks, so that it can terminate the process if the connection breaks.
        if not isinstance(connection, Connection) or connection.is_shared or connection.now:
            return False
        if now := connection.clock.forecast():
            connection.now = now
            self._send(for_one_row(_ASSUME_TIME, self._schema, [now]))
        return now is not None

    def instant(self, timestamp: float) -> StoreTime:
        return StoreTime(timestamp)

    def hint(self, sender: str, hint: Hint) -> None:
        payload = msgspec.json.encode((sender, *hint))
        if len(payload) > _LONGEST_HINT:
            payload = msgspec.json.encode((sender, None, []))
        self._send(for_one_row(_NOTIFY, self._schema, (self._channel, payload.decode(), sender)))

    def listen(self, receiver: str, callback: Callable[[Hint], None]) -> None:
        def hear(payload: str) -> None:
            try:
                sender, *hint = msgspec.json.decode(
                    payload, type=tuple[str, list[str] | None, list[str]]
                )
            except msgspec.DecodeError:  # an empty payload means that hints may have been missed
                callback(Hint(None, ()))
            else:
                if sender != receiver:
                    callback(Hint(*hint))  # type: ignore[arg-type]

        arguments = self._connections, self._channel, hear
        threading.Thread(target=relay, args=arguments, name="store-listen", daemon=True).start()

    def compact(self) -> bool:
        """Does nothing, since autovacuum reclaims free space."""
        return False

    def scrub(self) -> bool:
        """Does nothing, since a client can't clear the server's files."""
        return True

    def use_reserve(self) -> None:
        """Does nothing, since a PostgreSQL store has no reserve of disk space."""

    def close(self) -> None:
        self._connections.close()

    def select(self, statement: Statement, *values: Any) -> list[Any]:
        query = for_one_row(statement, self._schema, values)
        return self._fetch(query, blob_bytes(statement, [values]))

    def select_each(self, statement: Statement, rows: Values) -> list[Any]:
        if not rows:
            return []
        return self._fetch(for_each_row(statement, self._schema, rows, is_select=True))

    def write_each(self, statement: Statement, rows: Values) -> None:
        if not rows:
            return
        if (size := blob_bytes(statement, rows)) > _LARGEST_WRITE and len(rows) > 1:
            rows, half = list(rows), len(rows) // 2
            with self.transaction():
                self.write_each(statement, rows[:half])
                self.write_each(statement, rows[half:])
            return
        self._send(for_each_row(statement, self._schema, rows, is_select=False), size)

    def _fetch(self, query: Query, size: int = 0) -> list[Any]:
        with failures():
            found: list[Any] = (self._ambient or self._connections).fetch(*query, size)
        return found

    def _send(self, query: Query, size: int = 0) -> None:
        """Runs a statement without a result. In the node's own transaction it is only queued."""
        if isinstance(ambient := self._ambient, Connection):
            ambient.send(*query, size)
        else:
            self._fetch(query, size)

    @contextmanager
    def _outermost(self, connection: Loan | None) -> Iterator[Any]:
        with failures(), (connection or self._connections).transaction() as begun:
            yield begun
