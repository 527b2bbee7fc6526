"""The store as one SQLite file, which a single node has to itself."""

import re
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
from .database import Database, Rows, migrations_after
from .port import Hint, StoreError
from .reserve import Reserve
from .tables import Nodes, Repositories

_APPLICATION_ID = 0x53564C54
_PAGE = 4096
_MOST_PAGES = 2**32 - 2
_LONGEST_WAL = 2**24
_RATION_LASTS = 0.25  # seconds
_READERS_PATIENCE = 20  # milliseconds that a checkpoint waits for readers, and commits for it
_SPARE_PAGES = 64  # free pages that are not worth giving back
# A WAL that is left behind would be replayed into the restored file, and corrupt it.
_RESTORE = "move it away with its -wal and -shm files, and restore it from a backup or start anew"
_ADVICE = {
    sqlite3.SQLITE_FULL: "free some disk space, or delete sessions",
    sqlite3.SQLITE_CORRUPT: _RESTORE,
    sqlite3.SQLITE_NOTADB: _RESTORE,
}


class _Nodes(Nodes):
    """Here a COMMIT happened if it returned, so marks stay in memory and spare each one a page."""

    def __init__(self, database: Database, pending: dict[str, int], marks: dict[str, int]) -> None:
        super().__init__(database)
        self._pending = pending
        self._marks = marks

    def probe(self) -> None:
        self._db.write("UPDATE probes SET count = count + 1")

    def mark(self, node: str, commit: int) -> None:
        self._pending[node] = commit

    def last_mark(self, node: str) -> int:
        # A commit whose fsync failed lies unseen in the WAL, and would count after a crash. Any
        # later one overwrites it.
        self.probe()
        return self._marks.get(node, 0)

    def _forget_marks(self, nodes: Sequence[str]) -> None:
        for node in nodes:
            self._marks.pop(node, None)


class SqliteStore(Database, Repositories):
    """One connection writes and checkpoints; more would risk the WAL in SQLite before 3.51.3."""

    shared = False

    def __init__(self, path: Path, *, fsync: bool = True) -> None:
        Database.__init__(self)
        Repositories.__init__(self, self)
        self._pending_marks: dict[str, int] = {}
        self._marks: dict[str, int] = {}
        self.nodes = _Nodes(self, self._pending_marks, self._marks)
        self._path = path.resolve()  # the WAL lies beside a link's target
        self._wal = Path(f"{self._path}-wal")
        self._rationed_until = 0.0
        self._writing = threading.Lock()
        self._readers: list[sqlite3.Connection] = []
        # Timeouts are stored by this clock, so it must not step when the wall clock does.
        self._epoch = time.time() - time.monotonic()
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
        return StoreTime(self._epoch + time.monotonic())

    def instant(self, timestamp: float) -> StoreTime:
        return self.now() + (timestamp - time.time())

    def hint(self, sender: str, hint: Hint) -> None:
        """There is nobody to tell."""

    def listen(self, receiver: str, callback: Callable[[Hint], None]) -> None:
        """There is nobody to hear from."""

    def compact(self) -> bool:
        if self.select("PRAGMA freelist_count")[0][0] <= _SPARE_PAGES:
            return False
        with self._write_access():
            # The pragma frees a page at each step, and only a script is stepped to its end.
            step = self._reserve.size // _PAGE // 8
            self._writer.executescript(f"PRAGMA incremental_vacuum({step})")
            more = self._pragma("freelist_count") > _SPARE_PAGES
            if not more:
                self._checkpoint()
            return more

    def close(self) -> None:
        with self._writing:
            while self._readers:
                self._readers.pop().close()
            self._writer.close()
            self._reserve.release()

    def select(self, sql: str, **parameters: Any) -> list[Any]:
        return self.select_each(sql, ", ".join(parameters), [tuple(parameters.values())])

    def select_each(self, sql: str, names: str, rows: Rows) -> list[Any]:
        if not rows:
            return []
        sql = _compile(sql, names)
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

    def write(self, sql: str, **parameters: Any) -> list[Any]:
        if self._ambient:
            return self.select(sql, **parameters)
        with self.transaction():
            return self.select(sql, **parameters)

    def write_each(self, sql: str, names: str, rows: Rows) -> None:
        if not rows:
            return None
        if not (connection := self._ambient):
            with self.transaction():
                return self.write_each(sql, names, rows)
        try:
            _still_open(connection).executemany(_compile(sql, names), rows)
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
                self._marks.update(self._pending_marks)
            finally:
                self._pending_marks.clear()
                if writer.in_transaction:  # a full disk may or may not have rolled back
                    writer.execute("ROLLBACK")

    @contextmanager
    def _write_access(self) -> Iterator[None]:
        with self._writing:
            try:
                if not self._reserve.held or self._rationed_until < time.monotonic():
                    self._ration()
                yield
            except (sqlite3.Error, StoreError, OSError) as error:
                self._reserve.release()  # it is taken again at once, unless the disk is full
                if isinstance(error, StoreError):
                    raise
                raise _failure(error) from error

    def _ration(self) -> None:
        """Lets the database grow only so far that the WAL can always be emptied into it.

        Without its reserve it may not grow at all, which leaves that room to the WAL.
        """
        reserve = self._reserve
        # Automatic checkpoints never get to the end of the WAL while readers overlap.
        if not (reserve.held or reserve.take()) or self._wal.stat().st_size > _LONGEST_WAL:
            self._checkpoint()
        roomy = reserve.held or reserve.take()
        pages = (self._path.stat().st_size + reserve.free // 3) // _PAGE if roomy else 1
        self._pragma(f"max_page_count = {min(pages, _MOST_PAGES)}")  # never below its size
        self._pragma(f"wal_autocheckpoint = {reserve.size // _PAGE // 2 if roomy else 0}")
        self._rationed_until = time.monotonic() + _RATION_LASTS

    def _checkpoint(self) -> None:
        """One that ran out of room halfway would leave none for anything else."""
        with suppress(OSError):
            if self._pragma("page_count") * _PAGE - self._path.stat().st_size <= self._reserve.free:
                self._pragma("wal_checkpoint(TRUNCATE)")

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
            # The caller holds the state folder's lock, so every earlier node is gone.
            writer.execute("DELETE FROM nodes")
            writer.execute(f"PRAGMA busy_timeout = {_READERS_PATIENCE}")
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


def _advice(error: Exception) -> str | None:
    return _ADVICE.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)


def _failure(error: Exception) -> StoreError:
    advice = _advice(error)
    return StoreError(f"SQLite: {error} ({advice})" if advice else f"SQLite: {error}")


@cache
def _compile(sql: str, names: str) -> str:
    numbers = {name: number for number, name in enumerate(names.split(", "), 1)}
    # Given a SELECT, an INSERT first copies each page that it changes, in case it must be undone.
    sql = re.sub(r"\) SELECT (:.*) \{each\}( WHERE true)?", r") VALUES (\1)", sql)
    sql = sql.format(each="", skip_locked="", now="now()")
    return re.sub(r":(\w+)", lambda found: f"?{numbers[found[1]]}", sql)
