"""The attempts in a worker process, each in a numbered slot."""

import threading
from _thread import allocate_lock  # imported by name, since gevent patches the module

from . import wire
from .attempt import Attempt, Handler
from .baseline import Baseline
from .exiting import or_exit
from .replies import Replies
from .uplink import Uplink
from .values import EMPTY_STATE, Codec
from .work_queue import WorkQueue


class Slots:
    """Takes attempts from the work queue, and routes the supervisor's orders to them.

    An order that arrives before its attempt is kept until the attempt is taken.
    """

    baseline: Baseline  # set once the handler has loaded

    def __init__(self, work: WorkQueue, link: Uplink, replies: int, codec: Codec) -> None:
        self.work = work
        self._link = link
        self._replies = Replies(replies, self.pass_on)
        self._codec = codec
        self._lock = threading.Lock()
        self._active: dict[int, Attempt] = {}
        self._early_orders: dict[int, list[wire.Order]] = {}
        self._slot = 0
        self._latest: Attempt | None = None
        self._may_proceed = (
            allocate_lock()
        )  # used as a semaphore, which each Proceed frame releases
        self._may_proceed.acquire()

    def take(self) -> Attempt | None:
        """Waits for the next attempt. Returns None if the process is to quit."""
        if self._latest and self._latest.must_await_proceed:
            self._may_proceed.acquire()
        start = wire.decode(self.work.get())
        if not isinstance(start, wire.Start):
            return None
        state = start.state or (self._latest.state if self._latest else EMPTY_STATE)
        attempt = self._latest = Attempt(start, state, self._link, self._replies, self._codec)
        with self._lock:
            self._slot = start.slot
            self._active[start.slot] = attempt
            for frame in self._early_orders.pop(start.slot, ()):
                self._pass_on(frame)
        return attempt

    def run(self, attempt: Attempt, handler: Handler) -> None:
        with or_exit():
            context = self.baseline.context()  # stacks.py finds the context in this local variable
            context.run(attempt.run, handler)
            self._vacate(attempt)

    async def run_async(self, attempt: Attempt, handler: Handler) -> None:
        """Runs an async attempt. The calling task must have a context from `baseline.context()`."""
        with or_exit():
            await attempt.run_async(handler)
            self._vacate(attempt)

    def proceed(self) -> None:
        self._may_proceed.release()

    def pass_on(self, frame: wire.Order) -> None:
        with self._lock:
            self._pass_on(frame)

    def _pass_on(self, frame: wire.Order) -> None:
        if frame.slot > self._slot:
            self._early_orders.setdefault(frame.slot, []).append(frame)
        elif attempt := self._active.get(frame.slot):
            attempt.handle_order(frame)

    def _vacate(self, attempt: Attempt) -> None:
        with self._lock:
            del self._active[attempt.slot]
            if not self._active:
                self.baseline.restore()
