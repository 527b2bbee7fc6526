"""Disk space that is set aside, so that a full disk can still be cleaned up."""

import contextlib
import shutil
from pathlib import Path

from supervisord_lite.runtime.kernel import allocate

_LARGEST = 2**23


class Reserve:
    """A file that occupies the reserved space, and is deleted when the space is needed.

    Deleting rows from the store is itself a write, and needs room in the WAL.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = min(_LARGEST, shutil.disk_usage(path.parent).total // 4)
        self.held = False

    @property
    def free(self) -> int:
        """The number of free bytes on the file's disk."""
        return shutil.disk_usage(self._path.parent).free

    def take(self) -> bool:
        """Tries to create the file. Returns True if the reserve is now held.

        It is created only if that leaves some free space. Otherwise the next write would fail.
        """
        with contextlib.suppress(OSError):
            if self.free >= self.size * 9 // 8:
                with self._path.open("wb") as file:
                    allocate(file.fileno(), self.size)
                self.held = True
        return self.held

    def release(self) -> None:
        self.held = False
        with contextlib.suppress(OSError):
            self._path.unlink()
