"""What can be done to sessions. HTTP, the command line and Python are adapters over this."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from supervisord_lite.runtime.errors import Violation
from supervisord_lite.runtime.values import check_name

from ..core.errors import (
    BadRequest,
    Conflict,
    Error,
    Expired,
    NotFound,
    StoreFault,
    Unavailable,
    stopping,
)
from ..core.outcomes import refusal_of
from ..core.records import Batch, Outcome, Run, key_of, worker_of
from ..ids import new_id, node_time
from ..store.read_pool import expired
from . import messages
from .commit.joining import accept_within
from .dead_letters import DeadLetters
from .engine import Engine
from .lists import Lists
from .metrics import BOUNDS, Durations
from .outcomes import read_outcomes
from .queries import Queries
from .rules import commands as do
from .rules.letters import Message
from .rules.mailbox import unknown_worker
from .senders import Asker, Sender, Streamer
from .streams.feeds import STALLED_AFTER, Feed
from .streams.reader import Reader
from .transcripts import Transcripts

__all__ = ["BOUNDS", "STALLED_AFTER", "Durations", "Message", "Reader", "Sessions", "messages"]

#: Raises if the caller may not use the session with that key.
type Permit = Callable[[str], Awaitable[object]]


class Sessions:
    """`block` is always the seconds for which a message may wait for room in its mailbox."""

    def __init__(self, engine: Engine) -> None:
        self.limits = engine.policy.limits
        self.urls = engine.urls
        self.metrics = engine.metrics
        self.queries = Queries(engine)
        self.lists = Lists(engine, self.queries)
        self.dead_letters = DeadLetters(engine)
        self.transcripts = Transcripts(engine, self.queries)
        self._engine = engine
        self._codec = self.limits.codec

    @property
    def workers(self) -> Collection[str]:
        return self._engine.policy.workers.keys()

    @property
    def chat_workers(self) -> list[str]:
        """Those that the chat formats serve."""
        return [name for name, worker in self._engine.policy.workers.items() if worker.chat]

    @property
    def can_write(self) -> bool:
        """Whether the store takes this node's commits."""
        return self._engine.lease.held and not self._engine.committer.failure

    @property
    def clock_skew(self) -> float:
        return self._engine.lease.skew

    def open_runs(self, worker: str) -> int:
        return self._engine.policy.open_runs[worker].count

    def deliveries(self, worker: str) -> int:
        return self._engine.policy.deliveries[worker].count

    def check_worker(self, worker: str, *, for_chat: bool = False) -> None:
        if worker not in (known := self.chat_workers if for_chat else self.workers):
            raise unknown_worker(worker, known)

    def check_connection(self, connection: object) -> None:
        """Raises BadRequest unless `send_together` can join that connection's transaction."""
        self._engine.store.adopt(connection)

    def key(self, worker: str, session: str) -> str:
        """The key by which the other methods know a session."""
        self.check_worker(worker)
        try:
            self._codec.check_session_name(session)
        except Violation as error:
            raise refusal_of(error) from None
        return key_of(worker, session)

    def encode(self, value: Any) -> bytes:
        try:
            return self._codec.json(value, "the message", self._codec.message)
        except Violation as error:
            raise refusal_of(error) from None

    def tie_to_this_node(self, message: Message) -> None:
        """Has its run given up if this node is lost, for a caller who could not come back to it."""
        message.caller = self._engine.lease.node

    async def send(self, message: Message, block: float = 0) -> Run:
        """Returns once it is on disk."""
        run: Run = await self._offer(Sender(message), block)
        return run

    async def ask(
        self, message: Message, block: float = 0, on_accepted: Callable[[], None] | None = None
    ) -> Batch:
        """Sends it, and returns the run's terminal event.

        If it repeats an earlier message, `message.run` becomes that one's run.
        """
        feeds = self._engine.feeds
        feed = feeds.hold(message.key)
        try:
            outcome = await self._offer(Asker(message, feed, on_accepted), block)
            if type(outcome) is Batch:
                return outcome
            message.run = outcome.id if outcome else message.run
            return await self._ending(feed, message.run)
        finally:
            feed.forget_ending(message.run)
            feeds.let_go(feed)

    async def stream(
        self, reader: Reader, message: Message, block: float = 0, cursor: int | None = None
    ) -> Run:
        """Sends it, and points the reader at the run before that can log anything.

        The cursor is for a request that is repeated, and whose run is not new.
        """
        run: Run = await self._offer(Streamer(message, reader), block)
        if reader.run is None:
            await reader.seek(None if run.id == message.run else cursor, run.id)
        return run

    async def send_some(self, batch: Sequence[Message]) -> list[Run]:
        """Accepts one worker's jobs until one is refused. Raises the refusal of the first alone."""
        self._check_accepting(batch[0].key)
        command = do.Accept(batch, note_refusals=False, until_refused=True)
        outcomes: list[Run | Error] = await self._engine.commits.ask(command)
        if isinstance(outcomes[0], Error):
            raise outcomes[0]
        return [outcome for outcome in outcomes if isinstance(outcome, Run)]

    async def outcomes(
        self, ids: Sequence[str], seconds: float | None = None, permit: Permit | None = None
    ) -> list[Outcome]:
        """Waits that long for the first run. Gives it, and some that follow it and have ended."""
        engine = self._engine
        while True:
            page = await engine.read(read_outcomes, engine.store, ids)
            await _check_all(permit, page)
            if page[0].last_id is not None:
                return page
            try:
                with engine.feeds.holding(page[0].key) as feed:
                    async with asyncio.timeout(seconds):
                        await self._ending(feed, page[0].run)
            except TimeoutError:
                return []
            except NotFound, Expired:
                pass  # the next look says so

    async def cancel_all(self, ids: Sequence[str], permit: Permit | None = None) -> list[str]:
        """Returns those that were open, once their cancels are on disk."""
        engine = self._engine
        found = await engine.read(engine.store.runs.get, set(ids))
        await _check_all(permit, found)
        stops = [
            do.Stop(run.key, run.id, do.CANCELLED, gentle=True) for run in found if not run.ended
        ]
        stopped = await asyncio.gather(*map(engine.commits.ask, stops))
        return [run.id for runs in stopped for run in runs]

    async def send_together(self, together: Sequence[Message], connection: object = None) -> None:
        """All are accepted or none is. With a connection, that is part of its transaction."""
        engine = self._engine
        for message in together:
            self._check_accepting(message.key)
        command = do.Accept(together, atomic=True)
        if connection is None:
            outcomes = await engine.commits.ask(command)
        else:
            outcomes = await accept_within(engine.store, engine.policy, connection, command)
        for outcome in outcomes:
            if isinstance(outcome, Error):
                raise outcome

    def reader(self, key: str) -> Reader:
        engine = self._engine
        is_paced = engine.policy.worker(worker_of(key)).slow_readers == "pace"
        return Reader(key, engine.feeds, engine.read, paced=is_paced)

    async def cancel(self, key: str, run: str | None = None) -> Run | None:
        """Returns the run once the cancel is on disk, or None if it had ended already."""
        await (self.queries.session(key) if run is None else self.queries.run(key, run))
        stopped = await self._engine.commits.ask(do.Stop(key, run, do.CANCELLED, gentle=True))
        return stopped[0] if stopped else None

    async def signal(self, key: str, name: str, value: bytes, run: str | None = None) -> Run:
        """For that run, or the current one. Returns it once the signal is on disk."""
        try:
            check_name(name, "signal's name", 200)
        except Violation as error:
            raise BadRequest("bad_signal_name", str(error)) from None
        outcome: Run | Error = await self._engine.commits.ask(do.Signal(key, run, name, value))
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    async def delete(self, key: str) -> None:
        """Cancels the session's runs, waits for them to end, and erases it."""
        engine = self._engine
        await self.queries.session(key)
        with engine.feeds.holding(key) as feed:
            deletion = do.Deletion(done=False)
            while not (deletion.done or deletion.stopping):
                deletion = await engine.commits.ask(do.Delete(key, gentle=True))
            if deletion.stopping:
                # Not for ever: its owner may be gone, or unable to commit.
                with suppress(TimeoutError, NotFound):
                    async with asyncio.timeout(
                        engine.policy.worker(worker_of(key)).stop.timeout + 1
                    ):
                        await self._ending(feed, deletion.stopping)
            while not deletion.done:
                deletion = await engine.commits.ask(do.Delete(key))
        await engine.maintenance.erase(key)

    async def retry(self, key: str, run: str, *, fresh: bool) -> Run:
        for retry in await self.retry_dead_letters(worker_of(key), run, fresh=fresh):
            return retry
        raise Conflict("no_dead_letter", f"run {run} is not a dead letter, or has been retried")

    async def retry_dead_letters(
        self, worker: str, only: str | None = None, *, fresh: bool = False
    ) -> list[Run]:
        """Sends the failed runs' messages again: `fresh`, or each from its last checkpoint."""
        store, read, retries = self._engine.store, self._engine.read, []
        if only is None:
            dead = await read(store.dead_letters.runs, worker, self.limits.waiting_messages)
        else:
            dead = [run for run in await self.queries.find(only) if worker_of(run.key) == worker]
        for run in sorted(dead, key=attrgetter("key", "seq")):
            for body in (await read(store.runs.messages, [run.id])).values():
                message = Message(run.key, new_id(), body, node_time(), retry_of=run.id)
                message.priority, message.fresh = run.priority, fresh
                with suppress(NotFound):  # it is not a dead letter, or no longer
                    retries.append(await self.send(message, math.inf))
        return retries

    async def purge_dead_letters(self, worker: str) -> None:
        await self._engine.maintenance.purge(worker)

    async def _offer(self, sender: Sender, block: float) -> Any:
        self._check_accepting(sender.message.key)
        self._engine.waiting_room.enter(sender, block)
        try:
            return await sender.future
        finally:
            self._engine.waiting_room.leave(sender)

    async def _ending(self, feed: Feed, run_id: str) -> Batch:
        """Listens first and looks second, so that the end can't slip through in between."""
        engine = self._engine
        if engine.feeds.closed:
            raise engine.feeds.closed
        future: asyncio.Future[Batch | None] = asyncio.get_running_loop().create_future()
        feed.expect_ending(run_id, future)
        try:
            feed.update(await self.queries.session(feed.key))
            run = await self.queries.run(feed.key, run_id)
            if run.last_id is None:
                return await future or await self._ending(feed, run_id)
            for batch in await engine.read(engine.store.log.at, [(run.key, run.last_id)]):
                return batch
            raise expired(run.last_id)
        finally:
            future.cancel()
            feed.forget_ending(run_id)

    def _check_accepting(self, key: str) -> None:
        engine, worker = self._engine, worker_of(key)
        if not engine.accepting:
            raise stopping()
        if error := engine.feeds.stuck.get(key):
            raise StoreFault(error.reason, f"{error.message}; nothing was changed")
        failure = worker in engine.schedulers and engine.schedulers[worker].failure
        if failure and worker not in engine.maintenance.served_elsewhere:
            raise Unavailable("worker_failed", failure)


async def _check_all(permit: Permit | None, runs: Sequence[Run | Outcome]) -> None:
    if permit:
        for key in {run.key for run in runs}:
            await permit(key)
