"""The store as one SQLite file, which a single node has to itself."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..core.clocks import StoreTime
from ..core.errors import BadRequest, StartError
from .database import Database, Values
from .port import Hint, StoreError, StoreFull
from .repositories import Repositories
from .repositories.nodes import Nodes
from .reserve import Reserve
from .schema import NODES, PROBES, migrations_after
from .sql import Parameter, Rows, Statement, Table
from .sqlite_clock import Clock

_APPLICATION_ID = 0x53564C54
_PAGE = 4096
_MOST_PAGES = 2**32 - 2
_LONGEST_WAL = 2**24
_LIMIT_LASTS = 0.25  # seconds
_WAIT_FOR_READERS = 20  # milliseconds that emptying the WAL waits for readers, blocking commits
_PAGES_FOR_A_CANCEL = 16
_SPARE_PAGES = 64  # free pages that are not worth giving back
# A WAL that is left behind would be replayed into the restored file, and corrupt it.
_RESTORE = "move it away with its -wal and -shm files, and restore it from a backup or start anew"
_FREE_PAGES = Statement(t"PRAGMA freelist_count")
_ADVICE = {
    sqlite3.SQLITE_FULL: "free some disk space, or delete sessions",
    sqlite3.SQLITE_CORRUPT: _RESTORE,
    sqlite3.SQLITE_NOTADB: _RESTORE,
}


class _Nodes(Nodes):
    """Here a COMMIT happened if it returned, so numbers stay in memory, which saves a write."""

    _PROBE = Statement(t"UPDATE {PROBES} SET count = count + 1")

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.pending: dict[str, int] = {}  # of the open transaction
        self.committed: dict[str, int] = {}

    def check_format(self) -> None:
        """No other node can open it."""

    def probe(self) -> None:
        self._db.write(self._PROBE)

    def number_commit(self, writer: str, number: int) -> None:
        self.pending[writer] = number

    def last_commit(self, writer: str) -> int:
        # A commit whose fsync failed lies unseen in the WAL, and would count after a crash. Any
        # later one overwrites it.
        self.probe()
        return self.committed.get(writer, 0)

    def _forget_commits(self, nodes: Sequence[str]) -> None:
        for node in nodes:
            self.committed.pop(node, None)


class SqliteStore(Database, Repositories):
    """One connection writes and checkpoints; more would risk the WAL in SQLite before 3.51.3."""

    shared = False

    def __init__(self, path: Path, *, fsync: bool = True) -> None:
        Database.__init__(self)
        Repositories.__init__(self, self)
        self.nodes = _Nodes(self)
        self._path = path.resolve()  # the WAL lies beside a link's target
        self._wal = Path(f"{self._path}-wal")
        self._limited_until = 0.0
        self._writing = threading.Lock()
        self._readers: list[sqlite3.Connection] = []
        self._clock = Clock()
        self._pages_from_reserve = 0  # the size up to which it may grow though the disk is full
        if sqlite3.sqlite_version_info < (3, 37):
            raise StartError(f"SQLite 3.37 is needed; this Python has {sqlite3.sqlite_version}")
        try:
            self._reserve = Reserve(Path(f"{self._path}-reserve"))
            self._writer = self._open_writer(fsync)
        except (sqlite3.Error, OSError) as error:
            advice = _advice(error) or "check its disk and permissions"
            raise StartError(f"can't open {path}: {error}; {advice}") from None

    def adopt(self, connection: object) -> Any:
        raise BadRequest("bad_connection", "only a PostgreSQL store can join your transaction")

    def now(self) -> StoreTime:
        return self._clock.now()

    def instant(self, timestamp: float) -> StoreTime:
        return self.now() + (timestamp - time.time())

    def hint(self, sender: str, hint: Hint) -> None:
        """There is nobody to tell."""

    def listen(self, receiver: str, callback: Callable[[Hint], None]) -> None:
        """There is nobody to hear from."""

    def compact(self) -> bool:
        if self.select(_FREE_PAGES)[0][0] <= _SPARE_PAGES:
            return False
        with self._write_access():
            # The pragma frees a page at each step, and only a script is stepped to its end.
            step = self._reserve.size // _PAGE // 8
            self._writer.executescript(f"PRAGMA incremental_vacuum({step})")
            more = self._pragma("freelist_count") > _SPARE_PAGES
            if not more:
                self._checkpoint()
            return more

    def scrub(self) -> bool:
        """Free pages and the WAL hold what was deleted, so both are cut off their files."""
        with self._write_access():
            self._writer.executescript(f"PRAGMA incremental_vacuum({_SPARE_PAGES})")
            return not self._pragma("freelist_count") and self._checkpoint()

    def use_reserve(self) -> None:
        reserve, pages = self._reserve, self._pragma("page_count")
        spare = min(reserve.size // 8, reserve.free - reserve.size // 2)  # the rest is the WAL's
        self._pages_from_reserve = pages + spare // _PAGE
        most = max(self._pages_from_reserve, pages + _PAGES_FOR_A_CANCEL)
        self._pragma(f"max_page_count = {max(most, self._pragma('max_page_count'))}")

    def close(self) -> None:
        with self._writing:
            while self._readers:
                self._readers.pop().close()
            self._writer.close()
            self._reserve.release()

    def select(self, statement: Statement, *values: Any) -> list[Any]:
        return self.select_each(statement, [values])

    def select_each(self, statement: Statement, rows: Values) -> list[Any]:
        if not rows:
            return []
        sql = _rendered(statement)
        found: list[Any] = []
        try:
            ambient = self._ambient
            connection = _still_open(ambient) if ambient else self._take_reader()
            try:
                for row in rows:
                    found += connection.execute(sql, row)
            finally:
                if not ambient:
                    self._readers.append(connection)
        except sqlite3.Error as error:
            raise _failure(error) from error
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
            _still_open(connection).executemany(_rendered(statement), rows)
        except sqlite3.Error as error:
            raise _failure(error) from error

    @contextmanager
    def _outermost(self, connection: Any) -> Iterator[sqlite3.Connection]:
        writer = self._writer
        with self._write_access():
            try:
                writer.execute("BEGIN IMMEDIATE")
                yield writer
                writer.execute("COMMIT")
                self.nodes.committed.update(self.nodes.pending)
            finally:
                self.nodes.pending.clear()
                if writer.in_transaction:  # a full disk may or may not have rolled back
                    writer.execute("ROLLBACK")

    @contextmanager
    def _write_access(self) -> Iterator[None]:
        with self._writing:
            try:
                if not self._reserve.held or self._limited_until < time.monotonic():
                    self._limit_growth()
                yield
            except (sqlite3.Error, StoreError, OSError) as error:
                self._reserve.release()  # it is taken again at once, unless the disk is full
                if isinstance(error, StoreError):
                    raise
                raise _failure(error) from error

    def _limit_growth(self) -> None:
        """Lets the database grow only so far that the WAL can always be emptied into it.

        Without its reserve it grows only as `use_reserve` allows, which leaves the WAL its room.
        """
        reserve = self._reserve
        # Automatic checkpoints never get to the end of the WAL while readers overlap.
        if not (reserve.held or reserve.take()) or self._wal.stat().st_size > _LONGEST_WAL:
            self._checkpoint()
        roomy = reserve.held or reserve.take()
        if roomy:
            pages, self._pages_from_reserve = (self._size + reserve.free // 3) // _PAGE, 0
        else:
            pages = max(self._pages_from_reserve, 1)
        self._pragma(f"max_page_count = {min(pages, _MOST_PAGES)}")  # never below its size
        self._pragma(f"wal_autocheckpoint = {reserve.size // _PAGE // 2 if roomy else 0}")
        self._limited_until = time.monotonic() + _LIMIT_LASTS

    @property
    def _size(self) -> int:
        return self._path.stat().st_size

    def _checkpoint(self) -> bool:
        """Empties the WAL. False if a reader is in the way, or if the disk has no room for it."""
        with suppress(OSError):
            # One that ran out of room halfway would leave none for anything else.
            if self._pragma("page_count") * _PAGE - self._size <= self._reserve.free:
                is_busy = self._pragma("wal_checkpoint(TRUNCATE)")
                return not is_busy
        return False

    def _pragma(self, text: str) -> int:
        return int(self._writer.execute(f"PRAGMA {text}").fetchall()[0][0])

    def _take_reader(self) -> sqlite3.Connection:
        try:
            return self._readers.pop()
        except IndexError:
            reader = self._connect("ro")
            reader.execute("PRAGMA cache_size = -512")
            return reader

    def _connect(self, mode: str) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode={mode}",
            uri=True,
            isolation_level=None,
            check_same_thread=False,
        )
        connection.create_function("now", 0, lambda: float(self.now()))
        return connection

    def _open_writer(self, fsync: bool) -> sqlite3.Connection:
        scripts = migrations_after("sqlite", self._read_version(), str(self._path))
        self._reserve.release()  # the disk may have filled since a crash left it there
        writer = self._connect("rwc")
        try:
            if not writer.execute("PRAGMA page_count").fetchone()[0]:
                writer.execute(f"PRAGMA page_size = {_PAGE}")
                writer.execute("PRAGMA auto_vacuum = INCREMENTAL")
            writer.executescript(f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = {"FULL" if fsync else "NORMAL"};
                PRAGMA fullfsync = {fsync};
                PRAGMA journal_size_limit = {2**23};
                PRAGMA secure_delete = FAST;
                PRAGMA temp_store = MEMORY;
            """)
            for version, script in scripts:
                writer.executescript(f"""
                    BEGIN IMMEDIATE;
                    {script}
                    PRAGMA application_id = {_APPLICATION_ID};
                    PRAGMA user_version = {version};
                    COMMIT;
                """)
            writer.execute("BEGIN IMMEDIATE")
            # The caller holds the state folder's lock, so every earlier node is gone.
            writer.execute(f"DELETE FROM {NODES.name}")
            self._clock.take_over(writer)
            writer.execute("COMMIT")
            writer.execute(f"PRAGMA busy_timeout = {_WAIT_FOR_READERS}")
        except BaseException:
            writer.close()
            raise
        return writer

    def _read_version(self) -> int:
        """Without the right to write, so that a file that is not for us stays as it is."""
        if not self._path.exists():
            return 0
        # Even a reader makes a WAL and its index, unless it is told that nothing will change.
        has_wal = self._wal.exists()
        with closing(self._connect("ro" if has_wal else "ro&immutable=1")) as reader:
            [(version, application, tables)] = reader.execute("""
                SELECT *, (SELECT count(*) FROM sqlite_schema)
                FROM pragma_user_version, pragma_application_id""")
        if tables and application != _APPLICATION_ID:
            raise StartError(f"{self._path} is another program's database; move it away")
        return int(version)


def _still_open(writer: sqlite3.Connection) -> sqlite3.Connection:
    """Some errors roll the whole transaction back, and what followed would commit by itself."""
    if not writer.in_transaction:
        raise StoreError("SQLite: the transaction had already failed")
    return writer


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_IOERR) & 0xFF


def _advice(error: Exception) -> str | None:
    return _ADVICE.get(_code(error))


def _failure(error: Exception) -> StoreError:
    advice = _advice(error)
    # SQLite reports a quota, or no room for the WAL's index, as an I/O error.
    kind = StoreFull if _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) else StoreError
    return kind(f"SQLite: {error} ({advice})" if advice else f"SQLite: {error}")


@cache
def _rendered(statement: Statement) -> str:
    def render(part: Table | Parameter | Rows) -> str:
        if isinstance(part, Parameter):
            return f"?{statement.parameters.index(part) + 1}"
        return part.name if isinstance(part, Table) else ""

    return statement.render("sqlite", render)
