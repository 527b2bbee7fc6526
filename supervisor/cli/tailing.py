"""`logs`: prints the end of log files, and follows them across rotations."""

import contextlib
import itertools
import os
import sys
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from ..config import find_state_dir, load
from ..core.errors import ConfigError, Error, NotFound
from ..folder import StateFolder
from .remote import ANSWER_TIMEOUT, call
from .text import printable


def log_files(config: Path, names: Iterable[str]) -> list[Path]:
    return list(dict.fromkeys(path for name in names for path in _files_of(config, name)))


def _files_of(config: Path, name: str) -> list[Path]:
    try:
        return list(map(Path, call(config, "log_files", timeout=ANSWER_TIMEOUT, name=name)))
    except Error as error:
        # The node may have stopped, and its log files are still worth reading.
        folder = StateFolder(find_state_dir(config))
        path = folder.log(name)
        if os.path.isfile(path):  # noqa: PTH113 (Path raises for a name that is too long)
            return [path]
        if error.reason == "no_supervisor":
            with contextlib.suppress(ConfigError, NotFound):
                return list(map(folder.log, load(config).named(name)))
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
        for number in itertools.count(1):
            if len(last) == count or not (older := _open(Path(f"{self._path}.{number}"))):
                break
            with older:
                last.extendleft(reversed(deque(older, count - len(last))))
        self._show(list(last))

    def show_new(self) -> None:
        for file in self._newer_files():
            if self._file:
                with self._file:
                    self._show(self._file.readlines())
            self._file = file
        if self._file:
            self._show(self._file.readlines())

    def _newer_files(self) -> list[BinaryIO]:
        """Opens the files that are newer than the one being read, and returns them oldest first.

        There may have been several rotations since the last poll.
        """
        newer: list[BinaryIO] = []
        while file := _open(Path(f"{self._path}.{len(newer)}") if newer else self._path):
            known = [self._file, *newer] if self._file else newer
            if any(os.path.sameopenfile(file.fileno(), other.fileno()) for other in known):
                file.close()
                break
            newer.append(file)
        return newer[::-1]

    def _show(self, lines: list[bytes]) -> None:
        if self._prefix:  # end every line, since another service's line may come next
            lines = [self._prefix + line.removesuffix(b"\n") + b"\n" for line in lines]
        data = b"".join(lines)
        if sys.stdout.isatty():
            data = printable(data.decode(errors="replace")).encode()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def _open(path: Path) -> BinaryIO | None:
    try:
        return path.open("rb")
    except FileNotFoundError:
        return None
