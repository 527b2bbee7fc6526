"""A run's log: its latest lines, and the number of older lines that were dropped."""

from typing import Self

from msgspec import Struct

from .clocks import NodeTime

_MOST_BYTES = 2**16
_OVERHEAD = 40  # bytes that a line counts for, besides its text


class LogLine(Struct, array_like=True, gc=False):
    at: NodeTime
    level: str  # a `logging` level name in lower case, or "stdout" or "stderr"
    text: bytes


class RunLog(Struct, array_like=True, gc=False):
    lines: list[LogLine] = []  # the oldest comes first
    size: int = 0
    dropped: int = 0

    def add(self, line: LogLine) -> None:
        self.lines.append(line)
        self.size += len(line.text) + _OVERHEAD
        while self.size > _MOST_BYTES and len(self.lines) > 1:
            self.size -= len(self.lines.pop(0).text) + _OVERHEAD
            self.dropped += 1

    def extend(self, later: Self) -> None:
        if later.dropped:  # drop our lines too, so that the kept lines have no gap
            self.dropped += len(self.lines) + later.dropped
            self.lines, self.size = [], 0
        for line in later.lines:
            self.add(line)
