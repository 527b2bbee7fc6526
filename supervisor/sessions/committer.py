"""Group commit: one writer commits whatever has arrived since its last commit, then tells all."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from ..core.errors import Unavailable, stopping
from ..core.records import Backlog
from ..store.port import SECOND_WRITER, Store, StoreError
from .cache import Cache
from .commands import Command
from .inbox import Entry, Inbox
from .ledger import DEFERRED, Ledger, Want
from .mailboxes import Capacity
from .writer import Writer

log = logging.getLogger("supervisord_lite")

_QUICK_BYTES = 2**20
_AFTER_FAILURE = 0.2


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
        self._cache = Cache(capacity.limits.state)
        self._writer = Writer(store, node)
        # Where transactions can overlap, a large one holds no other up.
        self._large_writer = Writer(store, node + SECOND_WRITER) if store.shared else None
        self._closed = False
        self._loop = asyncio.get_running_loop()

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

    async def call[T](self, function: Callable[..., T], *args: Any) -> T:
        """Runs a write that is not a command, between two commits."""
        return await self._writer.call(function, *args)

    def look_for_work(self, workers: Iterable[str] = ()) -> None:
        """Call it when these may have new work, or when this node has room for more."""
        self._look.update(workers)
        if self._look:
            self._inbox.woken.set()

    async def drain(self) -> None:
        """Waits for what has been submitted, unless another transaction has its session locked."""
        quiet = 0
        while quiet < 2:  # the second is for the release of whatever the first has claimed
            await self.ask(Command())
            quiet = 0 if self._inbox.holds_large else quiet + 1

    async def run(self) -> None:
        inbox = self._inbox
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    if inbox.woken.is_set():
                        await asyncio.sleep(0)  # the last commit may not have let anything else run
                    await inbox.woken.wait()
                    inbox.woken.clear()
                    await self._commit_what_waits(tasks)
        finally:
            self._closed = True
            _turn_away(inbox.under_way + inbox.take_all_that_may_fail(), stopping())
            for writer in filter(None, (self._writer, self._large_writer)):
                writer.close()

    async def _commit_what_waits(self, tasks: asyncio.TaskGroup) -> None:
        inbox, writer = self._inbox, self._writer
        if self.failure and (freeing := inbox.take_freeing()):
            await self._commit(writer, freeing)
        # Large ones go apart only while all is well: the success of the rest would hide their lot.
        batch, large = inbox.take(apart=not self.failure)
        if large and self._large_writer:
            tasks.create_task(self._commit(self._large_writer, large))
        wants = self._wants()
        if batch or self.failure or not self._look.isdisjoint(wants):
            worked = await self._commit(writer, batch, wants)
            if worked and self.failure and not inbox.holds_large:
                log.warning("the store works again")
                self.failure = None
        if large and not self._large_writer:
            await self._commit(writer, large)

    async def _commit(
        self, writer: Writer, entries: list[Entry], wants: Mapping[str, Want] | None = None
    ) -> bool:
        look: set[str] = set()
        if wants is not None:
            look, self._look = self._look, look
        commands = [entry.command for entry in entries]

        def apply() -> Ledger:
            ledger = Ledger(self._store, self._node, self.capacity, commands, self._cache)
            ledger.claim(wants or {}, look)
            return ledger

        began, probing = time.monotonic(), bool(self.failure)  # only a write shows that it works
        small = sum(map(attrgetter("size"), entries)) < _QUICK_BYTES
        try:
            if small and writer.is_quick and not self.loop_is_needed():
                ledger = writer.write(apply, probing)
            else:
                ledger = await writer.call(writer.write, apply, probing)
        except StoreError as error:
            self._look |= look
            if not (recovered := await self._recover(writer, entries, error)):
                self._inbox.failed(entries)
                return False
            ledger = recovered
        self.observe(took := time.monotonic() - began)
        self.duration += (took - self.duration) / 8
        self._inbox.committed(entries, self._deliver(entries, ledger))
        return True

    async def _recover(
        self, writer: Writer, entries: list[Entry], error: StoreError
    ) -> Ledger | None:
        """The ledger, if the commit did happen. If not, `entries` keeps what must not be lost."""
        if not self.failure:
            log.error("the store is failing; new messages are refused until it works: %s", error)
        self.failure = str(error)
        self._cache.clear()
        self._inbox.woken.set()
        refusal = Unavailable("store_unavailable", f"{error}; nothing was changed")
        while writer.in_doubt:
            try:
                if await writer.last_one_happened():
                    return writer.in_doubt
                break
            except StoreError:
                doubt = f"{error}; this may yet take effect, so repeat it with an Idempotency-Key"
                _turn_away(entries, Unavailable("store_unavailable", doubt))
                _turn_away(self._inbox.take_all_that_may_fail(), refusal)
                entries[:] = [replace(e, reply=None) if e.may_fail else e for e in entries]
                await asyncio.sleep(_AFTER_FAILURE)
        _turn_away(entries, refusal)
        entries[:] = [entry for entry in entries if not entry.may_fail]
        await asyncio.sleep(_AFTER_FAILURE)
        return None

    def _deliver(self, entries: list[Entry], ledger: Ledger) -> list[Entry]:
        """Returns those whose sessions were locked."""
        self._remember(ledger)
        self._announce(ledger)
        deferred = []
        for entry, outcome in zip(entries, ledger.outcomes, strict=True):
            if outcome is DEFERRED:
                deferred.append(entry)
            elif entry.reply:
                entry.reply(outcome)
        self._look |= ledger.unclaimed
        if self._look and not self._look.isdisjoint(self._wants()):
            self._inbox.woken.set()
        return deferred

    def _remember(self, ledger: Ledger) -> None:
        books = ledger.books
        for worker, growth in books.growth.items():
            backlog = self.capacity.backlogs.setdefault(worker, Backlog())
            backlog.runs += growth.runs
            backlog.size += growth.size
        books.committed()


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
