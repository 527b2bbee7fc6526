"""The supervisor's own log: text or JSON lines, on an output that may be slow or stuck."""

import contextlib
import json
import logging
import os
import select
import threading
import time
from queue import SimpleQueue

from ..core.clocks import NodeTime, rfc3339
from .text import printable

_BACKLOG = 2**22  # characters that may wait, past which lines are dropped and counted


class Console(logging.Handler):
    """Formats and writes on a thread, so that neither can hold up the event loop."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._queue: SimpleQueue[tuple[logging.LogRecord, str] | None] = SimpleQueue()
        self._queued = self._written = self._dropped = 0
        self._thread = threading.Thread(target=self._write_all, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        # Children's output is in their files too, so it gives way first.
        if self._queued - self._written > _BACKLOG / (8 if hasattr(record, "source") else 1):
            self._dropped += text.count("\n") + 1
            return
        if self._dropped:
            notice = logging.makeLogRecord({"levelname": "WARNING"})
            self._put(notice, f"{self._dropped} lines were left out here, to keep up")
            self._dropped = 0
        self._put(record, text)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(1)
        super().close()

    def _put(self, record: logging.LogRecord, text: str) -> None:
        self._queued += len(text) + 500
        self._queue.put((record, text))

    def _write_all(self) -> None:
        while item := self._queue.get():
            data = self._lines(*item).encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data and select.select([], [1], []):
                    data = data[os.write(1, data) :]
            self._written += len(item[1]) + 500

    def _lines(self, record: logging.LogRecord, text: str) -> str:
        source = getattr(record, "source", None)
        if self._as_json:
            time_field = rfc3339(NodeTime(record.created))
            entry = {
                "time": time_field,
                "level": record.levelname.lower(),
                "source": source or "supervisor",
            }
            messages = text.split("\n") if source else [text]
            return "".join(json.dumps(entry | {"message": message}) + "\n" for message in messages)
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        prefix = f"{stamp} {source} | " if source else f"{stamp} {record.levelname.lower()}: "
        return (
            prefix
            + printable(text + "\n")[:-1].replace("\n", f"\n{prefix if source else '    '}")
            + "\n"
        )
