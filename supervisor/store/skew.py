"""Measures how far this machine's clock is from the store's."""

import time
from collections.abc import Callable

from ..core.clocks import StoreTime


def measure_skew(store_now: Callable[[], StoreTime]) -> float:
    """Returns the seconds by which this machine's clock is ahead of the store's.

    It takes the quicker of two readings, so that the time to connect does not count as skew.
    """

    def reading() -> tuple[float, float]:
        asked = time.monotonic()
        now = store_now()
        took = time.monotonic() - asked
        return took, time.time() - took / 2 - float(now)

    return min(reading(), reading())[1]
