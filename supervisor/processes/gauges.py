"""Measures a process and its descendants."""

import contextlib
import time
from collections.abc import Collection
from typing import NamedTuple

lazy import psutil

from supervisord_lite.runtime import kernel

_SHORTEST_SPAN = 0.5  # CPU time comes in ticks, so a shorter span would be noise


class Usage(NamedTuple):
    """Memory and CPU include descendants. Descriptors and threads are the process's own."""

    cpu_percent: float
    rss_bytes: int
    open_files: int
    threads: int


class Gauge:
    def __init__(self, pid: int, *, running_already: bool = False) -> None:
        self._pid = pid
        self._since = time.monotonic()
        self._cpu_seconds = time.process_time() if running_already else 0.0
        self._cpu_percent: float | None = None

    def read(self, family: Collection[int] = ()) -> Usage | None:
        """None if the process has gone. CPU is the mean since an earlier reading."""
        if not (own := kernel.resources_of(self._pid)):
            return None
        everyone = [own, *filter(None, map(kernel.resources_of, set(family) - {self._pid}))]
        used = sum(one.cpu_seconds + one.children_seconds * bool(family) for one in everyone)
        rss = sum(one.rss_bytes for one in everyone)
        return Usage(self._percent(used), rss, kernel.count_descriptors(self._pid), own.threads)

    def _percent(self, used: float) -> float:
        now = time.monotonic()
        span = now - self._since
        # The sum falls when a daemon ends, as no member of the family is told of its time.
        percent = round(100 * max(used - self._cpu_seconds, 0) / max(span, _SHORTEST_SPAN), 1)
        if span >= _SHORTEST_SPAN:
            self._since, self._cpu_seconds, self._cpu_percent = now, used, percent
        return percent if self._cpu_percent is None else self._cpu_percent


def resident_sizes(pids: Collection[int]) -> list[int]:
    return [found.rss_bytes for pid in pids if (found := kernel.resources_of(pid))]


def proportional_size(pids: Collection[int]) -> int:
    """Their memory, with each page counted once however many share it. It is slow."""
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):  # it has gone, or no descriptor is left
            process = psutil.Process(pid)
            try:
                total += process.memory_full_info().pss
            except psutil.AccessDenied, AttributeError:  # only Linux has it
                total += process.memory_info().rss
    return total
