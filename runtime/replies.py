"""Reads the pipe on which the supervisor replies to steps and waits.

A dedicated reader thread would double the time of a quick step, so whoever waits for a reply reads
the pipe. An event loop watches the pipe itself. Threads use the leader/followers pattern: one
waiting thread is the *reader*, which blocks on the pipe and wakes the others as their replies come.
When its own wait ends, another waiting thread takes over.
"""

import asyncio
import contextlib
import math
import os
import select
import threading
import time
from collections.abc import Callable
from contextvars import Context
from weakref import WeakSet

from . import kernel, wire
from .exiting import or_exit
from .wakers import LoopWaker, ThreadWaker

_CHUNK = 2**16


class Replies:
    """A `WakerFactory` whose wakers read the reply pipe while they wait."""

    def __init__(self, fd: int, pass_on: Callable[[wire.Order], None]) -> None:
        self._fd = fd
        self._pass_on = pass_on
        self._decoder = wire.Decoder()
        self._decoding = threading.Lock()
        self._loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
        self._lock = threading.Lock()  # guards `_reader` and `_waiting`
        self._reader: _ReadingWaker | None = None
        self._waiting: set[_ReadingWaker] = set()
        self._interrupted, self._interrupt = os.pipe()  # to get the reader out of `select`
        for end in (fd, self._interrupted, self._interrupt):
            os.set_blocking(end, False)

    def for_thread(self) -> ThreadWaker:
        return _ReadingWaker(self)

    def for_task(self) -> LoopWaker:
        if (loop := asyncio.get_running_loop()) not in self._loops:
            self._loops.add(loop)
            # Use an empty context, or the loop would keep this run's context alive.
            Context().run(loop.add_reader, self._fd, self._read)
        return LoopWaker()

    def block(self, waker: _ReadingWaker, timeout: float | None) -> None:
        """Blocks until the waker is woken or the timeout has passed."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            while not waker.was_woken and (left := deadline - time.monotonic()) > 0:
                with self._lock:
                    self._reader = self._reader or waker
                    self._waiting.add(waker)
                if self._reader is not waker:
                    waker.sleep(None if timeout is None else left)
                elif not waker.was_woken:
                    self._await_pipe(None if timeout is None else left)
        finally:
            with self._lock:
                self._waiting.discard(waker)
                if self._reader in (waker, None):
                    self._reader = None
                    if successor := next(iter(self._waiting), None):
                        successor.unblock()

    def unblock(self, waker: _ReadingWaker) -> None:
        if self._reader is not waker:
            waker.unblock()
        elif waker.thread != threading.get_ident():
            with contextlib.suppress(BlockingIOError):
                os.write(self._interrupt, b".")

    def _await_pipe(self, timeout: float | None) -> None:
        ready, _, _ = select.select([self._fd, self._interrupted], [], [], timeout)
        if self._interrupted in ready:
            os.read(self._interrupted, _CHUNK)
        if self._fd in ready:
            self._read()

    def _read(self) -> None:
        # If a signal handler raises here, replies may have been lost, so the process exits.
        with self._decoding, or_exit():
            try:
                data = os.read(self._fd, _CHUNK)
            except BlockingIOError:  # an event loop or another thread has read the data first
                return
            if not data:
                kernel.die_now()  # the supervisor is gone
            for frame in self._decoder.feed(data):
                assert isinstance(frame, wire.Order)
                self._pass_on(frame)


class _ReadingWaker(ThreadWaker):
    def __init__(self, replies: Replies) -> None:
        super().__init__()
        self.was_woken = False
        self._replies = replies

    def wake(self) -> None:
        self.was_woken = True
        self._replies.unblock(self)

    async def wait(self, timeout: float | None = None) -> None:
        self._replies.block(self, timeout)
        self.was_woken = False
