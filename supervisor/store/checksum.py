"""The checksum of a backup. SQLite checks a file's structure, but not the bytes of its values.

The checksum is a SHA-256 of all the file's other bytes, and is the only row of a table of its own.
So a backup stays an ordinary SQLite file, and dropping that table turns the check off. SQLite puts
a table's first row at the very end of its page, which is where the checksum is written and read.
"""

import hashlib
import os
import sqlite3
from pathlib import Path
from typing import BinaryIO

from .transfer import Progress

TABLE = "checksum"
_SIZE = hashlib.sha256().digest_size
_BLOCK = 2**20
_MODE_OFFSET, _WAL_MODE = 18, b"\2\2"  # in SQLite's header


def add_placeholder(writer: sqlite3.Connection) -> int:
    """Creates the checksum's table with a row of zeros. Returns that row's offset in the file."""
    remove(writer)
    writer.executescript(
        f"CREATE TABLE {TABLE} (sha256 BLOB); INSERT INTO {TABLE} VALUES (zeroblob({_SIZE}))"
    )
    offset = offset_in(writer)
    assert offset is not None
    return offset


def remove(writer: sqlite3.Connection) -> None:
    writer.execute(f"DROP TABLE IF EXISTS {TABLE}")


def offset_in(connection: sqlite3.Connection) -> int | None:
    """Returns the checksum's offset in the database file, or None if it has no checksum."""
    query = "SELECT rootpage * page_size FROM sqlite_schema, pragma_page_size WHERE name = ?"
    page_end = connection.execute(query, [TABLE]).fetchone()
    return page_end[0] - _SIZE if page_end else None


def write(path: Path, offset: int, progress: Progress) -> None:
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), _digest(file, offset, progress), offset)


def has_changed(path: Path, offset: int, progress: Progress) -> bool:
    with path.open("rb") as file:
        if os.pread(file.fileno(), len(_WAL_MODE), _MODE_OFFSET) == _WAL_MODE:
            return False  # a node has used the file as its store, so it is no longer a backup
        return os.pread(file.fileno(), _SIZE, offset) != _digest(file, offset, progress)


def _digest(file: BinaryIO, offset: int, progress: Progress) -> bytes:
    digest, size = hashlib.sha256(), os.fstat(file.fileno()).st_size
    progress.begin("Checksum", size)
    for start, end in (0, offset), (offset + _SIZE, size):
        for at in range(start, end, _BLOCK):
            digest.update(os.pread(file.fileno(), min(_BLOCK, end - at), at))
            progress.done = at
    return digest.digest()
