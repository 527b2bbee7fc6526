"""Reads and writes whole SQLite stores. A backup of any store is a SQLite store.

A *draft* is a private file that nothing uses until it is renamed. So it needs no journal and no
locks, and can be on a file system that has none.
"""

import shutil
import sqlite3
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ..core.errors import StartError
from ..core.units import show_size
from . import checksum
from .database import Database, Values
from .disks import sync
from .note import identity_of
from .port import StoreDamaged
from .schema import CLOCK, FORMAT, JOURNAL, NODES, SECRET, check_format, migrations_after
from .sql import Statement, Table, for_sqlite
from .sqlite_clock import stored_skew
from .sqlite_errors import damage_in
from .sqlite_file import APPLICATION_ID, PAGE, StoreFile, check_library, connect, migrate
from .sqlite_journal import Journal
from .sqlite_open import fetch
from .transfer import (
    CARRIED,
    WITH_DATA,
    Progress,
    Row,
    Source,
    TransferError,
    select_list,
    shift_between,
    shifted,
    store_times,
)

_MAGIC = b"SQLite format 3\0"
_CACHE = "PRAGMA cache_size = -32768"  # in KiB
_STEPS_BETWEEN_CALLBACKS = 1000  # instructions of SQLite's virtual machine
_SYNC_EVERY = 2**23  # bytes; one large sync at the end would hold up a node's commits on that disk


class SqliteSource:
    """Reads a store's file, and never changes it. Its errors name that file."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self.path = path
        self._connection = connection
        self._execute(_CACHE)
        self.format = self._value("PRAGMA user_version")
        if self.format < 1:
            raise _damaged(path, "its format number is invalid")
        check_format(self.format, str(path))

    @property
    def identity(self) -> str:
        return identity_of(self._execute(f"SELECT value FROM {SECRET.name}")[0][0])

    @property
    def skew(self) -> float:
        with _reading(self.path):
            return stored_skew(self._connection)

    def count_rows(self) -> int:
        return sum(self._value(f"SELECT count(*) FROM {table.name}") for table in CARRIED)

    def rows(self, table: Table, shift: float) -> Generator[Row]:
        with _reading(self.path):
            yield from self._connection.execute(
                f"SELECT {select_list(table, shift)} FROM {table.name}"
            )

    @property
    def needs_upgrade(self) -> bool:
        """Whether the store has an older format, or has events that are still in the journal."""
        return self.format < FORMAT or bool(self._execute(f"SELECT 1 FROM {JOURNAL.name} LIMIT 1"))

    def has_data(self) -> bool:
        names = {name for (name,) in self._execute("SELECT name FROM sqlite_schema")}
        # "sessions" is format 1's name.
        tables = names & {"sessions", *(table.name for table in WITH_DATA)}
        return any(self._execute(f"SELECT 1 FROM {name} LIMIT 1") for name in tables)

    def check(self, progress: Progress) -> None:
        """Reads every page, and compares every index with its table."""
        progress.begin("Checking")
        with _reading(self.path), _interruptible(self._connection):
            [(verdict,)] = self._connection.execute("PRAGMA integrity_check(1)")
        if verdict != "ok":
            raise _damaged(self.path, verdict.splitlines()[-1])
        if self._value(f"SELECT count(*) FROM {SECRET.name}") != 1:
            raise _damaged(self.path, "it has no secret")
        for table in CARRIED if self.format == FORMAT else ():
            self._execute(f"SELECT {select_list(table, 0)} FROM {table.name} LIMIT 0")

    def compare_checksum(self, progress: Progress) -> None:
        """Raises TransferError if the file has a checksum and does not match it.

        A store that was set aside, unlike a backup, has no checksum.
        """
        with _reading(self.path):
            offset = checksum.offset_in(self._connection)
        if offset is not None and checksum.has_changed(self.path, offset, progress):
            raise TransferError(
                f"{self.path} is damaged, or was edited: it does not match its checksum. Use "
                "another backup, or to restore this one as it is, first run "
                f"`DROP TABLE {checksum.TABLE}` in it."
            )

    def copy_to(self, draft: Path, progress: Progress) -> None:
        """Copies a consistent snapshot of the store, while a node may go on writing to it.

        Unlike a page-by-page copy, this leaves out the free pages, which can hold deleted data.
        """
        pages = self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count")
        size = pages * self._value("PRAGMA page_size")
        # Don't fill a disk that a node may be using.
        if (free := shutil.disk_usage(draft).free) < size:
            raise OSError(f"it needs {show_size(size)}, and its disk has {show_size(free)} free")

        def measure() -> None:
            before, progress.done = progress.done, draft.stat().st_size
            if progress.done // _SYNC_EVERY > before // _SYNC_EVERY:
                sync(draft)

        progress.begin("Copying", size)
        self._execute("PRAGMA query_only = false")  # it would forbid writing the copy too
        with _reading(self.path, only_damage=True), _interruptible(self._connection, measure):
            self._connection.execute("VACUUM INTO ?", [f"{draft.as_uri()}?nolock=1"])

    def _execute(self, sql: str) -> list[Row]:
        with _reading(self.path):
            return self._connection.execute(sql).fetchall()

    def _value(self, sql: str) -> int:
        return int(self._execute(sql)[0][0])


@contextmanager
def open_store_file(file: StoreFile) -> Iterator[SqliteSource]:
    """Opens a store for reading. A node may have it open too, or may open it meanwhile."""
    with _reading(file.path):
        if not file.read_format():
            raise TransferError(f"there is no store at {file.path}")
        reader = file.reader()
    with closing(reader):
        yield SqliteSource(file.path, reader)


@contextmanager
def open_backup(path: Path) -> Iterator[SqliteSource]:
    """Opens a backup for reading. Raises TransferError if it is not a store, or is truncated."""
    check_library()
    file, foreign = StoreFile(path), f"{path} is not a backup of a supervisord-lite store"
    try:
        if not path.is_file():
            raise TransferError(f"{path} is not a file" if path.exists() else f"there is no {path}")
        with path.open("rb") as opened:
            header, size = opened.read(100), path.stat().st_size
    except OSError as error:
        raise TransferError(f"can't read {path}: {error.strerror}") from None
    if not header.startswith(_MAGIC):
        hint = "Unpack it if it is compressed, and give a dump to PostgreSQL's own tools"
        raise TransferError(f"{foreign}: it is not a SQLite file. {hint}" if size else foreign)
    # SQLite reads the missing end of a last page as zeros. A WAL can hold pages past the end.
    whole = int.from_bytes(header[16:18]) * int.from_bytes(header[28:32])
    if size < max(whole, PAGE) and not file.wal.exists():
        raise _damaged(path, f"it was cut to {size:,} bytes")
    with _reading(path):
        reader = file.inspect()
    with closing(reader):
        with _reading(path):
            [(application,)] = reader.execute("PRAGMA application_id")
        if application != APPLICATION_ID:
            raise TransferError(f"{foreign}: it is another program's database")
        yield SqliteSource(path, reader)


def has_data(file: StoreFile) -> bool:
    """Whether the store holds any data. A file that can't be read is assumed to hold some."""
    try:
        with _reading(file.path):
            if not file.read_format():
                return False
            with closing(file.inspect()) as reader:
                return SqliteSource(file.path, reader).has_data()
    except StartError, TransferError:
        return True


