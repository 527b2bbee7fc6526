"""The connections to a SQLite store, and whether their files are still in place."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .database import Values
from .sqlite_file import StoreFile

_FIXED_HEADER = 20  # bytes that say it is a database, its page size, and that it has a WAL
_COARSEST_FILE_TIMES = 2.0  # seconds; two changes this close may get the same timestamp

type Identity = tuple[int, int]


class OpenFile:
    def __init__(
        self, file: StoreFile, writer: sqlite3.Connection, now: Callable[[], float]
    ) -> None:
        """`writer` must already have read something, because that is what opens the WAL."""
        self.writer = writer
        self.is_closed = False
        # Held while the files are replaced, so that a new reader can't open a mix of old and new.
        self.opening = threading.Lock()
        self._file = file
        self._now = now
        self._readers: list[sqlite3.Connection] = []  # the idle read connections
        writer.create_function("now", 0, now)
        paths = (file.path, file.wal) if file.is_exclusive else (file.path, file.wal, file.shm)
        # An inode number identifies a file, since it can't be reused while the file is open.
        self._identities = {str(path): _identity(path.stat()) for path in paths}
        self._folder = str(file.path.parent)
        # The folder's identity and change time when all files were last found in place.
        self._checked_folder: tuple[int, ...] | None = None
        # Closing any descriptor of a file drops the process's locks on it, so close this one last.
        self._descriptor = os.open(file.path, os.O_RDONLY)
        self._header = os.pread(self._descriptor, _FIXED_HEADER, 0)

    def is_in_place(self) -> bool:
        """Whether the next start would find what is committed here. Every commit checks this."""
        try:
            return self._paths_are_unchanged() and not (self.is_closed or self.is_overwritten())
        except OSError:
            return False

    def _paths_are_unchanged(self) -> bool:
        """Whether each path still leads to the file that is open.

        The files themselves are checked only if their folder has changed. On Linux, reading the
        WAL's times makes the next write update them, which slows a commit.
        """
        folder = os.stat(self._folder)  # noqa: PTH116 (quicker)
        if (version := (*_identity(folder), folder.st_ctime_ns)) == self._checked_folder:
            return True
        is_settled = time.time() - folder.st_ctime > _COARSEST_FILE_TIMES
        if not all(map(self.has, map(Path, self._identities))):
            return False
        self._checked_folder = version if is_settled else None
        return True

    def is_overwritten(self) -> bool:
        """Whether the file was emptied, or a backup made by VACUUM INTO was copied over it."""
        with suppress(OSError):
            return os.pread(self._descriptor, _FIXED_HEADER, 0) != self._header
        return False

    def has(self, path: Path) -> bool:
        """Whether that name still leads to the file that is open."""
        with suppress(OSError):
            return _identity(path.stat()) == self._identities.get(str(path))
        return False

    def is_replaced(self, path: Path) -> bool:
        """Whether the path now leads to a different file that is not empty.

        An empty file is not worth keeping. The `sqlite3` command creates one if it is run on a path
        that is missing.
        """
        try:
            found = path.stat()  # only once, because an `rm -r` may still be under way
        except FileNotFoundError:
            return False
        return found.st_size > 0 and _identity(found) != self._identities[str(path)]

    def read(self, sql: str, rows: Values) -> list[Any] | None:
        """Runs a query on a read connection.

        Returns None if the files are not in place, since the data that it read could still be lost.
        """
        reader = None
        try:
            if not (reader := self._take_reader()):
                return None
            found = fetch(reader, sql, rows)
        except sqlite3.Error:
            if self.is_in_place():
                raise
            return None
        finally:
            if reader:
                self._readers.append(reader)
            if self.is_closed:
                self._close_readers()
        return found if self.is_in_place() else None

    def close(self) -> None:
        self.is_closed = True
        self._close_readers()
        self.writer.close()
        os.close(self._descriptor)

    def abandon(self) -> None:
        """Closes the connections without a checkpoint.

        A normal close would delete the WAL by its path, which may belong to another file by now.
        """
        self.writer.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        self.close()

    def _take_reader(self) -> sqlite3.Connection | None:
        with suppress(IndexError):
            return self._readers.pop()
        with self.opening:
            if self.is_closed or not self.is_in_place():
                return None
            reader = self._file.reader()
            reader.create_function("now", 0, self._now)
            try:
                # Reading `user_version` opens the WAL.
                reader.executescript("PRAGMA cache_size = -512; PRAGMA user_version")
            except sqlite3.Error:
                reader.close()
                raise
            return reader

    def _close_readers(self) -> None:
        with suppress(IndexError):
            while True:
                self._readers.pop().close()


def fetch(connection: sqlite3.Connection, sql: str, rows: Values) -> list[Any]:
    found: list[Any] = []
    for row in rows:
        found += connection.execute(sql, row)
    return found


def _identity(found: os.stat_result) -> Identity:
    return found.st_dev, found.st_ino
