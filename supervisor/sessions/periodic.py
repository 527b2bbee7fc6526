"""Background tasks that repeat, and a throttle for their writes."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from ..core.errors import Unavailable
from ..store.port import StoreError

_AFTER_FAILURE = 0.25  # seconds


class PeriodicTask:
    """Calls `step` in a loop.

    Each call returns the seconds until the next; `wake` ends that early.
    """

    def __init__(self, step: Callable[[], Awaitable[float]]) -> None:
        self._step = step
        self._woken = asyncio.Event()
        self._due_at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        self._woken.set()

    def wake_within(self, seconds: float) -> None:
        if (due_at := time.monotonic() + seconds) < self._due_at:
            self._cancel_timer()
            self._due_at = due_at
            self._timer = asyncio.get_running_loop().call_later(seconds, self.wake)

    async def run(self) -> None:
        try:
            while True:
                self._woken.clear()
                self._cancel_timer()
                try:
                    self.wake_within(await self._step())
                except Unavailable, StoreError:
                    self.wake_within(_AFTER_FAILURE)  # the committer logs store failures
                await self._woken.wait()
        finally:
            self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due_at = None, math.inf


async def throttled[T](write: Awaitable[T]) -> T:
    """Awaits a write and then sleeps for as long as it took.

    So a background task uses at most half of the writer's time.
    """
    began = time.monotonic()
    outcome = await write
    await asyncio.sleep(time.monotonic() - began)
    return outcome
