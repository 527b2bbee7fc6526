"""A time limit that a program may ask to have extended."""

import asyncio
import time
from collections.abc import Callable


class Deadline:
    def __init__(self, seconds: float, expire: Callable[[], object]) -> None:
        self._due_at = time.monotonic() + seconds
        self._expire = expire
        self._timer = asyncio.get_running_loop().call_later(seconds, expire)

    def extend(self, seconds: float) -> None:
        """Moves the deadline to `seconds` from now, unless it is already later than that."""
        due_at = time.monotonic() + seconds
        if due_at > self._due_at and not self._timer.cancelled():
            self._timer.cancel()
            self._due_at = due_at
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def cancel(self) -> None:
        self._timer.cancel()
