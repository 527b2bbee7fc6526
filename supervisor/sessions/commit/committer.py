"""The group commit loop: commits the commands that have arrived, and publishes the result.

There is one commit at a time, so batches grow with the load, and an idle node commits a command as
soon as it comes. Nothing is acknowledged or shown before its commit has returned.

On a fast store, each token of each live stream would get a commit of its own, and the node would do
little else. So after a commit of several sessions' events, further events are *gathered*: they wait
a few times as long as that commit took, or longer if there are many streams. The `Settle` that ends
a long run waits with them.

When a commit fails, callers are told so. Reports from handlers are kept, and tried again until the
store works. If the answer to COMMIT itself was lost, the committer first asks the store whether the
commit happened. On a full disk, and only then, commands that can free space go ahead of the rest,
though a cancelled run may lose its last reports by that. If the store works but refuses something
in the commit, `quarantine.py` finds the command or claim at fault.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Protocol

from msgspec.structs import replace

from ...core.errors import Error, Unavailable
from ...store.failures import for_callers
from ...store.port import SECOND_WRITER, Store, StoreConflict, StoreError, StoreFull, StoreRefused
from ..rules.cache import Cache
from ..rules.policy import Policy
from ..rules.transaction import DEFERRED, Transaction
from .quarantine import FailureListener, Quarantine
from .queue import CommitQueue, Entry, reject
from .record import Commit
from .writer import Writer

log = logging.getLogger("supervisord_lite")

_QUICK_BYTES = 2**20
_GATHERING_RATIO = 6  # events are gathered for this many times the last commit's duration
_GATHERING_FOR_A_STREAM, _LONGEST_GATHERING = 0.0005, 0.02  # seconds
_AFTER_FAILURE = 0.2  # seconds


class CommitListener(FailureListener, Protocol):
    """The rest of the node, as the committer sees it."""

    def wants(self, worker: str) -> int | None:
        """Implements `Wants` of rules/claims.py. It may be called on the writer's thread."""

    def publish(self, commit: Commit) -> None:
        """Takes a finished commit, just before its commands are answered in the same loop step."""


