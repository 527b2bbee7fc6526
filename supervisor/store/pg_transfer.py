"""Reads and writes whole PostgreSQL stores, with COPY and a row at a time.

Each read or load is one transaction. So a read sees a consistent snapshot, and a load that fails or
is killed leaves nothing behind, not even the schema.
"""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from .note import identity_of
from .pg_connection import Connection
from .pg_errors import failures
from .pg_pool import check_url
from .pg_rendering import SQL_TYPES
from .pg_start import (
    admin_connections,
    check_server,
    describe,
    migrate,
    read_format,
    read_secret,
)
from .port import StoreError
from .schema import FORMAT, NODES, SECRET, check_format
from .skew import measure_skew
from .sql import POSTGRES_NOW, Table
from .transfer import (
    CARRIED,
    WITH_DATA,
    Progress,
    Row,
    Source,
    TransferError,
    select_list,
    shift_between,
)


class _Schema:
    def __init__(self, connection: Connection, schema: str) -> None:
        self.place = describe(connection, schema)
        self._connection = connection
        self._schema = schema

    @property
    def identity(self) -> str:
        return identity_of(read_secret(self._connection, self._schema))

    @property
    def skew(self) -> float:
        """The seconds by which the store's clock is ahead of this machine's."""
        return -measure_skew(lambda: self._connection.fetch(f"SELECT {POSTGRES_NOW}")[0][0])

    def names(self, *tables: Table) -> str:
        return ", ".join(f'"{self._schema}".{table.name}' for table in tables)


class PostgresSource(_Schema):
    def count_rows(self) -> int:
        """Returns the server's estimate of the number of rows."""
        [(count,)] = self._connection.fetch(
            """SELECT coalesce(sum(n_live_tup), 0) FROM pg_stat_user_tables
            WHERE schemaname = $1 AND relname = ANY($2::text[])""",
            [self._schema, [table.name for table in CARRIED]],
        )
        return int(count)

    def rows(self, table: Table, shift: float) -> Generator[Row]:
        connection, query = self._connection, f"SELECT {select_list(table, shift)}"
        statement = f"COPY ({query} FROM {self.names(table)}) TO STDOUT (FORMAT BINARY)"
        connection.expect_answer()
        with connection.raw.cursor().copy(statement) as copy:
            copy.set_types(_types_of(table))
            for row in copy.rows():
                yield row
                connection.expect_answer()


class PostgresTarget(_Schema):
    """A store that is being loaded. No node can start on it until the transaction ends."""

    @property
    def receipt(self) -> str:
        """An id that differs for each load, even of the same source.

        It is the store's identity and the id of the transaction that loaded it.
        """
        [(loaded_by,)] = self._connection.fetch(f"SELECT xmin::text FROM {self.names(SECRET)}")
        return f"{self.identity}-{loaded_by}"

    def has_data(self) -> bool:
        fetch = self._connection.fetch
        return any(fetch(f"SELECT 1 FROM {self.names(table)} LIMIT 1") for table in WITH_DATA)

    def running_nodes(self) -> list[str]:
        """Returns the names of the nodes that hold a lease or are still connected.

        A frozen node has lost its lease, but still has its connections.
        """
        self._connection.fetch(f"LOCK {self.names(NODES)} IN SHARE MODE")
        found = self._connection.fetch(
            f"""SELECT DISTINCT name FROM {self.names(NODES)} WHERE expires_at > {POSTGRES_NOW}
            OR client IN (SELECT application_name FROM pg_stat_activity) ORDER BY name"""
        )
        return [name for (name,) in found]

    def load(self, source: Source, row_count: int, progress: Progress) -> float:
        """Replaces the store's rows with the source's. Returns the seconds added to their times."""
        shift = shift_between(source.skew, self.skew)
        progress.begin("Copying", row_count)
        self._connection.fetch(f"TRUNCATE {self.names(*CARRIED)}")
        for table in CARRIED:
            try:
                with failures(starting=True), closing(source.rows(table, shift)) as rows:
                    self._write(table, progress.counting(rows))
            except StoreError as error:
                raise type(error)(f"{error} (in the table {table.name})") from None
        progress.begin("Committing")
        self._restart_identity_columns()
        return shift

    def _write(self, table: Table, rows: Iterator[Row]) -> None:
        connection, names = self._connection, ", ".join(table.columns)
        statement = f"COPY {self.names(table)} ({names}) FROM STDIN (FORMAT BINARY)"
        connection.expect_answer()
        with connection.raw.cursor().copy(statement) as copy:
            copy.set_types(_types_of(table))
            for row in rows:
                connection.expect_answer(len(last) if type(last := row[-1]) is bytes else 0)
                copy.write_row(row)

    def _restart_identity_columns(self) -> None:
        """Restarts each identity column above its highest copied value.

        It uses ALTER TABLE because a rollback would not undo a `setval`.
        """
        fetch, carried = self._connection.fetch, {table.name: table for table in CARRIED}
        for table, column in fetch(
            """SELECT table_name::text, column_name::text FROM information_schema.columns
            WHERE table_schema = $1::text AND table_name = ANY($2::text[])
            AND is_identity = 'YES'""",
            [self._schema, list(carried)],
        ):
            name = self.names(carried[table])
            [(highest,)] = fetch(f"SELECT coalesce(max({column}), 0) FROM {name}")
            fetch(f"ALTER TABLE {name} ALTER {column} RESTART WITH {highest + 1}")


@contextmanager
def open_source(url: str, schema: str) -> Iterator[PostgresSource]:
    """Opens a snapshot of the store, while nodes go on working. It can read from a standby."""
    with _connected(url) as connection:
        source = PostgresSource(connection, schema)
        if not (found := read_format(connection, schema)):
            raise TransferError(f"there is no store in {source.place}")
        check_format(found, source.place)
        if found < FORMAT:
            raise TransferError(
                f"{source.place} has format {found}, which this command can't read. Back it up "
                "with pg_dump, or start a node first, which upgrades it."
            )
        # Take the lock before the snapshot. A restore truncates and refills the tables, and they
        # would look empty to a snapshot from before it.
        lock = f"LOCK {source.names(*CARRIED)} IN ACCESS SHARE MODE"
        with connection.transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", lock):
            yield source


@contextmanager
def open_target(url: str, schema: str, *, fsync: bool, commit: bool) -> Iterator[PostgresTarget]:
    """Opens a store for loading, and creates or upgrades its schema as a node would.

    Everything is rolled back at the end unless `commit` is true.
    """
    with _connected(url) as connection, connection.transaction():
        check_server(connection, fsync=fsync)
        migrate(connection, schema)
        yield PostgresTarget(connection, schema)
        if not commit:
            connection.fetch("ROLLBACK")


@contextmanager
def _connected(url: str) -> Iterator[Connection]:
    check_url(url)
    with failures(starting=True), admin_connections(url) as pool, pool.taken() as connection:
        yield connection


def _types_of(table: Table) -> list[str]:
    return [SQL_TYPES[column.type] for column in table.columns.values()]
