"""Checks a PostgreSQL server and brings the schema up to date, or else leaves it as it was."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from psycopg.errors import DeadlockDetected

from ..core.errors import StartError
from .failures import RESTORE
from .note import derived, identity_of
from .pg_connection import Connection
from .pg_errors import failures
from .pg_pool import Connections
from .schema import migrations_after

_MIGRATION_TIMEOUT = 60


class Prepared(NamedTuple):
    identity: str  # the same for a copy of this store, and for no other
    description: str  # where the store is, with no password
    channel: str  # the NOTIFY channel for hints
    pooler_keeps_sessions: bool


def prepare(
    url: str, schema: str, check_identity: Callable[[str], None], *, fsync: bool
) -> Prepared:
    with failures(starting=True), admin_connections(url) as connections:
        while True:
            # Older nodes may be at work, and take the tables' locks in another order.
            with suppress(DeadlockDetected), connections.transaction() as connection:
                check_server(connection, fsync=fsync)
                migrate(connection, schema)
                secret = read_secret(connection, schema)
                check_identity(identity := identity_of(secret))
                # Hints contain session names, and any role may listen on any channel whose name it
                # knows. So the name is derived from the store's secret.
                channel = derived(b"hints", secret)
                if not connection.is_shared:
                    connection.listen(channel)  # fail now if the role may not listen
                    connection.fetch("UNLISTEN *")
                place = describe(connection, schema)
                return Prepared(identity, place, channel, connections.pooler_keeps_sessions)


@contextmanager
def admin_connections(url: str) -> Iterator[Connections]:
    """Yields a pool with a long timeout, for migrations and transfers."""
    with closing(Connections(url, _MIGRATION_TIMEOUT, fsync=True)) as connections:
        connections.examine_pooler()
        yield connections


def describe(connection: Connection, schema: str) -> str:
    """Where the store is, with no password."""
    server = connection.raw.info
    return f'the schema "{schema}" of {server.dbname} at {server.host}:{server.port}'


def check_server(connection: Connection, *, fsync: bool) -> None:
    [(encoding, syncs)] = connection.fetch(
        "SELECT current_setting('server_encoding'), current_setting('fsync')::boolean"
    )
    if encoding != "UTF8":
        raise StartError("the store's database must have the encoding UTF8")
    if fsync and not syncs:
        raise StartError(
            "the store's PostgreSQL server has fsync = off, so a power cut would lose acknowledged "
            'work. Turn that on, or accept the risk with supervisor.sync = "os".'
        )


def migrate(connection: Connection, schema: str) -> None:
    """Creates or upgrades the schema in the caller's transaction, one node at a time."""
    fetch, quoted = connection.fetch, f'"{schema}"'
    fetch("SELECT pg_advisory_xact_lock(hashtext($1))", [schema])
    # Even with IF NOT EXISTS, creating needs a privilege that a prepared role may lack.
    if not fetch("SELECT 1 FROM pg_namespace WHERE nspname = $1", [schema]):
        fetch(f"CREATE SCHEMA {quoted}")
    fetch(f"SET LOCAL search_path = {quoted}")
    if (version := read_format(connection, schema)) is None:
        fetch("CREATE TABLE versions (version integer PRIMARY KEY)")
    for number, script in migrations_after("postgres", version or 0, f"the schema {quoted}"):
        connection.raw.execute(script, prepare=False)
        fetch("INSERT INTO versions VALUES ($1)", [number])


def read_format(connection: Connection, schema: str) -> int | None:
    """Returns the store's format number, or None if there is no store."""
    found = "SELECT 1 FROM pg_tables WHERE schemaname = $1 AND tablename = 'versions'"
    if not connection.fetch(found, [schema]):
        return None
    return int(connection.fetch(f'SELECT coalesce(max(version), 0) FROM "{schema}".versions')[0][0])


def read_secret(connection: Connection, schema: str) -> bytes:
    for (secret,) in connection.fetch(f'SELECT value FROM "{schema}".secret'):
        return bytes(secret)
    raise StartError(f'the store is damaged: the table "{schema}".secret is empty; {RESTORE}')
