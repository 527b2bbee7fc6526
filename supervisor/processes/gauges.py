"""Measures a process with psutil."""

import time
from typing import NamedTuple

import psutil

_SHORTEST_SPAN = 0.5  # CPU time comes in ticks, so a shorter span would be noise


class Usage(NamedTuple):
    cpu_percent: float
    rss_bytes: int
    open_files: int
    threads: int


class Gauge:
    def __init__(self, pid: int, *, running_already: bool = False) -> None:
        self._pid = pid
        self._process: psutil.Process | None = None  # made on first use, off the path of a restart
        self._since = time.monotonic()
        self._cpu_seconds = time.process_time() if running_already else 0.0
        self._cpu_percent: float | None = None

    def read(self) -> Usage | None:
        """None if the process has gone. CPU is the mean since an earlier reading."""
        try:
            process = self._process = self._process or psutil.Process(self._pid)
            with process.oneshot():
                cpu, rss = process.cpu_times(), process.memory_info().rss
                threads = process.num_threads()
            try:
                files = process.num_fds()
            except psutil.AccessDenied:
                files = 0
        except psutil.Error:
            return None
        now, used = time.monotonic(), cpu.user + cpu.system
        span = now - self._since
        percent = round(100 * (used - self._cpu_seconds) / max(span, _SHORTEST_SPAN), 1)
        if span >= _SHORTEST_SPAN:
            self._since, self._cpu_seconds, self._cpu_percent = now, used, percent
        return Usage(
            percent if self._cpu_percent is None else self._cpu_percent, rss, files, threads
        )


def total_rss(pids: list[int]) -> int:
    total = 0
    for pid in pids:
        try:
            total += psutil.Process(pid).memory_info().rss
        except psutil.Error:
            continue
    return total
