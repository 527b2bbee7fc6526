"""`logs`: prints the end of log files, and follows them across rotations."""

import os
import sys
import time
from collections import deque
from pathlib import Path
from typing import BinaryIO

from ..config import find_state_dir
from ..core.errors import Error
from ..folder import StateFolder
from .remote import call
from .text import printable


def log_files(config: Path, name: str) -> list[Path]:
    try:
        return list(map(Path, call(config, "log_files", name=name)))
    except Error:
        # The last words of a node that has stopped are worth reading too.
        if (path := StateFolder(find_state_dir(config)).log(name)).is_file():
            return [path]
        raise


def tail(paths: list[Path], lines: int, follow: bool) -> None:
    logs = [_Log(path, f"{path.stem} | " if len(paths) > 1 else "") for path in paths]
    for log in logs:
        log.show_last(lines)
    while follow:
        time.sleep(0.1)
        for log in logs:
            log.show_new()


class _Log:
    def __init__(self, path: Path, prefix: str) -> None:
        self._path = path
        self._prefix = prefix.encode()
        self._file: BinaryIO | None = None

    def show_last(self, count: int) -> None:
        self._file = _open(self._path)
        last = deque(self._file or (), count)
        if len(last) < count and (older := _open(Path(f"{self._path}.1"))):
            with older:
                last.extendleft(reversed(deque(older, count - len(last))))
        self._show(list(last))

    def show_new(self) -> None:
        current = _open(self._path)
        if self._file:
            self._show(self._file.readlines())
        if current and self._file and os.path.sameopenfile(current.fileno(), self._file.fileno()):
            current.close()
        elif current:
            if self._file:
                self._file.close()
            self._file = current
            self._show(current.readlines())

    def _show(self, lines: list[bytes]) -> None:
        data = b"".join(self._prefix + line for line in lines)
        if sys.stdout.isatty():
            data = printable(data.decode(errors="replace")).encode()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def _open(path: Path) -> BinaryIO | None:
    try:
        return path.open("rb")
    except FileNotFoundError:
        return None
