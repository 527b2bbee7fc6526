"""The operations on sessions. HTTP, the command line and the Python API are adapters over them."""

import asyncio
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
    MailboxFull,
    NotFound,
    StoreFault,
    Unavailable,
    stopping,
)
from ..core.keys import key_of, worker_of
from ..core.outcomes import refusal_of
from ..core.records import Batch, Outcome, Run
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
from .rules.mailbox import unknown_worker
from .rules.messages import Message
from .senders import Asker, Sender, Streamer
from .streams.feeds import STALLED_AFTER, Feed
from .streams.reader import Reader
from .transcripts import Transcripts

__all__ = ["BOUNDS", "STALLED_AFTER", "Durations", "Message", "Reader", "Sessions", "messages"]

#: Raises if the caller may not use the session with that key.
type Permit = Callable[[str], Awaitable[object]]

_WAIT_FOR_ROOM = 10.0  # seconds, for the retry of a dead letter


class Sessions:
    """The service. In every method, `block` is the seconds to wait for room in a full mailbox."""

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
        """The workers that can be reached through the chat formats."""
        return [name for name, worker in self._engine.policy.workers.items() if worker.chat]

    @property
    def can_write(self) -> bool:
        """Whether this node holds its lease, and the store is accepting its commits."""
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
        """Checks both names, and returns the key by which the other methods identify a session."""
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
        """Marks the message so that its run is cancelled if this node is lost.

        This is for a caller who has no way to reconnect to the run through another node.
        """
        message.caller = self._engine.lease.node

    async def send(self, message: Message, block: float = 0) -> Run:
        """Puts the message in its mailbox, and returns its run once that is on disk."""
        run: Run = await self._offer(Sender(message), block)
        return run

    async def ask(
        self, message: Message, block: float = 0, on_accepted: Callable[[], None] | None = None
    ) -> Batch:
        """Sends the message, waits for its run to end, and returns the run's terminal event.

        If the message repeats an earlier one, `message.run` is set to the earlier run's id.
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
        """Sends the message, and attaches the reader to its run before the run can log anything.

        `cursor` is used only if the request repeats an earlier one, whose run already exists.
        """
        run: Run = await self._offer(Streamer(message, reader), block)
        if reader.run is None:
            await reader.seek(None if run.id == message.run else cursor, run.id)
        return run

    async def send_some(self, batch: Sequence[Message]) -> list[Run]:
        """Accepts one worker's jobs in order until one is refused, and returns the accepted runs.

        Raises the refusal only if the very first job is refused.
        """
        self._check_accepting(batch[0].key)
        command = do.Accept(batch, note_refusals=False, until_refused=True)
        outcomes: list[Run | Error] = await self._engine.commits.ask(command)
        if isinstance(outcomes[0], Error):
            raise outcomes[0]
        return [outcome for outcome in outcomes if isinstance(outcome, Run)]

    async def outcomes(
        self, ids: Sequence[str], seconds: float | None = None, permit: Permit | None = None
    ) -> list[Outcome]:
        """Returns the outcomes of the first run and of some that follow it and have ended.

        Waits up to `seconds` for the first run to end, and returns an empty list if it does not.
        """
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
                pass  # the next read of the outcomes raises the right error

    async def cancel_all(self, ids: Sequence[str], permit: Permit | None = None) -> list[str]:
        """Cancels the runs. Returns the ids of those that were open, once that is on disk."""
        engine = self._engine
        found = await engine.read(engine.store.runs.get, set(ids))
        await _check_all(permit, found)
        stops = [
            do.Stop(run.key, run.id, do.CANCELLED, gentle=True) for run in found if not run.ended
        ]
        stopped = await asyncio.gather(*map(engine.commits.ask, stops))
        return [run.id for runs in stopped for run in runs]

    async def send_together(self, together: Sequence[Message], connection: object = None) -> None:
        """Accepts all of the messages or none.

        With a connection, they become part of the application's transaction on that connection.
        """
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
        """Cancels that run, or else the session's first open run.

        Returns the run once the cancel is on disk, or None if it had already ended.
        """
        await (self.queries.session(key) if run is None else self.queries.run(key, run))
        stopped = await self._engine.commits.ask(do.Stop(key, run, do.CANCELLED, gentle=True))
        return stopped[0] if stopped else None

    async def signal(self, key: str, name: str, value: bytes, run: str | None = None) -> Run:
        """Signals that run, or else the current one. Returns the run once the signal is on disk."""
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
                # The wait is bounded, as the run's owner may be gone or unable to commit.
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
        """Sends the failed runs' messages again, and returns the new runs.

        Each resumes from its last checkpoint, unless `fresh` is set. If a mailbox stays full, that
        session's remaining dead letters are left, and MailboxFull is raised at the end.
        """
        store, read, retries = self._engine.store, self._engine.read, []
        if only is None:
            dead = await read(store.dead_letters.runs, worker, self.limits.waiting_messages)
        else:
            dead = [run for run in await self.queries.find(only) if worker_of(run.key) == worker]
        refusals: dict[str, MailboxFull] = {}
        for run in sorted(dead, key=attrgetter("key", "seq")):
            if run.key in refusals:
                continue
            for body in (await read(store.runs.messages, [run.id])).values():
                message = Message(run.key, new_id(), body, node_time(), retry_of=run.id)
                message.priority, message.fresh = run.priority, fresh
                try:
                    retries.append(await self.send(message, 0 if refusals else _WAIT_FOR_ROOM))
                except NotFound:
                    pass  # the run is not, or is no longer, a dead letter
                except MailboxFull as refusal:
                    refusals[run.key] = refusal
        for first in refusals.values():
            left = f"{len(retries):,} of {len(dead):,} dead letters were retried, and the rest kept"
            raise MailboxFull(first.reason, f"{first.message}; {left}")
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
        """Waits for the run to end, and returns its terminal event.

        It subscribes to the feed before it reads the store, so an ending that comes between the two
        is not missed.
        """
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
