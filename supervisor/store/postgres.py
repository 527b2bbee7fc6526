"""The store as a PostgreSQL schema, which any number of nodes share."""

import hashlib
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import astuple

from ..core.clocks import StoreTime
from ..core.errors import StartError
from ..core.records import Session, worker_of
from . import tables
from .database import Database, Rows, migrations_after
from .pg_connections import AWAITS_CLIENT, NOW, Connections, blob_bytes, check_url, failures, relay
from .pg_loans import Loan
from .port import SECOND_WRITER, Hint, StoreError

_MIGRATION_PATIENCE = 60
_LONGEST_HINT = 7900  # NOTIFY takes under 8,000 bytes
_LARGEST_WRITE = 2**28  # an array, and a statement's parameters together, must be under 1 GB
_TABLES = re.compile(r"\b(FROM|INTO|JOIN|UPDATE) (?!SET|SKIP|unnest)([a-z]+)\b")
# Given `=` in a join, a plan made while the table was small may read its whole index instead.
_JOINS = re.compile(r"\b(ON [\w.]+|t\.\w+) = ([:\w.]+)")
_TYPES = {
    name: kind
    for kind, names in {
        "text": "id key name worker workers serving owner cancelling idempotency status run "
        "artifact reason channel payload",
        "bytea": "data digest message progress",
        "boolean": "revoked dead",
        "float8": "now lease skew deadline accepted submitted started finished claimed settled "
        "ready_at sweep_at occurred_at recorded_at refused_at expires_at",
    }.items()
    for name in names.split()
}  # and all others are bigint


class _Sessions(tables.Sessions):
    """Never waits for a lock, so no node or application can hold the others' commits up."""

    # An INSERT would wait for another's INSERT of that key. A transaction can hold only so many
    # advisory locks, so keys share them. EXISTS could be planned as a hash of the whole table.
    _CREATE = f"""
        INSERT INTO sessions ({tables.SESSION}) SELECT k.* {{each}}
        WHERE CASE WHEN (SELECT true FROM sessions AS s WHERE s.key = :key) THEN false
            ELSE pg_try_advisory_xact_lock(hashtext('{{schema}}'), hashtext(:key) & 255) END
        ON CONFLICT DO NOTHING"""

    # The server's own timeout does not cover a client that stops halfway through an exchange.
    _EVICT = f"""
        SELECT pg_terminate_backend(pid) FROM nodes JOIN pg_stat_activity
            ON application_name = client AND usename = current_user
        WHERE expires_at <= :now AND {AWAITS_CLIENT}
            AND date_part('epoch', coalesce(xact_start, state_change)) < :now - :lease"""

    def __init__(self, database: Database, patience: float) -> None:
        super().__init__(database)
        self._patience = patience

    def abandoned(self, now: StoreTime, limit: int) -> list[Session]:
        self._db.write(self._EVICT, now=now, lease=self._patience)
        return super().abandoned(now, limit)

    def lock(self, keys: Collection[str]) -> list[Session]:
        found = self._lock(keys)
        if missing := set(keys).difference(session.key for session in found):
            new = [astuple(Session(key, worker_of(key))) for key in missing]
            self._db.write_each(self._CREATE, tables.SESSION, new)
            found += self._lock(missing)
        return found

    def _lock(self, keys: Collection[str]) -> list[Session]:
        rows = self._db.select_each(self._GET + " {skip_locked}", "key", [(key,) for key in keys])
        return [Session(*row) for row in rows]


class _Nodes(tables.Nodes):
    def probe(self) -> None:
        """The mark is a write."""

    def mark(self, node: str, commit: int) -> None:
        # Not `write_each`, which may travel with COMMIT: `last_mark` waits only for a locked row.
        self._db.write(
            "INSERT INTO marks VALUES (:id, :mark) ON CONFLICT (node) DO UPDATE SET mark = :mark",
            id=node,
            mark=commit,
        )

    def last_mark(self, node: str) -> int:
        # A write, because that is what waits for a transaction still holding the row.
        [(mark,)] = self._db.write(
            """INSERT INTO marks AS t VALUES (:id, 0)
            ON CONFLICT (node) DO UPDATE SET mark = t.mark RETURNING mark""",
            id=node,
        )
        return int(mark)

    def _forget_marks(self, nodes: Sequence[str]) -> None:
        gone = [(node + suffix,) for node in nodes for suffix in ("", SECOND_WRITER)]
        self._db.write_each("DELETE FROM marks AS t {each} WHERE t.node = :id", "id", gone)


