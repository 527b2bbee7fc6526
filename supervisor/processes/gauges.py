"""Measures a process and its descendants."""

import contextlib
import time
from collections.abc import Collection
from typing import NamedTuple

lazy import psutil

from supervisord_lite.runtime import kernel

_SHORTEST_SPAN = 0.5  # seconds; CPU time is counted in ticks, so a shorter span would be noise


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
        """Returns the usage of the process and its `family`, or None if the process has gone.

        The CPU figure is the mean since an earlier reading.
        """
        if not (own := kernel.resources_of(self._pid)):
            return None
        everyone = [own, *filter(None, map(kernel.resources_of, set(family) - {self._pid}))]
        used = sum(one.cpu_seconds + one.children_seconds * bool(family) for one in everyone)
        rss = sum(one.rss_bytes for one in everyone)
        return Usage(self._percent(used), rss, kernel.count_descriptors(self._pid), own.threads)

    def _percent(self, used: float) -> float:
        now = time.monotonic()
        span = now - self._since
        # The total can fall when a daemonized descendant ends, because no member of the family
        # reaps it and inherits its CPU time.
        percent = round(100 * max(used - self._cpu_seconds, 0) / max(span, _SHORTEST_SPAN), 1)
        if span >= _SHORTEST_SPAN:
            self._since, self._cpu_seconds, self._cpu_percent = now, used, percent
        return percent if self._cpu_percent is None else self._cpu_percent


def resident_sizes(pids: Collection[int]) -> list[int]:
    return [found.rss_bytes for pid in pids if (found := kernel.resources_of(pid))]


def proportional_size(pids: Collection[int]) -> int:
    """Returns the processes' total memory (PSS), counting each shared page once. This is slow."""
    total = 0
    for pid in pids:
        # The process has gone, or we have run out of file descriptors.
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            try:
                total += process.memory_full_info().pss
            except psutil.AccessDenied, AttributeError:  # only Linux reports PSS
                total += process.memory_info().rss
    return total
