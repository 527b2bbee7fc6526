"""The commands that wait for a commit, and which of them go in the next."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from .commands import Command, Forget, Stop, Sweep

_BATCH_BYTES = 2**23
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
    """A session's commands keep their order, also while another transaction has it locked."""

    def __init__(self) -> None:
        self.woken = asyncio.Event()
        self._queue: deque[Entry] = deque()
        self._parked: list[Entry] = []
        self._locked: set[str] = set()  # the sessions of those
        self._lockout = _SHORTEST_LOCKOUT
        self._timer: asyncio.TimerHandle | None = None
        self._retry_due = False
        self._linger: asyncio.TimerHandle | None = None

    def put(self, entry: Entry) -> None:
        self._queue.append(entry)
        if not entry.command.more_follows:
            self.woken.set()
        elif self._linger is None:
            self._linger = asyncio.get_running_loop().call_later(_LINGER, self.woken.set)

    def put_back(self, entries: list[Entry]) -> None:
        self._queue.extendleft(reversed(entries))
        self.woken.set()

    def take(self) -> tuple[list[Entry], int]:
        """The next batch, and its size in bytes."""
        if self._linger:
            self._linger.cancel()
            self._linger = None
        if self._retry_due:
            self.put_back(self._parked)
            self._parked, self._locked, self._timer, self._retry_due = [], set(), None, False
        queue, size = self._queue, 0
        entries: list[Entry] = []
        while queue and size < _BATCH_BYTES and len(entries) < _BATCH_COMMANDS:
            entry = queue.popleft()
            if self._locked and not self._locked.isdisjoint(entry.command.keys()):
                self._set_aside([entry])
            else:
                entries.append(entry)
                size += entry.size
        if queue:
            self.woken.set()
        return entries, size

    def take_freeing(self) -> list[Entry]:
        """Those that can make room on a full disk, where the rest would take them down too."""
        return self._take_if(lambda entry: type(entry.command) in (Stop, Forget, Sweep))

    def take_all_that_may_fail(self) -> list[Entry]:
        parked, self._parked = self._parked, [e for e in self._parked if not e.may_fail]
        return [e for e in parked if e.may_fail] + self._take_if(lambda entry: entry.may_fail)

    def park(self, deferred: list[Entry]) -> None:
        """Call it after each commit, with the entries whose sessions were locked."""
        self._set_aside(deferred)
        if not self._locked:
            self._lockout = _SHORTEST_LOCKOUT
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._lockout, self._retry)
            self._lockout = min(self._lockout * 1.5, _LONGEST_LOCKOUT)

    def _set_aside(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._parked.append(entry)
            self._locked.update(entry.command.keys())

    def _retry(self) -> None:
        """They go back with the next `take`: a commit that is under way may be parking more."""
        self._retry_due = True
        self.woken.set()

    def _take_if(self, wanted: Callable[[Entry], bool]) -> list[Entry]:
        taken = list(filter(wanted, self._queue))
        self._queue = deque(entry for entry in self._queue if not wanted(entry))
        return taken
