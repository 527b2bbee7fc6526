"""Captures a child's output: to a rotated file, to the supervisor's log, and its last words."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path

from ..config.schema import Logs

log = logging.getLogger("supervisord_lite")
_output_log = logging.getLogger("supervisord_lite.output")

_READ = 2**16
_LAST_WORDS = 4000
_UNFINISHED_LINE = 0.2  # seconds that the start of a line waits for its end


def echo(source: str, lines: bytes) -> None:
    if _output_log.isEnabledFor(logging.INFO):
        _output_log.info("%s", lines[:-1].decode(errors="replace"), extra={"source": source})


class LogFile:
    """NAME.log, and before it NAME.log.1 and so on. A failing disk loses lines and nothing else."""

    def __init__(self, path: Path, config: Logs) -> None:
        self._path = path
        self._config = config
        self._failing = False

    def write(self, lines: bytes) -> None:
        try:
            while lines:
                lines = self._append(lines)
                if lines:
                    self._rotate()
        except OSError as error:
            if not self._failing:
                log.error("can't write to %s: %s", self._path, error.strerror)
            self._failing = True
        else:
            self._failing = False

    def _append(self, lines: bytes) -> bytes:
        """Writes the lines that fit, and returns the rest."""
        with self._path.open("ab") as file:
            room = max(self._config.max_size - file.tell(), 0)
            fit = lines.rfind(b"\n", 0, room) + 1 or (0 if file.tell() else room)
            file.write(lines[:fit])
        return lines[fit:]

    def _rotate(self) -> None:
        names = [self._path, *(Path(f"{self._path}.{n + 1}") for n in range(self._config.backups))]
        names[-1].unlink(missing_ok=True)
        for newer, older in reversed(list(itertools.pairwise(names))):
            with contextlib.suppress(FileNotFoundError):
                newer.rename(older)


class Capture:
    """Reads the pipe behind one child's stdout and stderr, and passes it on in whole lines."""

    def __init__(self, fd: int, hear: Callable[[bytes], None]) -> None:
        self._fd = fd
        self._hear = hear
        self._unfinished = b""
        self._last = b""
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._read)

    def close(self) -> str:
        """Takes what is left in the pipe, and returns the last words."""
        for _ in range(64):  # a descendant that escaped may write for ever
            if not self._read():
                break
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        self._finish_line()
        return self._last.decode(errors="replace")

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, _READ)
        except BlockingIOError:
            return False
        if not data:
            self._loop.remove_reader(self._fd)
            return False
        data = self._unfinished + data
        end = data.rfind(b"\n") + 1
        self._unfinished = data[end:]
        if end:
            self._clear_timer()
            self._pass_on(data[:end])
        if len(self._unfinished) >= _READ:
            self._finish_line()
        elif self._unfinished and not self._timer:
            self._timer = self._loop.call_later(_UNFINISHED_LINE, self._finish_line)
        return True

    def _finish_line(self) -> None:
        self._clear_timer()
        if self._unfinished:
            self._pass_on(self._unfinished + b"\n")
            self._unfinished = b""

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _pass_on(self, lines: bytes) -> None:
        self._last = (self._last + lines[-_LAST_WORDS:])[-_LAST_WORDS:]
        self._hear(lines)
