"""Lets one coroutine do the waiting for both threads and asyncio tasks.

Code that waits is written as a coroutine that awaits a *waker*, which is an event that resets
itself after each wait. A task's waker suspends the task. A thread's waker blocks the thread and
never suspends, so `run_now` can run the same coroutine to its end without an event loop.
"""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, Protocol


class Waker(Protocol):
    def wake(self) -> None:
        """Ends the current wait, or the next one if nothing waits yet. Any thread may call it."""

    async def wait(self, timeout: float | None = None) -> None: ...


class ThreadWaker:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._unblocked = threading.Event()

    def wake(self) -> None:
        self.unblock()

    async def wait(self, timeout: float | None = None) -> None:
        self.sleep(timeout)

    def unblock(self) -> None:
        self._unblocked.set()

    def sleep(self, timeout: float | None) -> None:
        self._unblocked.wait(timeout)
        self._unblocked.clear()


class LoopWaker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self.future: asyncio.Future[None] = self._loop.create_future()

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            if threading.get_ident() == self._thread:
                self._resolve_future()
            else:
                self._loop.call_soon_threadsafe(self._resolve_future)

    async def wait(self, timeout: float | None = None) -> None:
        timer = None if timeout is None else self._loop.call_later(timeout, self._resolve_future)
        try:
            await self.future
        finally:
            self.future = self._loop.create_future()
            if timer:
                timer.cancel()

    def _resolve_future(self) -> None:
        if not self.future.done():
            self.future.set_result(None)


class WakerFactory(Protocol):
    def for_thread(self) -> ThreadWaker: ...

    def for_task(self) -> LoopWaker: ...


def run_now[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, without an event loop, and returns its result."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("a blocking call tried to suspend")
