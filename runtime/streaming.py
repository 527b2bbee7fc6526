"""Consumes the generator of a handler or a step, with credit-based flow control.

With `slow_readers = "pace"`, the supervisor gives the pass *credit*: the total number of events
that it may log. Once that is used up, the generator is not advanced until more credit comes.
"""

import asyncio
import inspect
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from .journal import Journal
from .wakers import LoopWaker, ThreadWaker, Waker, run_now

type Take = Callable[[Any], object]

# Yield to the event loop after this many events, in case the generator never awaits.
_YIELD_EVERY = 64

_thread = threading.local()


class Streams:
    """Consumes the generators of one pass. `allow` may be called from any thread."""

    def __init__(self, journal: Journal, credit: int | None) -> None:
        self._journal = journal
        self._credit = sys.maxsize if credit is None else credit
        self._waiting: set[Waker] = set()

    def allow(self, events: int) -> None:
        """Raises the total number of events that the pass may log."""
        self._credit = max(self._credit, events)
        for waker in self._waiting.copy():
            waker.wake()

    def lift_limit(self) -> None:
        self.allow(sys.maxsize)

    async def wait_for_credit(self, new_waker: Callable[[], Waker]) -> None:
        """Waits until there is credit for the next event, even if that is the terminal event."""
        if self._journal.logged >= self._credit:
            self._waiting.add(waker := new_waker())
            try:
                while self._journal.logged >= self._credit:
                    await waker.wait()
            finally:
                self._waiting.discard(waker)

    def drain(self, stream: Iterator[Any], take: Take, check: Callable[[], None]) -> Any:
        """Passes each item to `take`, and returns the generator's return value.

        `check` is called after each item, and raises if the generator must stop.
        """
        journal, advance = self._journal, stream.__next__
        try:
            while True:
                take(advance())
                if journal.logged >= self._credit:
                    run_now(self.wait_for_credit(ThreadWaker))
                check()
        except StopIteration as end:
            return end.value
        finally:
            if close := getattr(stream, "close", None):
                close()

    async def drain_async(
        self, stream: AsyncIterator[Any], take: Take, check: Callable[[], None]
    ) -> None:
        journal = self._journal
        try:
            async for item in stream:
                take(item)
                if journal.logged >= self._credit:
                    await self.wait_for_credit(LoopWaker)
                elif not journal.logged % _YIELD_EVERY:
                    await asyncio.sleep(0)
                check()
        finally:
            if close := getattr(stream, "aclose", None):
                await close()


def is_async_output(output: object) -> bool:
    return inspect.iscoroutine(output) or isinstance(output, AsyncIterator)


def own_loop() -> asyncio.AbstractEventLoop:
    """Returns this thread's event loop, for async code in a sync handler.

    The loop is reused between runs, because async clients are bound to their loop.
    """
    if not hasattr(_thread, "loop"):
        _thread.loop = asyncio.new_event_loop()
    loop: asyncio.AbstractEventLoop = _thread.loop
    return loop
