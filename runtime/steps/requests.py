"""Tracks the replies that a pass awaits from the supervisor, and decides when the pass parks.

A call of a step or a wait is *busy* until it returns, except while it waits for a timer, a signal
or another run. When some call waits and none is busy, the pass sends `Idle` to the supervisor,
which answers with `Park` when it wants the process for other work. One of the waiting calls then
polls until all the handler's other tasks and threads are waiting too (branches.py). At that point
the pass is parked, and each of its waits raises `Parked`.

A call can be cancelled before its reply comes, like the loser of a race. That reply is dropped.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection

from .. import wire
from ..errors import Parked
from ..journal import Journal
from ..wakers import Waker

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25  # seconds between checks of the branches

#: Given the wakers of the waiting calls, returns whether all other branches are waiting too.
type AllWait = Callable[[Collection[Waker]], Awaitable[bool]]


class _Request:
    __slots__ = ("reply", "waker")

    def __init__(self, waker: Waker) -> None:
        self.waker = waker
        self.reply: wire.Reply | None = None


class Requests:
    """The outstanding requests of one pass. `take` and `wake_all` may be called from any thread."""

    def __init__(self, journal: Journal) -> None:
        # The names of the waits that were open when the pass parked.
        self.parked_for: list[str] = []
        self.is_cancelled = False
        self.on_park: Callable[[], None] = lambda: None
        self._journal = journal
        self._pending: dict[str, _Request] = {}
        self._abandoned: dict[str, int] = {}  # replies still to come for cancelled steps, by name
        self._matching = threading.Lock()  # held while a reply is matched with its request
        self._waits: dict[str, _Request] = {}
        self._busy = 0
        self._changes = 0  # counts the changes to `_busy`
        self._may_park = False

    @property
    def is_alone(self) -> bool:
        """Whether the calling step is the pass's only open call."""
        return self._busy == 1 and not self._waits

    def take(self, frame: wire.Reply | wire.Park) -> None:
        self._may_park = type(frame) is wire.Park
        if isinstance(frame, wire.Park):
            for request in list(self._waits.values())[:1]:
                request.waker.wake()
        elif found := self._match(frame):
            found.waker.wake()
        elif self._waits and not self._busy:
            # The supervisor takes each reply to end the idleness, so report that again.
            with self._journal.lock:
                self.count_busy(0)

    def wake_all(self) -> None:
        for request in list(self._pending.values()):
            request.waker.wake()

    def check(self) -> None:
        """Raises if the pass is parked or has ended."""
        if self._journal.is_parked:
            raise Parked
        self._journal.check_open()

    def count_busy(self, change: int) -> None:
        """Adjusts the number of busy calls, and reports `Idle`. Call it with the journal's lock."""
        self._busy += change
        self._changes += 1
        self._may_park = False
        if self._waits and not self._busy and self._journal.is_open:
            self._journal.report(wire.Idle(self._journal.slot))

    def send(self, waker: Waker, name: str, frame: wire.Recall | wire.Record | wire.Wait) -> None:
        """Sends a request. Call it with the journal's lock, then await `reply` or `end_of_wait`."""
        self._pending[name] = _Request(waker)
        self._journal.report(frame)

    async def reply(self, name: str) -> wire.Step | None:
        request = self._pending[name]
        try:
            while request.reply is None:
                if not self._journal.is_open:
                    raise asyncio.CancelledError
                await request.waker.wait()
        finally:
            with self._matching:
                del self._pending[name]
                if request.reply is None:
                    self._abandoned[name] = self._abandoned.get(name, 0) + 1
        return _step_in(request.reply)

    async def end_of_wait(self, name: str, all_wait: AllWait) -> wire.Step | None:
        request, journal, pause = self._pending[name], self._journal, _SHORTEST_PAUSE
        with journal.lock:
            self._waits[name] = request
            self.count_busy(-1)
        try:
            while request.reply is None or journal.is_parked:
                if self.is_cancelled or not journal.is_open:
                    raise asyncio.CancelledError
                if self._may_park:
                    await self._park_if(all_wait)
                self.check()
                await request.waker.wait(pause if self._may_park else None)
                pause = min(pause * 2, _LONGEST_PAUSE)
        finally:
            with journal.lock:
                del self._pending[name], self._waits[name]
                self.count_busy(+1)
        return _step_in(request.reply)

    def _match(self, reply: wire.Reply) -> _Request | None:
        """Gives the reply to its request, unless that was cancelled."""
        with self._matching:
            if self._abandoned.get(reply.name):
                self._abandoned[reply.name] -= 1
                return None
            if found := self._pending.get(reply.name):
                found.reply = reply
            return found

    async def _park_if(self, all_wait: AllWait) -> None:
        journal = self._journal
        with journal.lock:
            changes, waits = self._changes, list(self._waits.values())
        if not await all_wait([request.waker for request in waits]):
            return
        with journal.lock:
            has_moved = self._changes != changes or any(request.reply for request in waits)
            if not (has_moved or self._busy or self.is_cancelled or journal.is_parked):
                self.parked_for, journal.is_parked = list(self._waits), True
                self.on_park()
                self.wake_all()


def _step_in(reply: wire.Reply) -> wire.Step | None:
    if not reply.counts:
        raise asyncio.CancelledError
    return reply.step and wire.Step(*reply.step)