class Committer:
    def __init__(
        self,
        store: Store,
        node: str,
        policy: Policy,
        queue: CommitQueue,
        listener: CommitListener,
        stuck: dict[str, Error],
    ) -> None:
        """The committer keeps `stuck` up to date: the sessions that the store refuses, and why."""
        self.failure: str | None = None  # why the store is not taking commits
        self._is_full = False  # whether that failure is a full disk
        self._store = store
        self._node = node
        self._policy = policy
        self._queue = queue
        self._listener = listener
        self._cache = Cache(policy.limits.state)
        self._quarantine = Quarantine(queue, listener, stuck)
        self._writer = Writer(store, node)
        # A shared store runs transactions concurrently, so a large command gets a second writer and
        # holds up no other commit.
        self._large_writer = Writer(store, node + SECOND_WRITER) if store.shared else None

    async def call[T](self, function: Callable[..., T], *args: Any) -> T:
        """Runs a write that is not a command, between two commits."""
        return await self._writer.call(function, *args)

    async def run(self) -> None:
        woken = self._queue.woken
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    if woken.is_set():
                        await asyncio.sleep(0)  # the last commit may never have yielded
                    await woken.wait()
                    woken.clear()
                    await self._commit_what_waits(tasks)
        finally:
            self._queue.close()
            for writer in filter(None, (self._writer, self._large_writer)):
                writer.close()

    async def _commit_what_waits(self, tasks: asyncio.TaskGroup) -> None:
        queue, writer, quarantine = self._queue, self._writer, self._quarantine
        careful = quarantine.is_careful
        if self.failure and self._is_full and (freeing := queue.take_freeing()):
            await self._commit(writer, freeing, careful=careful, freeing=True)
        # While the store is failing, large commands are committed with the rest. Otherwise a small
        # success would clear the failure.
        most = quarantine.commands.size if careful else None
        batch, large = queue.take(apart=not self.failure, most=most)
        if large and self._large_writer:
            tasks.create_task(self._commit(self._large_writer, large, careful=careful))
        if batch or self.failure or self._has_work_to_claim():
            worked = await self._commit(writer, batch, claiming=not careful, careful=careful)
            if careful and worked and self._has_work_to_claim():
                worked = await self._commit(writer, [], claiming=True, careful=True)
            if worked and self.failure and not queue.holds_large:
                log.warning("the store works again")
                self.failure = None
        if large and not self._large_writer:
            await self._commit(writer, large, careful=careful)

    def _has_work_to_claim(self) -> bool:
        return any(map(self._listener.wants, self._queue.search))

    async def _commit(
        self,
        writer: Writer,
        entries: list[Entry],
        *,
        claiming: bool = False,
        careful: bool,
        freeing: bool = False,
    ) -> bool:
        """Returns True if it committed."""
        store, queue, quarantine = self._store, self._queue, self._quarantine
        search: set[str] = set()
        if claiming:
            search, queue.search = queue.search, search
        quarantine.screen(entries)
        commands = [entry.command for entry in entries]
        selection = quarantine.selection(careful=careful)

        def apply() -> Transaction:
            if freeing:
                store.use_reserve()
            transaction = Transaction(store, self._node, self._policy, self._cache, commands)
            transaction.claim(
                self._listener.wants if claiming else lambda _: None, search, selection
            )
            return transaction

        # Only a write shows that a failing store works again.
        began, probing = time.monotonic(), bool(self.failure)
        is_small = sum(map(attrgetter("size"), entries)) < _QUICK_BYTES
        on_the_loop = is_small and writer.is_quick
        try:
            if on_the_loop:
                transaction = self._write(writer, apply, probing)
            else:
                transaction = await writer.call(self._write, writer, apply, probing)
        except StoreError as error:
            queue.search |= search
            failure: StoreError | None = error
            if isinstance(error, StoreRefused):
                self._cache.clear()
                failure = await self._probe(writer) or quarantine.narrow_down(
                    entries, selection.chosen, error, was_careful=careful
                )
            happened = failure and await self._recover(writer, entries, failure, freeing=freeing)
            if not happened:
                queue.failed(entries)
                return False
            transaction = happened
        if entries:
            quarantine.commands.worked()
        if selection.chosen:
            quarantine.claims.worked()
        seconds = time.monotonic() - began
        queue.commit_seconds += (seconds - queue.commit_seconds) / 8
        if on_the_loop and len(entries) > 1 and (streams := _count_streams(entries)) > 1:
            gathering = max(seconds * _GATHERING_RATIO, streams * _GATHERING_FOR_A_STREAM)
            queue.gather_events(min(gathering, _LONGEST_GATHERING) - seconds)
        queue.committed(entries, self._publish_and_reply(entries, transaction, seconds))
        return True

    def _write(
        self, writer: Writer, apply: Callable[[], Transaction], probing: bool
    ) -> Transaction:
        try:
            return writer.write(apply, probing)
        except StoreConflict:
            self._cache.doubt()  # so the second try reads the rows instead
            return writer.write(apply, probing)

    async def _probe(self, writer: Writer) -> StoreError | None:
        """Tries an empty commit. Returns the error if the store fails even that."""

        def empty() -> Transaction:
            return Transaction(self._store, self._node, self._policy, self._cache, [])

        try:
            await writer.call(self._write, writer, empty, True)
        except StoreError as error:
            writer.in_doubt = None  # it does not matter whether an empty commit happened
            return error
        return None

    async def _recover(
        self, writer: Writer, entries: list[Entry], error: StoreError, *, freeing: bool
    ) -> Transaction | None:
        """Handles a failed commit.

        Returns its transaction if it turns out to have committed. Otherwise returns None, and
        leaves in `entries` only those that are to be tried again.
        """
        if not self.failure:
            log.error("the store is failing; new messages are refused until it works: %s", error)
        self.failure, self._is_full = str(error), isinstance(error, StoreFull)
        self._cache.clear()
        self._queue.woken.set()
        refusal = for_callers(error, "nothing was changed")
        if isinstance(error, StoreRefused):  # a refusal won't go away with time
            self._listener.tell_waiters(None, for_callers(error))
        while writer.in_doubt:
            try:
                if await writer.last_one_happened():
                    return writer.in_doubt
                break
            except StoreError:
                doubt = f"{error}; this may yet take effect, so repeat it with an Idempotency-Key"
                reject(entries, Unavailable("store_unavailable", doubt))
                self._queue.refuse_waiting(refusal)
                entries[:] = [replace(e, reply=None) if e.may_fail else e for e in entries]
                await asyncio.sleep(_AFTER_FAILURE)
        again = []
        for entry in entries:
            # Another command may have caused the failure, so a command that can free space is tried
            # again without the others.
            apart = self._is_full and not freeing and entry.command.when_store_is_full()
            if not entry.may_fail or (entry.reply and apart):
                again.append(entry)
            else:
                reject([entry], refusal)
        entries[:] = again
        await asyncio.sleep(_AFTER_FAILURE)
        return None

    def _publish_and_reply(
        self, entries: list[Entry], transaction: Transaction, seconds: float
    ) -> list[Entry]:
        """Publishes the commit and replies. Returns the entries whose sessions were locked."""
        transaction.unit.committed()
        self._queue.search |= transaction.unclaimed
        self._listener.publish(Commit.of(transaction, seconds))
        deferred = []
        for entry, outcome in zip(entries, transaction.outcomes, strict=True):
            if outcome is DEFERRED:
                deferred.append(entry)
            elif entry.reply:
                entry.reply(outcome)
        if self._has_work_to_claim():
            self._queue.woken.set()
        return deferred


def _count_streams(entries: list[Entry]) -> int:
    return len({entry.command.keys()[0] for entry in entries if entry.command.can_wait()})
