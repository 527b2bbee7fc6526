"""The commands that wait for a commit, and which of them go in the next.

A session's commands keep their order. They are *held* while another transaction has the session
locked, and while a large command for that session is being committed. Other sessions' commands go
ahead of held ones.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ...core.errors import Unavailable, stopping
from ..rules.commands import Command

_LARGE = 2**21  # bytes from which a command gets a commit of its own
_BATCH_BYTES = 2**22
_BATCH_COMMANDS = 2000
_WORTH_A_COMMIT = 2**15  # bytes of gathered events that start a commit at once
_SHORTEST_HOLD = 0.002  # seconds
_LONGEST_HOLD = 0.05

type Reply = Callable[[Any], object]


class Entry(Struct, gc=False):
    command: Command
    size: int
    reply: Reply | None
    may_fail: bool  # True if a store failure is reported to its sender; False if it is retried


class CommitQueue:
    """The queue of commands.

    Any part of the node may add to it; only the committer takes from it.
    """

    def __init__(self) -> None:
        self.woken = asyncio.Event()
        self.search: set[str] = set()  # workers that may have sessions to claim
        self.commit_seconds = 0.0  # a moving average of how long a commit takes
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Entry] = deque()
        self._held: list[Entry] = []
        self._batch: list[Entry] = []  # the batch that is being committed
        self._large: list[Entry] = []  # the large entry that is being committed, if any
        self._blocked: set[str] = set()  # the sessions of the entries in `_held` and `_large`
        self._hold = _SHORTEST_HOLD
        self._timer: asyncio.TimerHandle | None = None
        self._gathered: int | None = None  # bytes of events gathered; None when not gathering
        self._retry_due = False
        self._closed = False

    def submit(self, command: Command, reply: Reply | None = None) -> None:
        """Queues a command that is retried until it commits, however long the store is down.

        The queue has no limit, so the caller must bound what it submits.
        """
        self.put(Entry(command, command.size(), reply, False))

    def offer(self, command: Command, reply: Reply) -> None:
        """Queues a command that may fail. `reply` gets its outcome, or an Unavailable error."""
        if self._closed:
            self._loop.call_soon(reply, stopping())
        else:
            self.put(Entry(command, command.size(), reply, True))

    async def ask(self, command: Command) -> Any:
        """Commits the command and returns its outcome, or raises Unavailable."""
        future = self._loop.create_future()
        self.offer(command, lambda outcome: resolve(future, outcome))
        return await future

    def look_for_work(self, workers: Iterable[str] = ()) -> None:
        """Wakes the committer to claim sessions.

        Call it when these workers may have new work, or when this node has room for more.
        """
        self.search.update(workers)
        if self.search:
            self.woken.set()

    async def drain(self) -> None:
        """Waits until all queued commands have committed, except those of locked sessions."""
        quiet = 0
        while quiet < 2:  # the second commit releases whatever the first has claimed
            await self.ask(Command())
            quiet = 0 if self.holds_large else quiet + 1

    def put(self, entry: Entry) -> None:
        self._queue.append(entry)
        if self._gathered is not None and entry.command.can_wait():
            self._gathered += entry.size
            if self._gathered < _WORTH_A_COMMIT:
                return
        self.woken.set()

    def gather_events(self, seconds: float) -> None:
        """Starts gathering: for `seconds`, commands that `can_wait` do not start a commit.

        Any other command does start one, and the gathered commands go with it.
        """
        if self._gathered is None:
            self._gathered = 0
            self._loop.call_later(seconds, self._end_gathering)

    @property
    def holds_large(self) -> bool:
        return bool(self._large)

    def take(self, *, apart: bool, most: int | None = None) -> tuple[list[Entry], list[Entry]]:
        """Returns the next batch and, with `apart`, at most one large entry to commit alone."""
        if self._retry_due:
            self._release_held()
        queue, size, most = self._queue, 0, min(most or _BATCH_COMMANDS, _BATCH_COMMANDS)
        entries: list[Entry] = []
        large: list[Entry] = []
        while queue and size < _BATCH_BYTES and len(entries) < most:
            entry = queue.popleft()
            if self._blocked and not self._blocked.isdisjoint(entry.command.keys()):
                self._hold_back(entry)
            elif entry.size < _LARGE or not apart:
                entries.append(entry)
                size += entry.size
            elif self._large:
                self._hold_back(entry)
            elif _sessions_of(entries).isdisjoint(entry.command.keys()):
                self._large = large = [entry]
                self._blocked.update(entry.command.keys())
            else:
                self._hold_back(entry)
                self._retry()
        if queue:
            self.woken.set()
        self._batch = entries
        return entries, large

    def take_freeing(self) -> list[Entry]:
        """Takes the commands that can free space, so that they can commit without the rest."""
        self._batch = [
            replace(entry, command=command)
            for entry in self._take_if(lambda entry: entry.command.when_store_is_full() is not None)
            if (command := entry.command.when_store_is_full())
        ]
        return self._batch

    def committed(self, taken: list[Entry], deferred: list[Entry]) -> None:
        """Notes that `taken` has committed, and holds `deferred`, whose sessions were locked."""
        if taken is self._large and not deferred:
            self._retry()
        self._end_commit(taken, deferred)
        if not self._blocked:
            self._hold = _SHORTEST_HOLD
        elif self._timer is None:
            self._timer = self._loop.call_later(self._hold, self._retry)
            self._hold = min(self._hold * 1.5, _LONGEST_HOLD)

    def failed(self, taken: list[Entry]) -> None:
        """Notes that a commit failed. The entries left in `taken` go first in the next batch."""
        self._end_commit(taken, taken)
        self._retry()

    def refuse_waiting(self, error: Unavailable) -> None:
        reject(self._take_if(lambda entry: entry.may_fail), error)

    def close(self) -> None:
        self._closed = True
        reject(self._batch + self._large, stopping())
        self.refuse_waiting(stopping())

    def _end_gathering(self) -> None:
        self._gathered = None
        if self._queue:
            self.woken.set()

    def _end_commit(self, taken: list[Entry], again: list[Entry]) -> None:
        if taken is self._large:
            self._large = []
        else:
            self._batch = []
        if again:
            self._held[:0] = again  # they are older than their sessions' held entries
            self._blocked |= _sessions_of(again)

    def _hold_back(self, entry: Entry) -> None:
        self._held.append(entry)
        self._blocked.update(entry.command.keys())

    def _retry(self) -> None:
        """Has the next `take` requeue the held entries.

        They can't be requeued now, since a commit that is under way may still defer earlier
        entries.
        """
        self._retry_due = True
        self.woken.set()

    def _release_held(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._queue.extendleft(reversed(self._held))
        self._held, self._timer, self._retry_due = [], None, False
        self._blocked = _sessions_of(self._large)

    def _take_if(self, wanted: Callable[[Entry], bool]) -> list[Entry]:
        taken = list(filter(wanted, (*self._held, *self._queue)))
        self._held = [entry for entry in self._held if not wanted(entry)]
        self._queue = deque(entry for entry in self._queue if not wanted(entry))
        return taken


def resolve(future: asyncio.Future[Any], outcome: object) -> None:
    """Gives the future a result or an exception, unless it is done."""
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


def reject(entries: Iterable[Entry], error: Unavailable) -> None:
    for entry in entries:
        if entry.may_fail and entry.reply:
            entry.reply(error)


def _sessions_of(entries: list[Entry]) -> set[str]:
    return {key for entry in entries for key in entry.command.keys()}  # noqa: SIM118
