"""The loop that sleeps until the next tick of a set of schedules.

Ticks are by the wall clock, but the event loop's timers are monotonic: they don't follow a step of
the clock, and they stand still while the machine is suspended. So a long sleep wakes every few
seconds to compare the two clocks, and ends early if they have moved apart. That check reads neither
a file nor the store. With no schedules, the loop does not wake at all.
"""

import asyncio
import contextlib
import math
import time
from abc import ABC, abstractmethod

from ..config import Config
from ..core.records import Tick

# All are seconds.
_CHECK_CLOCKS_EVERY = 5.0
_SMALLEST_CLOCK_JUMP = 0.5
_SHORTEST_SLEEP = 0.002  # a timer may end a little early


class Timetable(ABC):
    def __init__(self) -> None:
        self._woken = asyncio.Event()

    @abstractmethod
    def configure(self, config: Config) -> None: ...

    @abstractmethod
    async def ticks(self) -> dict[str, Tick]:
        """Returns the state of each schedule, by name."""

    @abstractmethod
    async def _step(self) -> float:
        """Fires the ticks that are due, and returns the seconds until it must be called again."""

    async def run(self) -> None:
        while True:
            self._woken.clear()
            offset = _clock_offset()
            wake_at = max(await self._step(), _SHORTEST_SLEEP) + time.monotonic()
            while not self._woken.is_set() and abs(_clock_offset() - offset) < _SMALLEST_CLOCK_JUMP:
                if (left := wake_at - time.monotonic()) <= 0:
                    break
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(
                        None if left == math.inf else min(left, _CHECK_CLOCKS_EVERY)
                    ):
                        await self._woken.wait()


def _clock_offset() -> float:
    return time.time() - time.monotonic()