def write_draft(source: Source, draft: Path, progress: Progress) -> None:
    """Makes a new store of the source's rows, with times by this machine's wall clock."""
    shift = shift_between(source.skew, 0)
    progress.begin("Copying", source.count_rows())
    with _open_draft(draft) as writer:
        writer.executescript(f"PRAGMA page_size = {PAGE}; PRAGMA auto_vacuum = INCREMENTAL")
        migrate(writer, migrations_after("sqlite", 0, str(draft)))
        writer.execute("BEGIN")
        for table in CARRIED:
            names, marks = ", ".join(table.columns), ", ".join("?" * len(table.columns))
            writer.execute(f"DELETE FROM {table.name}")  # remove rows that the migrations inserted
            with closing(source.rows(table, shift)) as rows:
                insert = f"INSERT INTO {table.name} ({names}) VALUES ({marks})"
                writer.executemany(insert, progress.counting(rows))
        writer.execute("COMMIT")


def detach_draft(draft: Path) -> None:
    """Prepares a copy of a store's file for use elsewhere, so that it matches `write_draft`'s.

    It folds the journal, shifts the times to the wall clock, and removes the source's node.
    """
    with _open_draft(draft) as writer:
        if writer.execute("PRAGMA user_version").fetchone()[0] != FORMAT:
            return  # an older format's times are by the wall clock already
        # The journal's records can still hold the events of a session that was just deleted.
        writer.execute("PRAGMA secure_delete = ON")
        _empty_journal(writer, draft)
        writer.execute(f"DELETE FROM {JOURNAL.name}")  # with no WHERE, it wipes the root page too
        if shift := shift_between(stored_skew(writer), 0):
            for table in filter(store_times, CARRIED):
                changes = ", ".join(f"{c} = {shifted(c, shift)}" for c in store_times(table))
                writer.execute(f"UPDATE {table.name} SET {changes}")
        writer.executescript(f"UPDATE {CLOCK.name} SET boot = ''; DELETE FROM {NODES.name}")


