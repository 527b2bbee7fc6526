"""Saves a store whose files were deleted, moved or replaced while the node had them open.

A deleted file lives on for as long as it is open, so the node can still read all of the store. It
copies that, page by page, to a new file under the old name, and continues with that file. If
another file or another node has taken the name, the copy gets another name and the node stops.

A kill in the middle does no further harm. The copy is renamed only once it is whole. If the old WAL
is still beside it then, replaying the WAL only rewrites pages that the copy already has.
"""

import errno
import logging
import shutil
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from ..core.errors import StartError
from .disks import put_in_place
from .port import StoreError
from .reserve import Reserve
from .sqlite_file import PAGE, StoreFile
from .sqlite_open import OpenFile

log = logging.getLogger("supervisord_lite")

_TRIES = 5  # an `rm -r` that is still under way can undo the first tries
_PAUSE = 0.05  # seconds


class Rescue:
    def __init__(
        self,
        file: StoreFile,
        reserve: Reserve,
        repair_folder: Callable[[], None],
        reopen: Callable[[], OpenFile],
    ) -> None:
        self._file = file
        self._reserve = reserve
        self._repair_folder = repair_folder
        self._reopen = reopen
        self._stop_reason: str | None = None  # why the node must stop
        self._copy_is_in_place = False

    def write_back(self, old: OpenFile) -> OpenFile:
        """Copies the open store back to its path, and returns the reopened files.

        Raises StartError if the node must stop, and StoreError if a later try may work.

        `old` stays open until the new files are, since closing it is what would lose the store.
        """
        path, problem = self._file.path, None
        for _ in range(_TRIES):
            try:
                self._stop_reason = self._stop_reason or self._reason_to_stop(old)
                if self._stop_reason:
                    raise StartError(self._stop_reason)
                with old.opening:
                    new = self._replace(old)
            except (sqlite3.Error, OSError) as error:
                problem = error
            else:
                old.abandon()
                log.warning("a file of %s was deleted or moved; wrote it back whole", path)
                return new
        raise StoreError(
            f"a file of {path} was deleted or moved, and it can't be written back yet: {problem}. "
            "Fix that and keep the node running, because it has the only whole copy"
        )

    def _reason_to_stop(self, old: OpenFile) -> str | None:
        """Returns None if the store can be written back to its path.

        Otherwise it saves a copy under another name if it can, and returns a message that says what
        happened.
        """
        file = self._file
        if old.is_overwritten():
            with suppress(OSError):
                self._move_wal_away(old)
            return (
                f"{file.path} was emptied or overwritten while the node was running, and what it "
                "held is lost. Restore it from a backup while no node runs."
            )
        if problem := self._folder_problem():
            return f"{file.path} was deleted or moved, and {problem} {self._set_aside(old)}"
        names = (file.wal,) if self._copy_is_in_place else (file.path, file.wal)
        for path in names:
            if old.is_replaced(path):
                return f"{path} was replaced while the node was running. {self._set_aside(old)}"
        return None

    def _folder_problem(self) -> str | None:
        problem = None
        for _ in range(_TRIES):
            try:
                self._repair_folder()
            except StartError as error:
                problem = error.message
                time.sleep(_PAUSE)
            else:
                return None
        return problem

    def _replace(self, old: OpenFile) -> OpenFile:
        file = self._file
        self._reserve.release()  # it may be gone too, and the copy may need its room
        self._copy(old, file.path)
        self._copy_is_in_place = True  # so that a later try does not mistake it for a foreign file
        for stale in (file.wal, file.shm):
            stale.unlink(missing_ok=True)
        new = self._reopen()
        self._copy_is_in_place = False
        return new

    def _set_aside(self, old: OpenFile) -> str:
        file = self._file
        copy = file.beside(time.strftime("rescued-%Y%m%dT%H%M%SZ", time.gmtime()))
        try:
            old_wal = self._move_wal_away(old)
            self._copy(old, copy)
            old_wal.unlink(missing_ok=True)
        except (sqlite3.Error, OSError) as error:
            return f"This node's sessions could not be saved: {error}."
        return (
            f"This node's sessions were saved as {copy}. To go on with them, give that file to "
            "`supervisord-lite store restore --replace` while no node runs."
        )

    def _move_wal_away(self, old: OpenFile) -> Path:
        """Renames the old WAL, which the next start would replay into the other file."""
        file, moved = self._file, self._file.beside("old-wal")
        if old.has(file.wal):
            file.wal.rename(moved)
        if old.has(file.shm):
            file.shm.unlink()
        return moved

    def _copy(self, old: OpenFile, target: Path) -> None:
        file = self._file
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        [(pages,)] = old.writer.execute("PRAGMA page_count")
        if shutil.disk_usage(target.parent).free < pages * PAGE:
            raise OSError(errno.ENOSPC, f"it needs {pages * PAGE:,} bytes of free disk space")
        try:
            with closing(file.start_draft()) as draft:
                old.writer.backup(draft)
            put_in_place(file.draft, target)
        finally:
            file.draft.unlink(missing_ok=True)
