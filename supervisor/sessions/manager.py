"""What can be done to sessions. HTTP, the command line and Python are adapters over this."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any

from supervisord_lite.runtime.errors import Violation

from ..core.errors import (
    BadRequest,
    Error,
    NotFound,
    Unavailable,
    stopping,
)
from ..core.outcomes import refusal_of
from ..core.records import Batch, Run, key_of, worker_of
from . import commands as do
from .engine import Engine
from .feeds import Feed
from .joining import accept_within
from .mailboxes import unknown_worker
from .postings import Asking, Posting, Streaming
from .queries import Queries
from .reader import Reader
from .reading import expired

_LONGEST_KEY = 255
_LONGEST_TIMEOUT = 100 * 365 * 86400
_STOPS_AT_ONCE = 1000


class Sessions:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.queries = Queries(engine)
        self._codec = engine.limits.codec

    def key(self, worker: str, session: str) -> str:
        """The key by which the other methods know a session."""
        if worker not in self.engine.pools:
            raise unknown_worker(worker, self.engine.pools)
        try:
            self._codec.check_session_name(session)
        except Violation as error:
            raise refusal_of(error) from None
        return key_of(worker, session)

    def encode(self, message: Any) -> bytes:
        try:
            return self._codec.json(message, "the message", self._codec.message)
        except Violation as error:
            raise refusal_of(error) from None

    def letter(
        self,
        key: str,
        message: bytes,
        idempotency: str | None = None,
        timeout: float | None = None,
        deadline: float | None = None,
    ) -> do.Letter:
        """`message` comes from `encode` or the codec. `deadline` is in seconds since 1970."""
        if idempotency is not None and not (
            0 < len(idempotency) <= _LONGEST_KEY and idempotency.isprintable()
        ):
            problem = f"an Idempotency-Key is 1 to {_LONGEST_KEY} printable characters"
            raise BadRequest("bad_idempotency_key", problem)
        if timeout is not None and not 0 <= timeout <= _LONGEST_TIMEOUT:
            raise BadRequest("bad_parameter", "a timeout is between zero and 100 years")
        return do.Letter(key, do.new_id(), message, do.node_time(), idempotency, timeout, deadline)

    async def send(self, letter: do.Letter, patience: float = 0) -> Run:
        """Returns once it is on disk. Waits up to `patience` seconds for room."""
        run: Run = await self._post(Posting(letter), patience)
        return run

    async def ask(
        self, letter: do.Letter, patience: float = 0, on_accepted: Callable[[], None] | None = None
    ) -> Batch:
        """Sends it, and returns the run's terminal event."""
        feeds = self.engine.feeds
        feed = feeds.hold(letter.key)
        try:
            outcome = await self._post(Asking(letter, feed, on_accepted), patience)
            if type(outcome) is Batch:
                return outcome
            return await self._ending(feed, outcome.id if outcome else letter.run)
        finally:
            feed.forget_ending(letter.run)
            feeds.let_go(feed)

    async def stream(
        self, reader: Reader, letter: do.Letter, patience: float = 0, cursor: int | None = None
    ) -> Run:
        """Sends it, and points the reader at the run before that can log anything.

        The cursor is for a request that is repeated, and whose run is not new.
        """
        run: Run = await self._post(Streaming(letter, reader), patience)
        if reader.run is None:
            await reader.seek(None if run.id == letter.run else cursor, run.id)
        return run

    async def send_together(self, letters: Sequence[do.Letter], connection: object = None) -> None:
        """All are accepted or none is. With a connection, that is part of its transaction."""
        for letter in letters:
            self._check_accepting(letter.key)
        command = do.Accept(letters, atomic=True)
        if connection is None:
            outcomes = await self.engine.committer.ask(command)
        else:
            outcomes = await accept_within(self.engine, connection, command)
        for outcome in outcomes:
            if isinstance(outcome, Error):
                raise outcome

    def reader(self, key: str) -> Reader:
        engine = self.engine
        pool = engine.pools.get(worker_of(key))
        paced = pool is not None and pool.config.slow_readers == "pace"
        return Reader(key, engine.feeds, engine.reading, paced=paced)

    async def cancel(self, key: str, run: str | None = None) -> Run | None:
        """Returns the run once the cancel is on disk, or None if it had ended already."""
        await (self.queries.session(key) if run is None else self.queries.run(key, run))
        stopped = await self.engine.committer.ask(do.Stop(key, do.CANCELLED, run, gentle=True))
        return stopped[0] if stopped else None

    async def delete(self, key: str) -> None:
        """Cancels the session's runs, waits for them to end, and forgets it."""
        ask = self.engine.committer.ask
        await self.queries.session(key)
        gentle = True  # until it is clear that messages keep coming
        with self.engine.feeds.holding(key) as feed:
            while True:
                stop = do.Stop(key, do.DELETED, count=_STOPS_AT_ONCE, gentle=gentle)
                runs, forgotten = await asyncio.gather(ask(stop), ask(do.Forget(key)))
                if forgotten:
                    break
                for run in runs:
                    if not run.ended:
                        await self._ending(feed, run.id)
                gentle = False
        self.engine.upkeep.retention.wake()

    async def retry_dead_letters(self, worker: str, only: str | None = None) -> list[Run]:
        """Sends the failed runs' messages again, each from its last checkpoint."""
        engine, revived = self.engine, []
        store, read = engine.store, engine.reading
        for dead in await read(store.dead_letters.runs, worker, engine.limits.waiting_messages):
            if only in (None, dead.id):
                for message in (await read(store.runs.messages, [dead.id])).values():
                    letter = do.Letter(dead.key, do.new_id(), message, do.node_time())
                    letter.revives = dead.id
                    try:
                        revived.append(await self.send(letter, math.inf))
                    except NotFound:
                        continue  # someone else was quicker
        return revived

    async def purge_dead_letters(self, worker: str) -> None:
        await self.engine.reading(self.engine.store.dead_letters.purge, worker)

    async def _post(self, posting: Posting, patience: float) -> Any:
        self._check_accepting(posting.letter.key)
        self.engine.intake.post(posting, patience)
        try:
            return await posting.future
        finally:
            self.engine.intake.withdraw(posting)

    async def _ending(self, feed: Feed, run_id: str) -> Batch:
        """Listens first and looks second, so that the end can't slip through in between."""
        if self.engine.feeds.closed:
            raise self.engine.feeds.closed
        future: asyncio.Future[Batch | None] = asyncio.get_running_loop().create_future()
        feed.expect_ending(run_id, future)
        try:
            feed.update(await self.queries.session(feed.key))
            run = await self.queries.run(feed.key, run_id)
            if run.last_id is None:
                return await future or await self._ending(feed, run_id)
            places = [(run.key, run.last_id)]
            for batch in await self.engine.reading(self.engine.store.log.at, places):
                return batch
            raise expired(run.last_id)
        finally:
            future.cancel()
            feed.forget_ending(run_id)

    def _check_accepting(self, key: str) -> None:
        if not self.engine.accepting:
            raise stopping()
        worker = worker_of(key)
        pool = self.engine.pools.get(worker)
        if pool and pool.failure and worker not in self.engine.upkeep.served_elsewhere:
            raise Unavailable("worker_failed", pool.failure)
