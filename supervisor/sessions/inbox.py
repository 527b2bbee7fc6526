"""The commands that wait for a commit, and which of them go in the next."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from .commands import Command, Forget, Stop, Sweep

_LARGE = 2**21  # bytes from which a command gets a commit of its own
_BATCH_BYTES = 2**22
_BATCH_COMMANDS = 2000
_LINGER = 0.003  # seconds that a command waits for those that are about to follow it
_SHORTEST_LOCKOUT = 0.002
_LONGEST_LOCKOUT = 0.05


class Entry(Struct, gc=False):
    command: Command
    size: int
    reply: Callable[[Any], object] | None
    may_fail: bool  # someone waits for it who can be told that the store is down


class Inbox:
    """A session's commands keep their order, while other sessions' pass one that is held up.

    It is held up while another transaction has it locked, and while a large command of its own is
    being committed.
    """

    def __init__(self) -> None:
        self.woken = asyncio.Event()
        self._queue: deque[Entry] = deque()
        self._parked: list[Entry] = []
        self._batch: list[Entry] = []  # these two are being committed
        self._large: list[Entry] = []
        self._locked: set[str] = set()  # the sessions of the parked and the large
        self._lockout = _SHORTEST_LOCKOUT
        self._timer: asyncio.TimerHandle | None = None
        self._retry_due = False
        self._linger: asyncio.TimerHandle | None = None

    @property
    def holds_large(self) -> bool:
        return bool(self._large)

    @property
    def under_way(self) -> list[Entry]:
        return self._batch + self._large

    def put(self, entry: Entry) -> None:
        self._queue.append(entry)
        if not entry.command.more_follows:
            self.woken.set()
        elif self._linger is None:
            self._linger = asyncio.get_running_loop().call_later(_LINGER, self.woken.set)

    def take(self, *, apart: bool) -> tuple[list[Entry], list[Entry]]:
        """The next batch and, if those are to go `apart`, at most one large entry."""
        if self._linger:
            self._linger.cancel()
            self._linger = None
        if self._retry_due:
            self._unpark()
        queue, size = self._queue, 0
        entries: list[Entry] = []
        large: list[Entry] = []
        while queue and size < _BATCH_BYTES and len(entries) < _BATCH_COMMANDS:
            entry = queue.popleft()
            if self._locked and not self._locked.isdisjoint(entry.command.keys()):
                self._park([entry])
            elif entry.size < _LARGE or not apart:
                entries.append(entry)
                size += entry.size
            elif self._large:
                self._park([entry])
            elif _sessions_of(entries).isdisjoint(entry.command.keys()):
                self._large = large = [entry]
                self._locked.update(entry.command.keys())
            else:
                self._park([entry])
                self._retry()
        if queue:
            self.woken.set()
        self._batch = entries
        return entries, large

    def take_freeing(self) -> list[Entry]:
        """Those that can make room on a full disk, where the rest would take them down too."""
        self._batch = self._take_if(lambda entry: type(entry.command) in (Stop, Forget, Sweep))
        return self._batch

    def take_all_that_may_fail(self) -> list[Entry]:
        parked, self._parked = self._parked, [e for e in self._parked if not e.may_fail]
        return [e for e in parked if e.may_fail] + self._take_if(lambda entry: entry.may_fail)

    def committed(self, taken: list[Entry], deferred: list[Entry]) -> None:
        """`deferred` are those whose sessions were locked by another."""
        if taken is self._large and not deferred:
            self._retry()
        self._come_back(taken, deferred)
        if not self._locked:
            self._lockout = _SHORTEST_LOCKOUT
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._lockout, self._retry)
            self._lockout = min(self._lockout * 1.5, _LONGEST_LOCKOUT)

    def failed(self, taken: list[Entry]) -> None:
        """What is still in the list is first in the next batch."""
        self._come_back(taken, taken)
        self._retry()

    def _come_back(self, taken: list[Entry], again: list[Entry]) -> None:
        if taken is self._large:
            self._large = []
        else:
            self._batch = []
        if again:
            self._parked[:0] = again  # what is parked of their sessions came after them
            self._locked |= _sessions_of(again)

    def _park(self, entries: list[Entry]) -> None:
        self._parked += entries
        self._locked |= _sessions_of(entries)

    def _retry(self) -> None:
        """They go back with the next `take`: a commit that is under way may be parking more."""
        self._retry_due = True
        self.woken.set()

    def _unpark(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._queue.extendleft(reversed(self._parked))
        self._parked, self._timer, self._retry_due = [], None, False
        self._locked = _sessions_of(self._large)

    def _take_if(self, wanted: Callable[[Entry], bool]) -> list[Entry]:
        taken = list(filter(wanted, self._queue))
        self._queue = deque(entry for entry in self._queue if not wanted(entry))
        return taken


def _sessions_of(entries: list[Entry]) -> set[str]:
    return {key for entry in entries for key in entry.command.keys()}  # noqa: SIM118
