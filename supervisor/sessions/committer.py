"""Group commit: one writer commits whatever has arrived since its last commit, then tells all."""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from ..core.errors import Unavailable
from ..core.records import Backlog
from ..store.port import Store, StoreError
from .books import Books
from .commands import Command
from .ledger import DEFERRED, Ledger, Want
from .mailboxes import Capacity

log = logging.getLogger("supervisord_lite")

_BATCH_BYTES = 2**23
_BATCH_COMMANDS = 2000
_CACHED_BYTES = 2**26
_CACHED_STATES = 1000
_LOCKED_OUT = 0.002
_AFTER_FAILURE = 0.2

T = TypeVar("T")


class _Entry(NamedTuple):
    command: Command
    reply: Callable[[Any], object] | None
    may_fail: bool


class Committer:
    """There is no timer: batches grow with the load."""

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
        self.observe: Callable[[float], None] = lambda seconds: None
        self._store = store
        self._node = node
        self._wants = wants
        self._announce = announce
        self._queue: deque[_Entry] = deque()
        self._look: set[str] = set()  # workers that may have sessions to claim
        self._states: OrderedDict[str, tuple[int, bytes]] = OrderedDict()
        self._state_bytes = 0
        self._commits = 0
        self._in_doubt: Ledger | None = None
        self._closed = False
        self._woken = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "store-writer")

    def submit(self, command: Command, reply: Callable[[Any], object] | None = None) -> None:
        """Commits it, however long the store is down. Its sender must bound what it submits."""
        self._queue.append(_Entry(command, reply, may_fail=False))
        self._woken.set()

    def offer(self, command: Command, reply: Callable[[Any], object]) -> None:
        """Replies with its outcome, or with an Unavailable."""
        if self._closed:
            self._loop.call_soon(reply, stopping())
        else:
            self._queue.append(_Entry(command, reply, may_fail=True))
            self._woken.set()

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
            self._woken.set()

    async def run(self) -> None:
        entries: list[_Entry] = []
        try:
            while True:
                await self._woken.wait()
                self._woken.clear()
                entries = self._take()
                await self._commit(entries)
                entries = []
        finally:
            self._closed = True
            self._turn_away([*entries, *self._queue], stopping())
            self._thread.shutdown(wait=False)

    def _take(self) -> list[_Entry]:
        queue, size = self._queue, 0
        entries: list[_Entry] = []
        while queue and size < _BATCH_BYTES and len(entries) < _BATCH_COMMANDS:
            entries.append(queue.popleft())
            size += entries[-1].command.size()
        if queue:
            self._woken.set()
        return entries

    async def _commit(self, entries: list[_Entry]) -> None:
        wants = self._wants()
        if not entries and self._look.isdisjoint(wants):
            return
        look, self._look = self._look, set()
        began = self._loop.time()
        self._commits += 1
        try:
            ledger = await self.call(self._write, [e.command for e in entries], wants, look)
        except StoreError as error:
            self._look |= look
            if not (recovered := await self._recover(entries, error)):
                return
            ledger = recovered
        if self.failure and ledger.books.changed:
            log.warning("the store works again")
            self.failure = None
        self.observe(self._loop.time() - began)
        self._deliver(entries, ledger)

    def _write(self, commands: list[Command], wants: Mapping[str, Want], look: set[str]) -> Ledger:
        self._in_doubt = None
        with self._store.transaction():
            ledger = Ledger(self._store, self._node, self.capacity, commands)
            ledger.claim(wants, look, self._states)
            if ledger.close():
                self._store.nodes.mark(self._node, self._commits)
                self._in_doubt = ledger
        return ledger

    async def _recover(self, entries: list[_Entry], error: StoreError) -> Ledger | None:
        """The ledger, if the commit did happen. If not, what must not be lost is queued again."""
        if not self.failure:
            log.error("the store is failing; new messages are refused until it works: %s", error)
        self.failure = str(error)
        refusal = Unavailable("store_unavailable", f"{error}; nothing was changed")
        while self._in_doubt:
            try:
                if await self.call(self._store.nodes.last_mark, self._node) == self._commits:
                    return self._in_doubt
                break
            except StoreError:
                doubt = f"{error}; this may yet take effect, so repeat it with an Idempotency-Key"
                self._turn_away(entries, Unavailable("store_unavailable", doubt))
                self._turn_away(self._queue, refusal)
                self._queue = deque(entry for entry in self._queue if not entry.may_fail)
                entries[:] = [e._replace(reply=None) if e.may_fail else e for e in entries]
                await asyncio.sleep(_AFTER_FAILURE)
        self._turn_away(entries, refusal)
        self._queue.extendleft(entry for entry in reversed(entries) if not entry.may_fail)
        entries.clear()
        await asyncio.sleep(_AFTER_FAILURE)
        self._woken.set()
        return None

    def _deliver(self, entries: list[_Entry], ledger: Ledger) -> None:
        self._remember(ledger)
        self._announce(ledger)
        deferred = []
        for entry, outcome in zip(entries, ledger.outcomes, strict=True):
            if outcome is DEFERRED:
                deferred.append(entry)
            elif entry.reply:
                entry.reply(outcome)
        if deferred:
            self._queue.extendleft(reversed(deferred))
            self._loop.call_later(_LOCKED_OUT, self._woken.set)
        self.look_for_work(ledger.unclaimed)

    def _remember(self, ledger: Ledger) -> None:
        books = ledger.books
        for worker, growth in books.growth.items():
            backlog = self.capacity.backlogs.setdefault(worker, Backlog())
            backlog.runs += growth.runs
            backlog.size += growth.size
        for key, state in books.states.items():
            self._cache(books, key, state)
        for grant in ledger.grants:
            self._cache(books, grant.session.key, grant.state)

    def _cache(self, books: Books, key: str, state: bytes) -> None:
        states = self._states
        self._state_bytes += len(state) - len(states.pop(key, (0, b""))[1])
        states[key] = books.sessions[key].state_version, state
        while self._state_bytes > _CACHED_BYTES or len(states) > _CACHED_STATES:
            self._state_bytes -= len(states.popitem(last=False)[1][1])

    @staticmethod
    def _turn_away(entries: Iterable[_Entry], error: Unavailable) -> None:
        for entry in list(entries):
            if entry.may_fail and entry.reply:
                entry.reply(error)


def stopping() -> Unavailable:
    return Unavailable("stopping", "this node is stopping")


def resolve(future: asyncio.Future[Any], outcome: object) -> None:
    if future.done():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
