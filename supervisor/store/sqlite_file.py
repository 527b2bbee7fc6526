"""The files of a SQLite store: checks them, makes them, and opens connections to them.

A new store is made under another name and then renamed. So `store.db` is never empty, even after a
kill during the first start, and an empty one must have lost its content.

SQLite keeps the index of its WAL in a file that processes map into memory, which is safe only on a
local file system. Anywhere else the store is opened through SQLite's `unix-excl` VFS. That locks
other processes out and keeps the index in this one's memory, and still lets its threads read
while one writes.
"""

import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from ..core.errors import StartError
from .disks import is_local, put_in_place, sync
from .schema import SESSIONS, check_format
from .sqlite_errors import RESTORE, cannot_open

PAGE = 4096
APPLICATION_ID = 0x53564C54
_MINIMUM = 3, 37  # the oldest version of SQLite that has STRICT tables
_SMALLEST = 512  # bytes in a database with one page
_LOCK_PAGE = 2**16  # the largest size of SQLite's lock-byte page, which is never written


class StoreFile:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()  # the WAL lies beside a link's target
        self.wal, self.shm, self.draft = map(self.beside, ("wal", "shm", "new"))
        self.restored = self.beside("restored")  # a whole store that is about to replace this one
        self.is_exclusive = not is_local(self.path)

    def beside(self, suffix: str) -> Path:
        return Path(f"{self.path}-{suffix}")

    def read_format(self) -> int:
        """Returns the store's format number, or 0 if there is no store.

        Raises StartError if the file is truncated or is another program's. It never changes the
        file.
        """
        check_library()
        # Check for a missing or empty file before SQLite opens it. SQLite would treat either as a
        # new database, and delete the WAL.
        if not self.path.exists():
            if size_of(self.wal):
                raise StartError(
                    f"{self.path} is missing, but {self.wal.name} holds commits to it. Put it "
                    "back, or move the -wal and -shm files away to start anew."
                )
            return 0
        if (size := size_of(self.path)) < _SMALLEST:
            raise self._truncated(size)
        with closing(self.inspect()) as reader:
            reader.execute("BEGIN")  # keeps a running node from freeing pages before we measure
            [(version, application, pages, page, tables)] = reader.execute("""
                SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_user_version,
                pragma_application_id, pragma_page_count, pragma_page_size""")
            in_wal, size = size_of(self.wal), size_of(self.path)
        if tables and application != APPLICATION_ID:
            raise StartError(f"{self.path} is another program's database; move it away")
        # SQLite trusts the page count in the WAL, so a truncated file would fail only at a
        # checkpoint.
        if size + in_wal + _LOCK_PAGE < pages * page:
            raise self._truncated(size)
        return int(version)

    def create(self) -> None:
        with closing(self.start_draft()) as draft:
            draft.executescript(f"""
                PRAGMA page_size = {PAGE};
                PRAGMA auto_vacuum = INCREMENTAL;
                PRAGMA journal_mode = WAL;
            """)
        put_in_place(self.draft, self.path)

    def start_draft(self) -> sqlite3.Connection:
        """Opens a new, empty database under a temporary name, for the caller to fill and rename."""
        for leftover in (self.draft, self.beside("new-wal")):
            leftover.unlink(missing_ok=True)
        draft = connect(self.draft, "mode=rwc")
        draft.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = OFF")
        return draft

    def set_aside(self, why: str, when: float) -> Path | None:
        """Renames the store and its WAL out of the way. Returns the new path, or None if no store.

        The new name includes `when`. To finish after a kill, call this again with the same time.
        """
        aside = self.beside(f"{why}-{datetime.fromtimestamp(when, UTC):%Y%m%dT%H%M%S.%fZ}")
        with suppress(FileNotFoundError):
            self.path.rename(aside)
        if size_of(self.wal):
            self.wal.rename(f"{aside}-wal")
        for rest in (self.wal, self.shm):
            rest.unlink(missing_ok=True)
        sync(self.path.parent)
        return aside if aside.exists() else None

    def finish_restore(self) -> Path | None:
        """Puts `restored` in place, if there is one. Returns where the old store now is.

        That takes several renames. Every process that locks the folder calls this first, so a kill
        between the renames can't leave the new file with the old WAL, or the old file without it.
        """
        if not self.restored.exists():
            return None
        old = self.set_aside("replaced", self.restored.stat().st_mtime)
        put_in_place(self.restored, self.path)
        return old

    def inspect(self) -> sqlite3.Connection:
        """Opens a store that no node has open for reading, without creating any file beside it."""
        # Even a reader makes a WAL and its index, unless it is told that nothing will change.
        return self.reader() if self.wal.exists() else connect(self.path, "mode=ro&immutable=1")

    def writer(self) -> sqlite3.Connection:
        return connect(self.path, "mode=rw&vfs=unix-excl" if self.is_exclusive else "mode=rw")

    def reader(self) -> sqlite3.Connection:
        # With `unix-excl`, a read-only connection would take and drop locks of its own. Dropping
        # those would also drop the exclusive lock of this process.
        reader = self.writer() if self.is_exclusive else connect(self.path, "mode=ro")
        reader.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        reader.execute("PRAGMA query_only = true")
        return reader

    def _truncated(self, size: int) -> StartError:
        return StartError(f"{self.path} is damaged: it was cut to {size:,} bytes; {RESTORE}")


def migrate(writer: sqlite3.Connection, scripts: list[tuple[int, str]]) -> None:
    for version, script in scripts:
        writer.executescript(f"""
            BEGIN IMMEDIATE;
            {script}
            PRAGMA application_id = {APPLICATION_ID};
            PRAGMA user_version = {version};
            COMMIT;
        """)


def count_sessions(path: Path) -> int:
    """Counts the sessions in a store that no node has open, without changing it.

    Raises StartError if the store can't be read.
    """
    file = StoreFile(path)
    try:
        if not (found := file.read_format()):
            return 0
        check_format(found, str(path))
        table = "sessions" if found == 1 else SESSIONS.name
        # A session that has only deliveries waiting for it has no row yet.
        unborn = "" if found == 1 else "UNION SELECT key FROM deliveries"
        keys = f"SELECT key FROM {table} WHERE next_seq > first_seq {unborn}"
        with closing(file.inspect()) as reader:
            [(count,)] = reader.execute(f"SELECT count(*) FROM ({keys})")
    except (sqlite3.Error, OSError) as error:
        raise cannot_open(error, path) from None
    return int(count)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?{options}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


def check_library() -> None:
    if sqlite3.sqlite_version_info < _MINIMUM:
        raise StartError(
            f"the store needs SQLite {_MINIMUM[0]}.{_MINIMUM[1]} or later, and this Python has "
            f"{sqlite3.sqlite_version}. Use a Python that brings its own, such as the one from "
            "`uv python install` or from conda-forge, or set supervisor.store to a PostgreSQL URL."
        )
