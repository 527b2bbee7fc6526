"""The store as one SQLite file, which a single node has to itself.

After every commit and every read, and so before any caller is answered, the store checks that its
open files have not been deleted, moved or replaced. If they have, `sqlite_rescue.py` first writes
the store back to its path. An idle node reads its timers every second, so it notices too.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..core.clocks import StoreTime
from ..core.errors import BadRequest, StartError
from .database import Database, Values
from .port import Hint, StoreError
from .repositories import Repositories
from .repositories.nodes import Nodes
from .reserve import Reserve
from .schema import NODES, PROBES, migrations_after
from .sql import Statement, for_sqlite
from .sqlite_clock import Clock
from .sqlite_errors import cannot_open, failure
from .sqlite_file import PAGE, StoreFile, migrate
from .sqlite_journal import Journal
from .sqlite_open import OpenFile, fetch
from .sqlite_repositories import JournalledLists, JournalledLog, JournalledSessions
from .sqlite_rescue import Rescue

log = logging.getLogger("supervisord_lite")

_MOST_PAGES = 2**32 - 2
_LONGEST_WAL = 2**24
_RECALCULATE_LIMIT_EVERY = 0.25  # seconds between recalculations of the database's size limit
_WAIT_FOR_READERS = 20  # milliseconds that emptying the WAL waits for readers, blocking commits
_PAGES_FOR_A_CANCEL = 16
_SPARE_PAGES = 64  # free pages that are not worth giving back
_FREE_PAGES = Statement(t"PRAGMA freelist_count")


class _Nodes(Nodes):
    """Keeps commit numbers in memory, which saves a write in each commit.

    That is enough on SQLite, where the reply to a COMMIT can't be lost.
    """

    _PROBE = Statement(t"UPDATE {PROBES} SET count = count + 1")

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.pending: dict[str, int] = {}  # each writer's number in the open transaction
        self.committed: dict[str, int] = {}

    def check_format(self) -> None:
        """Does nothing, since no other node can upgrade the store while this one has it open."""

    def probe(self) -> None:
        self._db.write(self._PROBE)

    def number_commit(self, writer: str, number: int, after: int = 0) -> None:
        self.pending[writer] = number

    def has_lost(self, writer: str, number: int) -> bool:
        return False

    def has_committed(self, writer: str, number: int) -> bool:
        # A commit whose fsync failed is still in the WAL. It is invisible now, but recovery after a
        # crash would apply it. Any later commit overwrites it, so make one.
        self.probe()
        return self.committed.get(writer) == number

    def _forget_commits(self, nodes: Sequence[str]) -> None:
        for node in nodes:
            self.committed.pop(node, None)


class SqliteStore(Database, Repositories):
    """The SQLite adapter.

    One connection does all writes and checkpoints. Using more could corrupt the WAL in SQLite
    before 3.51.3.
    """

    shared = False

    def __init__(
        self, path: Path, *, fsync: bool = True, repair_folder: Callable[[], None] = lambda: None
    ) -> None:
        """`repair_folder` recreates the file's folder, or raises StartError if that is taken."""
        Database.__init__(self)
        Repositories.__init__(self, self)
        self.nodes = _Nodes(self)
        self._journal = journal = Journal(self)
        self.log, self.lists = JournalledLog(self, journal), JournalledLists(self, journal)
        self.sessions = JournalledSessions(self, journal)
        self._file = StoreFile(path)
        self._fsync = fsync
        self._limited_until = 0.0
        self._writing = threading.Lock()
        self._clock = Clock()
        # The size in pages up to which the database may grow on a full disk.
        self._pages_from_reserve = 0
        try:
            self._reserve = Reserve(self._file.beside("reserve"))
            self._open = self._start()
        except (sqlite3.Error, OSError) as error:
            raise cannot_open(error, path) from None
        self._rescue = Rescue(self._file, self._reserve, repair_folder, self._open_files)
        try:
            with self.transaction():
                journal.load()
        except StoreError as error:
            self._open.close()
            raise StartError(f"can't open {path}: {error}") from None

    def adopt(self, connection: object) -> Any:
        raise BadRequest("bad_connection", "only a PostgreSQL store can join your transaction")

    def now(self) -> StoreTime:
        return self._clock.now()

    def instant(self, timestamp: float) -> StoreTime:
        return self.now() + (timestamp - time.time())

    def hint(self, sender: str, hint: Hint) -> None:
        """Does nothing, since a SQLite store has no other nodes."""

    def listen(self, receiver: str, callback: Callable[[Hint], None]) -> None:
        """Does nothing, since a SQLite store has no other nodes."""

    def compact(self) -> bool:
        if self.select(_FREE_PAGES)[0][0] <= _SPARE_PAGES:
            return False
        with self._write_access():
            # The pragma frees one page at each step, and only `executescript` runs every step.
            step = self._reserve.size // PAGE // 8
            self._writer.executescript(f"PRAGMA incremental_vacuum({step})")
            more = self._pragma("freelist_count") > _SPARE_PAGES
            if not more:
                self._checkpoint()
            return more

    def scrub(self) -> bool:
        """Empties the journal, the free pages and the WAL, which can all hold deleted data."""
        with self.transaction():
            self._journal.scrub()
        with self._write_access():
            self._writer.executescript(f"PRAGMA incremental_vacuum({_SPARE_PAGES})")
            return not self._pragma("freelist_count") and self._checkpoint()

    def use_reserve(self) -> None:
        reserve, pages = self._reserve, self._pragma("page_count")
        spare = min(reserve.size // 8, reserve.free - reserve.size // 2)  # the rest is for the WAL
        self._pages_from_reserve = pages + spare // PAGE
        most = max(self._pages_from_reserve, pages + _PAGES_FOR_A_CANCEL)
        self._pragma(f"max_page_count = {max(most, self._pragma('max_page_count'))}")

    def close(self) -> None:
        with self._writing:
            if self._open.is_closed:
                return
            try:
                self._keep_in_place()
            except (StartError, StoreError) as error:
                log.error("the store was closed without being written back: %s", error)
                self._open.abandon()
            else:
                self._open.close()
                self._reserve.release()

    def select_each(self, statement: Statement, rows: Values) -> list[Any]:
        if not rows:
            return []
        sql = for_sqlite(statement)
        try:
            if ambient := self._ambient:
                return fetch(_still_open(ambient), sql, rows)
            while (found := self._open.read(sql, rows)) is None:
                with self._writing:
                    self._keep_in_place()
        except sqlite3.Error as error:
            raise failure(error, self._file.path) from error
        return found

    def write(self, statement: Statement, *values: Any) -> list[Any]:
        if self._ambient:
            return self.select(statement, *values)
        with self.transaction():
            return self.select(statement, *values)

    def write_each(self, statement: Statement, rows: Values) -> None:
        if not rows:
            return None
        if not (connection := self._ambient):
            with self.transaction():
                return self.write_each(statement, rows)
        try:
            _still_open(connection).executemany(for_sqlite(statement), rows)
        except sqlite3.Error as error:
            raise failure(error, self._file.path) from error

    def _before_commit(self) -> None:
        self._journal.write()

    @contextmanager
    def _outermost(self, connection: Any) -> Iterator[sqlite3.Connection]:
        with self._write_access():
            writer = self._writer
            try:
                writer.execute("BEGIN IMMEDIATE")
                yield writer
                writer.execute("COMMIT")
                self._journal.commit()
                self.nodes.committed.update(self.nodes.pending)
            finally:
                self.nodes.pending.clear()
                self._journal.roll_back()
                if writer.in_transaction:  # a full disk may or may not have rolled back
                    writer.execute("ROLLBACK")

    @contextmanager
    def _write_access(self) -> Iterator[None]:
        with self._writing:
            try:
                if not self._reserve.held or self._limited_until < time.monotonic():
                    self._check_files()
                yield
                self._keep_in_place()
            except (sqlite3.Error, StoreError, OSError) as error:
                self._reserve.release()  # the next write takes it again, unless the disk is full
                if isinstance(error, StoreError):
                    raise
                raise failure(error, self._file.path) from error

    def _check_files(self) -> None:
        while True:
            self._keep_in_place()
            try:
                return self._limit_growth()
            except FileNotFoundError:  # the files may have been deleted since the check above
                if self._open.is_in_place():
                    raise

    def _keep_in_place(self) -> None:
        """Writes the store back if its files were deleted or moved. The caller holds `_writing`."""
        if self._open.is_closed:
            raise StoreError("SQLite: the store is closed")
        while not self._open.is_in_place():
            self._open = self._rescue.write_back(self._open)

    def _limit_growth(self) -> None:
        """Limits the database's size, so that the disk always has room to checkpoint the WAL.

        While the reserve is not held, the database grows only as far as `use_reserve` allows. That
        leaves the rest of the free space for the WAL.
        """
        reserve = self._reserve
        # Automatic checkpoints never get to the end of the WAL while readers overlap.
        if not (reserve.held or reserve.take()) or self._file.wal.stat().st_size > _LONGEST_WAL:
            self._checkpoint()
        roomy = reserve.held or reserve.take()
        if roomy:
            pages, self._pages_from_reserve = (self._size + reserve.free // 3) // PAGE, 0
        else:
            pages = max(self._pages_from_reserve, 1)
        self._pragma(f"max_page_count = {min(pages, _MOST_PAGES)}")  # SQLite keeps it >= the size
        self._pragma(f"wal_autocheckpoint = {reserve.size // PAGE // 2 if roomy else 0}")
        self._limited_until = time.monotonic() + _RECALCULATE_LIMIT_EVERY

    @property
    def _size(self) -> int:
        return self._file.path.stat().st_size

    @property
    def _writer(self) -> sqlite3.Connection:
        return self._open.writer

    def _checkpoint(self) -> bool:
        """Empties the WAL. False if a reader is in the way, or if the disk has no room for it."""
        with suppress(OSError):
            # A checkpoint that filled the disk halfway would leave no room for anything else.
            if self._pragma("page_count") * PAGE - self._size <= self._reserve.free:
                is_busy = self._pragma("wal_checkpoint(TRUNCATE)")
                return not is_busy
        return False

    def _pragma(self, text: str) -> int:
        return int(self._writer.execute(f"PRAGMA {text}").fetchall()[0][0])

    def _open_files(self) -> OpenFile:
        writer = self._file.writer()
        try:
            writer.executescript(f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = {"FULL" if self._fsync else "NORMAL"};
                PRAGMA fullfsync = {self._fsync};
                PRAGMA journal_size_limit = {2**23};
                PRAGMA secure_delete = FAST;
                PRAGMA temp_store = MEMORY;
                BEGIN IMMEDIATE;
                COMMIT;
                PRAGMA busy_timeout = {_WAIT_FOR_READERS};
            """)
            return OpenFile(self._file, writer, lambda: float(self.now()))
        except BaseException:
            writer.close()
            raise

    def _start(self) -> OpenFile:
        scripts = migrations_after("sqlite", self._file.read_format(), str(self._file.path))
        self._reserve.release()  # a crash may have left the file, and the disk may be full by now
        if not self._file.path.exists():
            self._file.create()
        files = self._open_files()
        writer = files.writer
        try:
            migrate(writer, scripts)
            writer.execute("BEGIN IMMEDIATE")
            # The caller holds the state folder's lock, so every earlier node is gone.
            writer.execute(f"DELETE FROM {NODES.name}")
            self._clock.take_over(writer)
            writer.execute("COMMIT")
        except BaseException:
            files.close()
            raise
        return files


def _still_open(writer: sqlite3.Connection) -> sqlite3.Connection:
    """Returns the connection, or raises StoreError if its transaction has been rolled back.

    Some errors roll back the whole transaction, and later statements would then autocommit.
    """
    if not writer.in_transaction:
        raise StoreError("SQLite: the transaction had already failed")
    return writer
