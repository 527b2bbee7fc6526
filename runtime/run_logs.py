"""Adds the session and run to a handler's log records, and copies what a run logs and prints.

The copies go to the supervisor on a pipe of their own, in writes that are small enough to be
atomic. So no lock is needed, a signal handler may print, and a line counts neither as an event nor
as a heartbeat.

A handler on the root logger would turn `logging.basicConfig` off, and a record factory would make
`extra={"session": ...}` an error. So two methods of `Logger` are wrapped instead, and the levels,
handlers and formats stay the program's own.
"""

import contextlib
import functools
import io
import logging
import os
import select
import sys
import time
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from msgspec import json

from . import wire
from .errors import encodable
from .serving import SERVING, Serving

_LONGEST = 8000  # characters of one line
_PIECE = select.PIPE_BUF - 128  # bytes of text in one write, leaving room for the other fields
_PLAIN = logging.Formatter()

#: The record that logging's handlers are writing at the moment.
_RECORD: ContextVar[logging.LogRecord | None] = ContextVar("record", default=None)


class PassLog:
    """Sends one pass's log lines to the supervisor. It is created when the pass first logs."""

    def __init__(self, pipe: _Pipe, slot: int) -> None:
        self._pipe = pipe
        self._slot = slot
        self._unfinished: dict[str, str] = {}  # each stream's last line, if it has no line feed yet

    def add(self, level: str, text: str) -> None:
        if len(text) > _LONGEST:
            half, left_out = _LONGEST // 2, len(text) - _LONGEST
            text = f"{text[:half]} [{left_out:,} characters were left out] {text[-half:]}"
        self._pipe.send(self._slot, level, text.encode(errors="backslashreplace"))

    def add_output(self, stream: str, text: str) -> None:
        """Splits printed text into lines. Of a line redrawn with CR, only the last form is kept."""
        text = self._unfinished.pop(stream, "") + text
        lines, _, rest = text.rpartition("\n")
        if lines:
            self.add(stream, "\n".join(map(_last_drawn, lines.split("\n"))))
        if len(rest := rest[rest.rfind("\r", 0, -1) + 1 :]) > _LONGEST:
            self.add(stream, rest)
        elif rest:
            self._unfinished[stream] = rest

    def finish(self) -> None:
        for stream in list(self._unfinished):
            self.add_output(stream, "\n")


class _Pipe:
    def __init__(self) -> None:
        self._fd: int | None = None
        os.register_at_fork(after_in_child=self._disconnect_in_fork)

    def connect(self, fd: int) -> None:
        self._fd = fd

    def log_of(self, serving: Serving) -> PassLog:
        log: PassLog = serving.log or PassLog(self, serving.slot)
        serving.log = log
        return log

    def send(self, slot: int, level: str, text: bytes) -> None:
        at = time.time()
        for start in range(0, len(text), _PIECE):
            end = start + _PIECE
            if self._fd is not None:
                piece = wire.LogPiece(slot, at, level, text[start:end], end < len(text))
                os.write(self._fd, wire.encode(piece))

    def _disconnect_in_fork(self) -> None:
        """Stops copying in a fork, or a pool's process would log for the run that started it."""
        self._fd = None


class _Stream(io.TextIOWrapper):
    """Replaces standard output or error, to label log records and copy what a run prints."""

    mode = "w"

    def __init__(self, name: str, fd: int, pipe: _Pipe, *, as_json: bool) -> None:
        unbuffered = name == "stderr" and getattr(sys.stderr, "write_through", False)
        buffer: Any = os.fdopen(fd, "wb", 0 if unbuffered else -1, closefd=False)
        super().__init__(
            buffer, errors="backslashreplace", line_buffering=True, write_through=unbuffered
        )
        self._name = name
        self._pipe = pipe
        self._labelled = _as_json if as_json else _as_text

    def write(self, text: str, /) -> int:
        if (serving := SERVING.get()) is None or not isinstance(text, str):
            return super().write(text)
        if record := _RECORD.get():
            # Add no label if the log format is JSON, or already shows the run.
            is_plain = text.endswith("\n") and text.strip() and not text.startswith('{"')
            wants_label = is_plain and serving.run not in text.replace(_message(record), "")
            super().write(self._labelled(text, record, serving) if wants_label else text)
            return len(text)
        if not serving.is_over:
            self._pipe.log_of(serving).add_output(self._name, text)
        return super().write(text)


@functools.cache  # a process forked from a template has already called this
def install(*, as_json: bool) -> _Pipe:
    """Installs the hooks, and returns the pipe. Call it before importing the application's code."""
    pipe = _Pipe()
    for name, number in (("stdout", 1), ("stderr", 2)):
        stream = _Stream(name, number, pipe, as_json=as_json)
        setattr(sys, name, stream)
        # Or a handler that wraps the old stream's buffer would close it.
        setattr(sys, f"__{name}__", stream)
    make_record, call_handlers = logging.Logger.makeRecord, logging.Logger.callHandlers

    def make_record_of_run(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record, serving = make_record(*args, **kwargs), SERVING.get()
        vars(record).setdefault("session", serving and serving.session)
        vars(record).setdefault("run", serving and serving.run)
        return record

    def call_handlers_and_copy(logger: logging.Logger, record: logging.LogRecord) -> None:
        if (serving := SERVING.get()) is None:
            return call_handlers(logger, record)
        with _RECORD.set(record):
            call_handlers(logger, record)
        # Format the record only now, since a filter may have changed it.
        if not serving.is_over and (text := _text_of(record)):
            pipe.log_of(serving).add(_level_of(record), text)
        return None

    logging.Logger.makeRecord = make_record_of_run  # type: ignore[method-assign]
    logging.Logger.callHandlers = call_handlers_and_copy  # type: ignore[method-assign,assignment]
    return pipe


def _text_of(record: logging.LogRecord) -> str:
    """Formats the record with its traceback. Returns "" if its arguments don't fit its message.

    The logging module has already reported that error.
    """
    with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError):
        return _PLAIN.format(record)
    return ""


def _message(record: logging.LogRecord) -> str:
    return getattr(record, "message", "")


def _level_of(record: logging.LogRecord) -> str:
    return encodable(str(record.levelname)).lower()[:20]


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


def _as_text(text: str, _: logging.LogRecord, serving: Serving) -> str:
    """Adds the label at the end of the first line, so that parsers of its start still work."""
    return text.replace("\n", f" [session={serving.session} run={serving.run}]\n", 1)


def _as_json(text: str, record: logging.LogRecord, serving: Serving) -> str:
    line = wire.JsonLogLine(
        datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
        _level_of(record),
        encodable(str(record.name)),
        serving.session,
        serving.run,
        encodable(text.removesuffix("\n")),
    )
    return json.encode(line).decode() + "\n"