def add_checksum(draft: Path, progress: Progress) -> None:
    """Writes the checksum into the draft. Nothing may change the file after this."""
    with _open_draft(draft) as writer:
        offset = checksum.add_placeholder(writer)
    checksum.write(draft, offset, progress)


def upgrade_draft(draft: Path, progress: Progress) -> None:
    """Makes the copy of a backup into a store of the current format."""
    with _open_draft(draft) as writer:
        checksum.remove(writer)
        _upgrade(writer, draft, progress)


def make_ready_to_move(file: StoreFile, progress: Progress) -> None:
    """Upgrades a store that no node has open, and empties its WAL, so that it is a single file."""
    with closing(file.writer()) as writer:
        _upgrade(writer, file.path, progress)
        [(is_busy, _, _)] = writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    if is_busy:
        raise TransferError(f"another program is using {file.path}; let it finish, or end it")


def _upgrade(writer: sqlite3.Connection, path: Path, progress: Progress) -> None:
    [(found,)] = writer.execute("PRAGMA user_version")
    progress.begin("Upgrading")
    with _interruptible(writer):
        migrate(writer, migrations_after("sqlite", found, str(path)))
    _empty_journal(writer, path)


def _empty_journal(writer: sqlite3.Connection, path: Path) -> None:
    """Moves the journal's events into the other tables, as PostgreSQL has no journal."""
    journal = Journal(database := _OfflineDatabase(writer))
    try:
        journal.load()
    except StoreDamaged:
        raise _damaged(path, "its journal can't be decoded") from None
    with database.transaction():
        journal.fold(journal.stretches)
        journal.scrub()


class _OfflineDatabase(Database):
    """Runs the store's statements on a connection, for a file that no node has open."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__()
        self._connection = connection

    def select_each(self, statement: Statement, rows: Values) -> list[Row]:
        return fetch(self._connection, for_sqlite(statement), rows)

    def write_each(self, statement: Statement, rows: Values) -> None:
        self.select_each(statement, rows)

    @contextmanager
    def _outermost(self, connection: object) -> Iterator[sqlite3.Connection]:
        with self._connection:
            self._connection.execute("BEGIN")
            yield self._connection


@contextmanager
def _open_draft(draft: Path) -> Iterator[sqlite3.Connection]:
    with closing(connect(draft, "mode=rw&nolock=1")) as writer:
        writer.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_CACHE}")
        yield writer


@contextmanager
def _interruptible(
    connection: sqlite3.Connection, on_progress: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Lets Ctrl-C interrupt a long statement, and calls `on_progress` regularly while that runs.

    Python handles signals only while it runs Python code, so SQLite is made to call back into it.
    """
    cause: BaseException = KeyboardInterrupt()  # sqlite3 drops what a callback raises

    def call_back() -> bool:
        nonlocal cause
        try:
            on_progress()
        except OSError as error:
            cause = error
            return True  # a true result aborts the statement
        return False

    connection.set_progress_handler(call_back, _STEPS_BETWEEN_CALLBACKS)
    try:
        yield
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_INTERRUPT:
            raise cause from None
        raise
    finally:
        connection.set_progress_handler(None, 0)


@contextmanager
def _reading(path: Path, *, only_damage: bool = False) -> Iterator[None]:
    """Converts SQLite's errors to TransferErrors that name `path`.

    With `only_damage`, errors that don't mean damage are raised unchanged, since they may be about
    a file that the caller is writing.
    """
    try:
        yield
    except sqlite3.Error as error:
        if how := damage_in(error):
            raise _damaged(path, how) from None
        if only_damage:
            raise
        raise TransferError(f"can't read {path}: {error}") from None
    except UnicodeDecodeError:  # raised for SQLite's own message, which quotes the damaged text
        raise _damaged(path, "its list of tables can't be read") from None


def _damaged(path: Path, how: str) -> TransferError:
    return TransferError(f"{path} is damaged: {how}")
