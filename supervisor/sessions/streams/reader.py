"""A cursor on one session's log. A live reader and a late one run the same code."""

import asyncio
import time
from typing import Self

from supervisord_lite.runtime.events import TERMINAL

from ...core.errors import BadRequest, NotFound, StoreFault, Unavailable
from ...core.keys import worker_of
from ...core.records import Batch, Run, Session
from ...store.read_pool import ReadPool, expired
from .feeds import Feeds

_STORE_RETRY = 0.25


class Reader:
    """A context manager. Call `seek` or `follow_run`, and then `next` until it returns None."""

    def __init__(self, key: str, feeds: Feeds, read: ReadPool, *, paced: bool) -> None:
        self.key = key
        self.paced = paced
        self.cursor = self.floor = 0
        self.taken_at = time.monotonic()
        self.run: str | None = None
        self.feed = feeds.hold(key)
        self._holders = 1
        self._feeds = feeds
        self._read = read
        self._follow = False
        self._end: int | None = None  # the id after the run's last
        self._given = 0  # the id after what `next` last gave
        self._first_page: list[Batch] = []
        self._nudged = False
        self._parking_told = -1  # the session's version when parking was last checked
        self._sleep: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def keep_open(self) -> Self:
        """Keeps the reader open after its `with` block, until one more call of `close`."""
        self._holders += 1
        return self

    def close(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.feed.readers.discard(self)
            self._feeds.let_go(self.feed)
            self._feeds.on_taken(self.key)

    @property
    def has_company(self) -> bool:
        return len(self.feed.readers) > 1

    @property
    def finished(self) -> bool:
        if self.run is not None:
            return self._end is not None and self._given >= self._end
        head = self.feed.head
        return bool(not self._follow and head and not head.pending and self._given >= head.next_id)

    async def seek(self, cursor: int | None, run_id: str | None, *, follow: bool = False) -> None:
        """Starts at `cursor`, or else with the oldest event that is kept."""
        head, run = await self._read(self._look_up, run_id)
        self.feed.update(head)
        if not head.exists and not follow:
            if cursor is not None and cursor < head.first_id:
                raise expired(cursor)
            raise unknown_session(self.key)
        if cursor is not None and cursor > head.next_id:
            problem = f"the cursor is past the end of the log, whose next id is {head.next_id}"
            raise BadRequest("bad_cursor", problem)
        if run_id is not None:
            if run is None or not head.has(run):
                if cursor is not None and cursor < head.first_id:
                    raise expired(cursor)
                raise unknown_run(run_id)
            self.run, self._end = run.id, None if run.last_id is None else run.last_id + 1
            cursor = max(cursor or 0, head.next_id if run.first_id is None else run.first_id)
        self._follow = follow
        self._attach(head.first_id if cursor is None else cursor)
        if self.cursor < head.first_id and not self.finished:
            raise expired(self.cursor)
        if not self.finished:
            await self._check_readable()

    def follow_run(self, run: Run) -> None:
        """Starts on a run that has logged nothing yet, at the moment of its acceptance."""
        assert self.feed.head
        self.run = run.id
        self._attach(self.feed.head.next_id)

    @property
    def is_parked(self) -> bool:
        """Whether the session's run is parked, and the reader has been given all that it logged."""
        head = self.feed.head
        return bool(head and head.waiting_for and self._given >= head.next_id)

    async def next(self, *, or_parked: bool = False) -> list[Batch] | None:
        """Marks the events returned so far as taken, and waits for the next. None means the end.

        The list is empty after a `nudge` and, with `or_parked`, once each time that the run parks.
        """
        feed = self.feed
        while True:
            if self.cursor < self._given:
                self.taken(self._given)
            if self.finished:
                return None
            if self.cursor < feed.next_id:
                page, self._first_page = self._first_page or feed.recent(self.cursor), []
                if batches := self._select(page or await self._read_page()):
                    return batches
                del page  # the page may be large, and the wait may be long
            elif self._feeds.closed:
                raise self._feeds.closed
            elif feed.head and feed.head.job and not feed.head.exists:
                raise expired(self.cursor)  # a later job of that name would number its events anew
            elif or_parked and self._is_newly_parked():
                return []
            elif not self._nudged:
                self._sleep = feed.changed()
                self.taken_at = float("inf")  # a reader that is waiting has not stalled
                await self._sleep
                self.taken_at = time.monotonic()
            if self._nudged:
                self._nudged = False
                return []

    def taken(self, cursor: int) -> None:
        """Counts the events before `cursor` as taken, ahead of the next call of `next`."""
        self.cursor, self.floor = cursor, max(self.floor, cursor)
        self.taken_at = time.monotonic()
        if self.paced:
            self._feeds.on_taken(self.key)

    def nudge(self) -> None:
        self._nudged = True
        if self._sleep and not self._sleep.done():
            self._sleep.set_result(None)

    def _is_newly_parked(self) -> bool:
        assert self.feed.head
        told, self._parking_told = self._parking_told, self.feed.head.version
        return self.is_parked and told != self._parking_told

    def _attach(self, cursor: int) -> None:
        assert self.feed.head
        self.cursor = self._given = cursor
        self._first_page = []
        self.floor = max(cursor, self.feed.head.next_id)
        self.taken_at = time.monotonic()
        self.feed.readers.add(self)

    async def _check_readable(self) -> None:
        """Raises any read error now, while the caller can still get it in place of a stream."""
        if self.cursor >= self.feed.next_id:
            if error := self._feeds.stuck.get(self.key):
                raise StoreFault(error.reason, error.message)
        elif not self.feed.recent(self.cursor):
            self._first_page = await self._read.page(self.key, self.cursor)

    def _look_up(self, run_id: str | None) -> tuple[Session, Run | None]:
        # The session is read before the run. So if the run has no first id yet, none of its events
        # comes before the session's `next_id`.
        store = self._read.store
        [head] = store.sessions.get([self.key]) or [Session(self.key, worker_of(self.key))]
        return head, next(iter(store.runs.get([run_id] if run_id else [])), None)

    async def _read_page(self) -> list[Batch]:
        if self.feed.head and self.cursor < self.feed.head.first_id:
            raise expired(self.cursor)
        try:
            return await self._read.page(self.key, self.cursor)
        except Unavailable as error:
            if self._feeds.closed or isinstance(error, StoreFault):
                raise
            await asyncio.sleep(_STORE_RETRY)
            return []

    def _select(self, batches: list[Batch]) -> list[Batch]:
        if batches:
            self._given = batches[-1].last_id + 1
        if self.run is None:
            return batches
        batches = [batch for batch in batches if batch.run == self.run]
        if batches and batches[-1].name in TERMINAL:
            self._end = batches[-1].last_id + 1
        return batches


def unknown_session(key: str) -> NotFound:
    return NotFound("unknown_session", f"there is no session {key!r}")


def unknown_run(run: str) -> NotFound:
    return NotFound("unknown_run", f"the session has no run {run!r}, or it has expired")
