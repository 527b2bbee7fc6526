"""The store as a PostgreSQL schema, which any number of nodes share."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import astuple

from ..core.clocks import StoreTime
from ..core.errors import StartError
from ..core.records import Session, worker_of
from . import tables
from .database import Database, Rows, migrations_after
from .pg_connections import Connections, Listener, borrow, failures, lend
from .port import Hint, StoreError

_NOW = "date_part('epoch', clock_timestamp())"  # now() is the start of the transaction
_LONGEST_HINT = 7900  # NOTIFY takes under 8,000 bytes
_TABLES = re.compile(r"\b(FROM|INTO|JOIN|UPDATE) (?!SET|SKIP|unnest)([a-z]+)\b")
_TYPES = {
    name: kind
    for kind, names in {
        "text": "id key name worker workers serving owner cancelling idempotency status run "
        "artifact reason payload",
        "bytea": "data digest message progress",
        "boolean": "revoked dead",
        "float8": "now skew deadline accepted submitted started finished claimed settled "
        "ready_at sweep_at occurred_at recorded_at refused_at expires_at",
    }.items()
    for name in names.split()
}  # and all others are bigint


class _Sessions(tables.Sessions):
    """Never waits for a lock, so no node or application can hold the others' commits up."""

    # An INSERT would wait for another's INSERT of that key. A transaction can hold only so many
    # advisory locks, so keys share them.
    _CREATE = f"""
        INSERT INTO sessions ({tables.SESSION}) SELECT k.* {{each}}
        WHERE CASE WHEN EXISTS (SELECT FROM sessions AS s WHERE s.key = :key) THEN false
            ELSE pg_try_advisory_xact_lock(hashtext('{{schema}}'), hashtext(:key) & 255) END
        ON CONFLICT DO NOTHING"""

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


class PostgresStore(Database, tables.Repositories):
    shared = True

    def __init__(self, url: str, schema: str, *, patience: float = 5, fsync: bool = True) -> None:
        """`patience` is how long, in seconds, a silent server or a frozen node is waited for."""
        Database.__init__(self)
        tables.Repositories.__init__(self, self)
        self.sessions = _Sessions(self)
        self._schema = schema
        self._connections = Connections(url, patience, fsync)
        self._listener: Listener | None = None
        try:
            self._migrate()
        except BaseException as error:
            self.close()
            if isinstance(error, StoreError):
                raise StartError(f"can't open the store: {error}") from None
            raise

    def adopt(self, connection: object) -> Any:
        return lend(connection)

    def now(self) -> StoreTime:
        return StoreTime(self.select("SELECT {now}")[0][0])

    def instant(self, timestamp: float) -> StoreTime:
        return StoreTime(timestamp)

    def secret(self) -> bytes:
        return bytes(self.select("SELECT value FROM secret")[0][0])

    def hint(self, sender: str, hint: Hint) -> None:
        payload = msgspec.json.encode((sender, *hint))
        if len(payload) > _LONGEST_HINT:
            payload = msgspec.json.encode((sender, None, []))
        self.write("SELECT pg_notify('{schema}', :payload)", payload=payload.decode())

    def listen(self, receiver: str, callback: Callable[[Hint], None]) -> None:
        def hear(payload: str) -> None:
            try:
                sender, *hint = msgspec.json.decode(
                    payload, type=tuple[str, list[str] | None, list[str]]
                )
            except msgspec.DecodeError:  # anyone may notify
                callback(Hint(None, ()))
            else:
                if sender != receiver:
                    callback(Hint(*hint))  # type: ignore[arg-type]

        self._listener = Listener(self._connections, self._schema, hear)

    def compact(self) -> bool:
        """That is autovacuum's job."""
        return False

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._connections.close()

    def select(self, sql: str, **parameters: Any) -> list[Any]:
        return self._execute(_for_one(sql, self._schema), parameters)

    write = select

    def select_each(self, sql: str, names: str, rows: Rows) -> list[Any]:
        # OFFSET 0 keeps it a lookup for each row, in the rows' order, whatever the statistics say.
        return self._each(f"SELECT x.* {{each}}, LATERAL ({sql} OFFSET 0) AS x", names, rows)

    def write_each(self, sql: str, names: str, rows: Rows) -> None:
        self._each(sql, names, rows)

    def _each(self, sql: str, names: str, rows: Rows) -> list[Any]:
        if not rows:
            return []
        columns = [list(column) for column in zip(*rows, strict=True)]
        return self._execute(_for_each(sql, names, self._schema), columns)

    def _execute(self, sql: str, parameters: Any) -> list[Any]:
        with failures():
            if connection := self._ambient:
                found: list[Any] = connection.fetch(sql, parameters)
                return found
            return self._connections.fetch(sql, parameters)

    @contextmanager
    def _outermost(self, connection: Any) -> Iterator[Any]:
        begin = self._connections.transaction() if connection is None else borrow(connection)
        with failures(), begin as begun:
            yield begun

    def _migrate(self) -> None:
        schema = f'"{self._schema}"'
        with self.transaction(), failures():
            fetch = self._ambient.fetch
            fetch("SELECT pg_advisory_xact_lock(hashtext(%s))", [self._schema])
            if fetch("SHOW server_encoding") != [("UTF8",)]:
                raise StartError("the store's database must have the encoding UTF8")
            # Even with IF NOT EXISTS, creating needs a privilege that a prepared role may lack.
            if not fetch("SELECT 1 FROM pg_namespace WHERE nspname = %s", [self._schema]):
                fetch(f"CREATE SCHEMA {schema}")
            fetch(f"SET LOCAL search_path = {schema}")
            fetch("CREATE TABLE IF NOT EXISTS versions (version integer PRIMARY KEY)")
            [(version,)] = fetch("SELECT coalesce(max(version), 0) FROM versions")
            for number, script in migrations_after("postgres", version, f"the schema {schema}"):
                for statement in filter(str.strip, script.split(";")):
                    fetch(statement)
                fetch("INSERT INTO versions VALUES (%s)", [number])


def _qualified(sql: str, schema: str, each: str = "") -> str:
    """An application's connection has a search path of its own."""
    sql = _TABLES.sub(rf'\1 "{schema}".\2', sql)
    return sql.format(each=each, schema=schema, skip_locked="FOR UPDATE SKIP LOCKED", now=_NOW)


def _type(name: str) -> str:
    return _TYPES.get(name, "bigint")


@cache
def _for_one(sql: str, schema: str) -> str:
    return re.sub(r":(\w+)", lambda m: f"%({m[1]})s::{_type(m[1])}", _qualified(sql, schema))


@cache
def _for_each(sql: str, names: str, schema: str) -> str:
    arrays = ", ".join(f"%b::{_type(name)}[]" for name in names.split(", "))
    keyword = "USING" if sql.startswith("DELETE") else "FROM"
    sql = re.sub(r":(\w+)", r"k.\1", sql)
    return _qualified(sql, schema, each=f"{keyword} unnest({arrays}) AS k({names})")