class PostgresStore(Database, tables.Repositories):
    shared = True

    def __init__(self, url: str, schema: str, *, patience: float = 5, fsync: bool = True) -> None:
        """`patience` is how long, in seconds, a silent server or a frozen node is waited for."""
        Database.__init__(self)
        tables.Repositories.__init__(self, self)
        self.sessions = _Sessions(self, patience)
        self.nodes = _Nodes(self)
        self._schema = schema
        check_url(url)
        try:
            self._channel = _prepare(url, schema)
        except StoreError as error:
            raise StartError(f"can't open the store: {error}") from None
        self._connections = Connections(url, patience, fsync)

    def adopt(self, connection: object) -> Loan:
        return Loan(connection)

    def now(self) -> StoreTime:
        began = self._ambient and self._ambient.began
        return StoreTime(began or self.select("SELECT {now}")[0][0])

    def instant(self, timestamp: float) -> StoreTime:
        return StoreTime(timestamp)

    def hint(self, sender: str, hint: Hint) -> None:
        payload = msgspec.json.encode((sender, *hint))
        if len(payload) > _LONGEST_HINT:
            payload = msgspec.json.encode((sender, None, []))
        sql = _for_one("SELECT pg_notify(:channel, :payload)", self._schema)
        self._send(sql, {"channel": self._channel, "payload": payload.decode()})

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

    def close(self) -> None:
        self._connections.close()

    def select(self, sql: str, **parameters: Any) -> list[Any]:
        return self._fetch(_for_one(sql, self._schema), parameters)

    write = select

    def select_each(self, sql: str, names: str, rows: Rows) -> list[Any]:
        if not rows:
            return []
        # OFFSET 0 keeps it a lookup for each row, in the rows' order, whatever the statistics say.
        sql = f"SELECT x.* {{each}}, LATERAL ({sql} OFFSET 0) AS x"
        return self._fetch(_for_each(sql, names, self._schema), _arrays(names, rows))

    def write_each(self, sql: str, names: str, rows: Rows) -> None:
        if not rows:
            return
        arrays = _arrays(names, rows)
        if len(rows) == 1 or blob_bytes(arrays) <= _LARGEST_WRITE:
            self._send(_for_each(sql, names, self._schema), arrays)
            return
        rows, half = list(rows), len(rows) // 2
        with self.transaction():
            self.write_each(sql, names, rows[:half])
            self.write_each(sql, names, rows[half:])

    def _fetch(self, sql: str, parameters: Any) -> list[Any]:
        with failures():
            if ambient := self._ambient:
                found: list[Any] = ambient.fetch(sql, parameters)
                return found
            with self._connections.taken() as connection:
                return connection.fetch(sql, parameters)

    def _send(self, sql: str, parameters: Any) -> None:
        """In a transaction, this costs no round trip of its own."""
        with failures():
            (self._ambient.send if self._ambient else self._fetch)(sql, parameters)

    @contextmanager
    def _outermost(self, connection: Loan | None) -> Iterator[Any]:
        with failures(), (connection or self._connections).transaction() as begun:
            yield begun


def _prepare(url: str, schema: str) -> str:
    """Migrates, one node at a time and all or nothing. Returns the channel for hints."""
    connections = Connections(url, _MIGRATION_PATIENCE, fsync=True)
    with failures(), closing(connections), connections.transaction() as connection:
        fetch, quoted = connection.fetch, f'"{schema}"'
        fetch("SELECT pg_advisory_xact_lock(hashtext(%s))", [schema])
        if fetch("SHOW server_encoding") != [("UTF8",)]:
            raise StartError("the store's database must have the encoding UTF8")
        # Even with IF NOT EXISTS, creating needs a privilege that a prepared role may lack.
        if not fetch("SELECT 1 FROM pg_namespace WHERE nspname = %s", [schema]):
            fetch(f"CREATE SCHEMA {quoted}")
        fetch(f"SET LOCAL search_path = {quoted}")
        found = "SELECT 1 FROM pg_tables WHERE schemaname = %s AND tablename = 'versions'"
        if not fetch(found, [schema]):
            fetch("CREATE TABLE versions (version integer PRIMARY KEY)")
        [(version,)] = fetch("SELECT coalesce(max(version), 0) FROM versions")
        for number, script in migrations_after("postgres", version, f"the schema {quoted}"):
            connection.raw.execute(script, prepare=False)
            fetch("INSERT INTO versions VALUES (%s)", [number])
        # Any role may listen on any channel that it can name, and hints name sessions.
        [(secret,)] = fetch("SELECT value FROM secret")
        channel = hashlib.sha256(b"hints" + secret).hexdigest()[:32]  # a name has under 64 bytes
        connection.listen(channel)  # a role that can't is told now; the relay would only retry
        return channel


def _in_dialect(sql: str, schema: str, each: str = "") -> str:
    sql = _TABLES.sub(rf'\1 "{schema}".\2', sql)  # an application has a search path of its own
    sql = _JOINS.sub(r"\1 = ANY(ARRAY[\2])", sql)
    return sql.format(each=each, schema=schema, skip_locked="FOR UPDATE SKIP LOCKED", now=NOW)


def _type(name: str) -> str:
    return _TYPES.get(name, "bigint")


@cache
def _for_one(sql: str, schema: str) -> str:
    return re.sub(r":(\w+)", lambda m: f"%({m[1]})s::{_type(m[1])}", _in_dialect(sql, schema))


@cache
def _for_each(sql: str, names: str, schema: str) -> str:
    arrays = ", ".join(
        f"%{'t' if plain else 'b'}::{_type(name)}[]"
        for name, plain in zip(names.split(", "), _plain(names), strict=True)
    )
    keyword = "USING" if sql.startswith("DELETE") else "FROM"
    sql = re.sub(r":(\w+)", r"k.\1", sql)
    return _in_dialect(sql, schema, each=f"{keyword} unnest({arrays}) AS k({names})")


@cache
def _plain(names: str) -> list[bool]:
    """Which columns are numbers or booleans, which JSON and an array literal spell alike."""
    return [_type(name) not in ("text", "bytea") for name in names.split(", ")]


def _arrays(names: str, rows: Rows) -> list[Any]:
    """psycopg types a list of numbers by its values: slow, and a new plan for each mix of types."""
    return [
        f"{{{msgspec.json.encode(column)[1:-1].decode()}}}" if plain else list(column)
        for column, plain in zip(zip(*rows, strict=True), _plain(names), strict=True)
    ]
