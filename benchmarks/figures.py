"""A benchmark is a function that yields figures."""

import statistics
import time
from typing import NamedTuple

BENCHMARKS = {}


class Figure(NamedTuple):
    work: str
    unit: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    target: float | None = None  # for the advantage
    lower_is_better: bool = False

    @property
    def advantage(self):
        """How many times better than the peer."""
        if self.theirs is None:
            return None
        return (
            self.theirs / max(self.ours, 1e-9) if self.lower_is_better else self.ours / self.theirs
        )


def cost(*fields):
    return Figure(*fields, lower_is_better=True)


def benchmark(function):
    BENCHMARKS[function.__name__] = function
    return function


def median_of(times, measure):
    return statistics.median(measure() for _ in range(times))


def medians(times, measure):
    """Of each figure that it gives. Sides that are measured in turns share the machine's drift."""
    return map(statistics.median, zip(*(measure() for _ in range(times)), strict=True))


def timed(action, *args):
    """The milliseconds that it took, and what it returned."""
    began = time.perf_counter()
    result = action(*args)
    return (time.perf_counter() - began) * 1000, result


def milliseconds(action):
    return timed(action)[0]
