"""Captures a child's output, writes it to a rotated log file, and keeps its last lines."""

import asyncio
import codecs
import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from ..config.schema import Logs
from ..core.errors import StartError

log = logging.getLogger("supervisord_lite")
_output_log = logging.getLogger("supervisord_lite.output")

_READ = 2**16
_LONGEST_LINE = 2**20  # the most bytes that are buffered while waiting for a line's end
_TAIL_LENGTH = 4000  # characters that are kept for the child's `Exit`
_UNFINISHED_LINE = 0.2  # seconds for which an unfinished line is buffered
# Terminal escape sequences: colours and cursor movements, titles and links, and character sets.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")


def echo(source: str, text: str) -> None:
    if _output_log.isEnabledFor(logging.INFO):
        _output_log.info("%s", text.removesuffix("\n"), extra={"source": source})


class Screen:
    """Turns output into the lines that a person would see on a terminal."""

    def __init__(self) -> None:
        self._unfinished = ""

    def show(self, text: str) -> str:
        """Returns the text without escape sequences, and with plain line feeds.

        If the previous call ended in the middle of a line, that line is repeated from its start.
        """
        text = self._unfinished + text
        self._unfinished = text[text.rfind("\n") + 1 :][-_LONGEST_LINE:]
        return _ESCAPE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")


class LogFile:
    """A service's log: NAME.log, with older output rotated to NAME.log.1 and so on.

    If the disk fails, output is lost but nothing is raised.
    """

    def __init__(self, path: Path, config: Logs, repair_folder: Callable[[], None]) -> None:
        self._path = path
        self._config = config
        self._repair_folder = repair_folder
        self._failing = False
        self._last_writer = 0

    def write(self, data: bytes, writer: int) -> None:
        """Appends the data unchanged. `writer` identifies the process that it came from.

        If another process left its last line unfinished, a line feed is written first.
        """
        try:
            try:
                self._write(data, writer)
            except FileNotFoundError:
                self._repair_folder()
                self._write(data, writer)
        except (OSError, StartError) as error:
            if not self._failing:
                log.error("can't write to %s: %s", self._path, error)
            self._failing = True
        else:
            self._failing = False

    def _write(self, data: bytes, writer: int) -> None:
        while data := self._append(data, writer):
            self._rotate()

    def _append(self, data: bytes, writer: int) -> bytes:
        """Writes the lines that fit, and returns the rest."""
        with self._path.open("a+b") as file:
            size = file.tell()
            if writer != self._last_writer and size:
                size += file.write(b"" if os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n")
            self._last_writer = writer
            fit = room = max(self._config.max_size - size, 0)
            if len(data) > room:
                fit = data.rfind(b"\n", 0, room) + 1 or (0 if size else room)
            file.write(data[:fit])
        return data[fit:]

    def _rotate(self) -> None:
        names = [self._path, *(Path(f"{self._path}.{n + 1}") for n in range(self._config.backups))]
        names[-1].unlink(missing_ok=True)
        for newer, older in reversed(list(itertools.pairwise(names))):
            with contextlib.suppress(FileNotFoundError):
                newer.rename(older)


def read_end(path: Path, size: int) -> tuple[str, bool]:
    """Returns a log's last `size` bytes as plain text, and whether that is the whole log."""
    data = b""
    for number in itertools.count():
        try:
            with (Path(f"{path}.{number}") if number else path).open("rb") as file:
                wanted = size + 1 - len(data)  # one extra byte shows whether a line starts there
                file.seek(max(file.seek(0, os.SEEK_END) - wanted, 0))
                data = file.read(wanted) + data
        except FileNotFoundError:
            if number:
                break
        if len(data) > size:
            break
    if not (is_whole := len(data) <= size):
        data = data.partition(b"\n")[2] or data[1:]
    return Screen().show(data.decode(errors="replace")), is_whole


class Capture:
    """Reads the pipe behind one child's stdout and stderr.

    `on_output` is called with whole lines, as bytes and as text. An unfinished line is passed on
    too if it is very long, or if its end does not arrive soon.
    """

    def __init__(self, fd: int, on_output: Callable[[bytes, str], None]) -> None:
        self._fd = fd
        self._on_output = on_output
        self._unfinished = bytearray()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._last = ""
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._read)

    def close(self) -> str:
        """Drains and closes the pipe, and returns the last few thousand characters of output."""
        for _ in range(64):  # a descendant that escaped may write for ever
            if not self._read():
                break
        self._loop.remove_reader(self._fd)
        os.close(self._fd)
        self._flush()
        return self._last

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, _READ)
        except BlockingIOError:
            return False
        if not data:
            self._loop.remove_reader(self._fd)
            return False
        end = data.rfind(b"\n") + 1
        if end:
            self._unfinished += data[:end]
            self._flush()
        self._unfinished += data[end:]
        if len(self._unfinished) >= _LONGEST_LINE:
            self._flush()
        elif self._unfinished and not self._timer:
            self._timer = self._loop.call_later(_UNFINISHED_LINE, self._flush)
        return True

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        data, self._unfinished, self._timer = bytes(self._unfinished), bytearray(), None
        if data:
            text = self._decoder.decode(data)
            self._last = (self._last + text[-_TAIL_LENGTH:])[-_TAIL_LENGTH:]
            self._on_output(data, text)
