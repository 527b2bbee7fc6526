"""The supervisor's own log: text or JSON lines, on an output that may be slow or stuck."""

import contextlib
import itertools
import json
import logging
import os
import select
import threading
import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import msgspec

from supervisord_lite.runtime.wire import JsonLogLine

from ..core.clocks import NodeTime, rfc3339
from .text import printable

_BACKLOG = 2**21  # characters that may be queued; past this, lines are dropped and counted
_FLUSH_TIMEOUT = 2.0  # seconds


class _Entry(NamedTuple):
    number: int
    created: float
    level: str
    source: str | None  # the child process that wrote the text, or None for the supervisor
    text: str

    @property
    def size(self) -> int:
        return len(self.text) + 200


class Console(logging.Handler):
    """Formats and writes on a thread, so that neither can hold up the event loop.

    When the output can't keep up, the source with the most queued text loses its oldest lines. So a
    flood from one source costs the others nothing, and that source's latest lines still arrive.
    """

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._render = _as_json if as_json else _as_text
        self._waiting: dict[str | None, deque[_Entry]] = defaultdict(deque)
        self._sizes: Counter[str | None] = Counter()
        self._dropped: Counter[str | None] = Counter()
        self._numbers = itertools.count()
        self._closing = False
        self._change = threading.Condition()
        self._thread = threading.Thread(target=self._write_all, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        source, level = getattr(record, "source", None), record.levelname.lower()
        entry = _Entry(next(self._numbers), record.created, level, source, self.format(record))
        with self._change:
            self._waiting[source].append(entry)
            self._sizes[source] += entry.size
            while self._sizes.total() > _BACKLOG:
                [(largest, _)] = self._sizes.most_common(1)
                oldest = self._waiting[largest].popleft()
                self._sizes[largest] -= oldest.size
                self._dropped[largest] += oldest.text.count("\n") + 1
            self._change.notify()

    def close(self) -> None:
        with self._change:
            self._closing = True
            self._change.notify()
        self._thread.join(_FLUSH_TIMEOUT)
        super().close()

    def _take(self) -> list[_Entry]:
        """Waits for entries, and returns all of them in order. Returns [] once closed and empty."""
        with self._change:
            self._change.wait_for(lambda: self._waiting or self._closing)
            entries = sorted(itertools.chain(*self._waiting.values()))
            for source, count in self._dropped.items():
                text = f"{count} lines of {source or 'this log'} were left out here, to keep up"
                entries.insert(0, _Entry(0, time.time(), "warning", None, text))
            for record in (self._waiting, self._sizes, self._dropped):
                record.clear()
        return entries

    def _write_all(self) -> None:
        while entries := self._take():
            for entry in entries:
                data = memoryview(self._render(entry).encode(errors="backslashreplace"))
                with contextlib.suppress(OSError):
                    while data and select.select([], [1], []):
                        data = data[os.write(1, data) :]


def _as_json(entry: _Entry) -> str:
    when, source = rfc3339(NodeTime(entry.created)), entry.source or "supervisor"
    head = json.dumps({"time": when, "level": entry.level, "source": source})[:-1]
    messages = entry.text.split("\n") if entry.source else [entry.text]
    return "".join(
        (entry.source and _record_of_a_run(message, source))
        or f'{head}, "message": {json.dumps(message)}}}\n'
        for message in messages
    )


def _record_of_a_run(line: str, source: str) -> str | None:
    """Adds `source` to a run's log record that a worker wrote as JSON. None for any other line."""
    if line.startswith('{"time":"'):
        with contextlib.suppress(msgspec.DecodeError):
            record = msgspec.to_builtins(msgspec.json.decode(line, type=JsonLogLine))
            return json.dumps(record | {"source": source}) + "\n"
    return None


def _as_text(entry: _Entry) -> str:
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.created))
    prefix = f"{stamp} {entry.source} | " if entry.source else f"{stamp} {entry.level}: "
    # Add a line feed, so that a final CR is treated as part of a CRLF.
    text = printable(entry.text + "\n")[:-1]
    return prefix + text.replace("\n", "\n" + (prefix if entry.source else "    ")) + "\n"
