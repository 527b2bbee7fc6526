"""Group commit: one writer commits whatever has arrived since its last commit, then tells all."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec.structs import replace

from ..core.errors import Unavailable
from ..core.records import Backlog
from ..store.port import Store, StoreError
from .cache import Cache
from .commands import Command
from .inbox import Entry, Inbox
from .ledger import DEFERRED, Ledger, Want
from .mailboxes import Capacity

log = logging.getLogger("supervisord_lite")

_QUICK_BYTES = 2**20
_QUICK_FLUSH = 0.002
_AFTER_FAILURE = 0.2

T = TypeVar("T")


class Committer:
    """Batches grow with the load."""

    def __init__(
        self,
        store: Store,
        node: str,
        capacity: Capacity,
        wants: Callable[[], Mapping[str, Want]],
        announce: Callable[[Ledger], None],
    ) -> None:
        self.capacity = capacity
        self.failure: str | None = None  # why the store is not taking commits
        self.duration = 0.0  # of a commit, lately
        self.loop_is_needed: Callable[[], bool] = lambda: False
        self.observe: Callable[[float], None] = lambda seconds: None
        self._store = store
        self._node = node
        self._wants = wants
        self._announce = announce
        self._inbox = Inbox()
        self._look: set[str] = set()  # workers that may have sessions to claim
        self._cache = Cache()
        self._commits = 0
        self._flushes = deque([math.inf], maxlen=5)  # seconds that the last COMMITs took
        self._in_doubt: Ledger | None = None
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "store-writer")

    def submit(self, command: Command, reply: Callable[[Any], object] | None = None) -> None:
        """Commits it, however long the store is down. Its sender must bound what it submits."""
        self._inbox.put(Entry(command, command.size(), reply, False))

    def offer(self, command: Command, reply: Callable[[Any], object]) -> None:
        """Replies with its outcome, or with an Unavailable."""
        if self._closed:
            self._loop.call_soon(reply, stopping())
        else:
            self._inbox.put(Entry(command, command.size(), reply, True))

    async def ask(self, command: Command) -> Any:
        future = self._loop.create_future()
        self.offer(command, lambda outcome: resolve(future, outcome))
        return await future

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs a write that is not a command, between two commits."""
        return await self._loop.run_in_executor(self._thread, function, *args)

    def look_for_work(self, workers: Iterable[str] = ()) -> None:
        """Call it when these may have new work, or when this node has room for more."""
        self._look.update(workers)
        if self._look:
            self._inbox.woken.set()

    async def run(self) -> None:
        inbox = self._inbox
        entries: list[Entry] = []
        try:
            while True:
                if inbox.woken.is_set():
                    await asyncio.sleep(0)  # the last commit may not have let anything else run
                await inbox.woken.wait()
                inbox.woken.clear()
                if self.failure and (entries := inbox.take_freeing()):
                    await self._commit(entries, 0, {})
                entries, size = inbox.take()
                wants = self._wants()
                due = entries or self.failure or not self._look.isdisjoint(wants)
                if due and await self._commit(entries, size, wants) and self.failure:
                    log.warning("the store works again")
                    self.failure = None
                entries = []
        finally:
            self._closed = True
            _turn_away(entries + inbox.take_all_that_may_fail(), stopping())
            self._thread.shutdown(wait=False)

    async def _commit(self, entries: list[Entry], size: int, wants: Mapping[str, Want]) -> bool:
        look, self._look = self._look, set()
        began = time.monotonic()
        self._commits += 1
        commands = [entry.command for entry in entries]
        try:
            if size < _QUICK_BYTES and self._disk_is_quick() and not self.loop_is_needed():
                ledger = self._write(commands, wants, look)
            else:
                ledger = await self.call(self._write, commands, wants, look)
        except StoreError as error:
            self._look |= look
            if not (recovered := await self._recover(entries, error)):
                return False
            ledger = recovered
        self.observe(took := time.monotonic() - began)
        self.duration += (took - self.duration) / 8
        self._deliver(entries, ledger)
        return True

    def _write(self, commands: list[Command], wants: Mapping[str, Want], look: set[str]) -> Ledger:
        self._in_doubt = None
        with self._store.transaction():
            ledger = Ledger(self._store, self._node, self.capacity, commands, self._cache)
            ledger.claim(wants, look)
            if ledger.close() or self.failure:  # only a write shows that the store works again
                self._store.nodes.mark(self._node, self._commits)
                self._in_doubt = ledger
            written_at = time.monotonic()
        if self._in_doubt:
            self._flushes.append(time.monotonic() - written_at)
        return ledger

    def _disk_is_quick(self) -> bool:
        """If so, a small commit holds the loop up for less time than passing it to a thread would.

        A thread must win the GIL back from the loop after every row that SQLite reads or writes.
        """
        flushes = self._flushes
        return not self._store.shared and sorted(flushes)[len(flushes) // 2] < _QUICK_FLUSH

    async def _recover(self, entries: list[Entry], error: StoreError) -> Ledger | None:
        """The ledger, if the commit did happen. If not, what must not be lost is queued again."""
        if not self.failure:
            log.error("the store is failing; new messages are refused until it works: %s", error)
        self.failure = str(error)
        self._cache.clear()
        self._inbox.woken.set()
        refusal = Unavailable("store_unavailable", f"{error}; nothing was changed")
        while self._in_doubt:
            try:
                if await self.call(self._store.nodes.last_mark, self._node) == self._commits:
                    return self._in_doubt
                break
            except StoreError:
                doubt = f"{error}; this may yet take effect, so repeat it with an Idempotency-Key"
                _turn_away(entries, Unavailable("store_unavailable", doubt))
                _turn_away(self._inbox.take_all_that_may_fail(), refusal)
                entries[:] = [replace(e, reply=None) if e.may_fail else e for e in entries]
                await asyncio.sleep(_AFTER_FAILURE)
        self._inbox.put_back([entry for entry in entries if not entry.may_fail])
        _turn_away(entries, refusal)
        entries.clear()
        await asyncio.sleep(_AFTER_FAILURE)
        return None

    def _deliver(self, entries: list[Entry], ledger: Ledger) -> None:
        self._remember(ledger)
        self._announce(ledger)
        deferred = []
        for entry, outcome in zip(entries, ledger.outcomes, strict=True):
            if outcome is DEFERRED:
                deferred.append(entry)
            elif entry.reply:
                entry.reply(outcome)
        self._inbox.park(deferred)
        self._look |= ledger.unclaimed
        if self._look and not self._look.isdisjoint(self._wants()):
            self._inbox.woken.set()

    def _remember(self, ledger: Ledger) -> None:
        books = ledger.books
        for worker, growth in books.growth.items():
            backlog = self.capacity.backlogs.setdefault(worker, Backlog())
            backlog.runs += growth.runs
            backlog.size += growth.size
        books.committed()


def stopping() -> Unavailable:
    return Unavailable("stopping", "this node is stopping")


def resolve(future: asyncio.Future[Any], outcome: object) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


def _turn_away(entries: list[Entry], error: Unavailable) -> None:
    for entry in entries:
        if entry.may_fail and entry.reply:
            entry.reply(error)
