"""Notices that a program has stopped giving signs of life."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from ..core.units import show_duration

type Probe = Callable[[float], Awaitable[bool]]


class Watchdog:
    """Calls `expire` if a whole period passes with no call to `feed`.

    A successful `probe`, which is called with a timeout, also feeds the watchdog.
    """

    def __init__(
        self, period: float | None, probe: Probe | None, expire: Callable[[str], None]
    ) -> None:
        self._period = period
        self._probe = probe
        self._expire = expire
        self._due_at = 0.0
        self.is_started = False
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self.cancel()
        self.is_started, self._due_at = True, 0
        if self._period:
            self.feed()
            self._task = asyncio.create_task(self._watch(self._period))

    def set_period(self, seconds: float) -> None:
        """Changes the period. A period of 0 turns the watchdog off."""
        self._period = seconds
        if self.is_started:
            self.start()

    def feed(self) -> None:
        self.extend(self._period or 0)

    def extend(self, seconds: float) -> None:
        self._due_at = max(self._due_at, time.monotonic() + seconds)

    def cancel(self) -> None:
        self.is_started = False
        if self._task:
            self._task.cancel()

    async def _watch(self, period: float) -> None:
        while time.monotonic() <= self._due_at:
            slept_at = time.monotonic()
            await asyncio.sleep(period / 4)
            we_were_held_up = time.monotonic() - slept_at > period / 2
            if we_were_held_up or (self._probe and await self._probe(period / 2)):
                self.feed()
        self._expire(f"it gave no sign of life for {show_duration(period)}")
