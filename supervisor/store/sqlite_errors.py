"""Converts SQLite's errors to the port's error classes, and adds advice on what to do."""

import sqlite3
from pathlib import Path

from ..core.errors import StartError
from .failures import damaged
from .port import StoreError, StoreFull, StoreRefused

# A WAL that is left behind would be replayed into the restored file, and corrupt it.
RESTORE = "move it away with its -wal and -shm files, and restore it from a backup or start anew"
_ADVICE = {
    sqlite3.SQLITE_FULL: "free some disk space, or delete sessions",
    sqlite3.SQLITE_BUSY: "another process has locked the store's file; end that process",
    sqlite3.SQLITE_CANTOPEN: "check its permissions, free inodes and the limit on open files",
    sqlite3.SQLITE_CORRUPT: RESTORE,
    sqlite3.SQLITE_NOTADB: RESTORE,
}
# Our statements are fixed, so a plain SQLITE_ERROR means that a table or a column has gone.
_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
_REFUSAL = sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH
# SQLite reports a quota, or no room for the WAL's index, as an I/O error.
_NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR


def failure(error: Exception, path: Path) -> StoreError:
    code, remedy = _code(error), f"stop the node, {RESTORE}"
    if _is_bad_text(error):
        return damaged(f"{path} holds text that is not UTF-8", remedy)
    if code in _DAMAGE:
        return damaged(f"{path}: {error}", remedy)
    kind = StoreFull if code in _NO_ROOM else StoreRefused if code in _REFUSAL else StoreError
    return kind(f"SQLite: {error} ({_ADVICE[code]})" if code in _ADVICE else f"SQLite: {error}")


def cannot_open(error: Exception, path: Path) -> StartError:
    advice = _ADVICE.get(_code(error), "check its disk and permissions")
    return StartError(f"can't open {path}: {error}; {advice}")


def damage_in(error: Exception) -> str | None:
    """Describes the damage to the file, or returns None if the error does not mean damage."""
    if _is_bad_text(error):
        return "it holds text that is not UTF-8"
    return str(error) if _code(error) in _DAMAGE else None


def _is_bad_text(error: Exception) -> bool:
    """Whether stored text is invalid UTF-8. The message of that error quotes the stored value.

    Python's sqlite3 module raises it, so it has no SQLite error code.
    """
    return str(error).startswith("Could not decode")


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_IOERR) & 0xFF
