"""Fan-out: the newest committed events of each session that has a reader or waiter here.

A session has a feed only while a reader or a caller holds it. Each commit adds its events to the
feed and wakes the readers, who all take them from memory. A feed keeps only the latest events, and
a reader that has fallen further behind reads the same events from the store.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Protocol

from supervisord_lite.runtime.events import TERMINAL

from ...core.errors import Error
from ...core.records import Batch, Session
from ...store.read_pool import PAGE
from ..commit.queue import resolve

# Readers that are further behind are served from the store.
_FEED_BYTES = 2**21
_ALL_FEEDS_BYTES = 2**26
_BATCH_OVERHEAD = 300

STALLED_AFTER = 30.0  # a reader that takes nothing for this many seconds has stalled


class Position(Protocol):
    """How far a reader has got."""

    cursor: int  # the next id it will take
    floor: int  # the cursor, or the log's end when the reader attached if that is later
    taken_at: float


class Feed:
    def __init__(self, key: str, feeds: Feeds) -> None:
        self.key = key
        self.head: Session | None = None
        self.next_id = 0  # the feed has seen every event from its creation up to this id
        self.ahead = False  # whether the last update was older than what the feed already had
        self.readers: set[Position] = set()
        self.holders = 0
        self._feeds = feeds
        self._recent: list[Batch] = []  # consecutive batches that end just before `next_id`
        self._size = 0
        self._sleepers: list[asyncio.Future[None]] = []
        self._endings: dict[str, list[asyncio.Future[Batch | None]]] = {}

    @property
    def behind(self) -> bool:
        """Whether another node has logged events that the feed has not seen yet."""
        return self.head is not None and self.next_id < self.head.next_id

    @property
    def has_recent(self) -> bool:
        return bool(self._recent)

    def update(self, head: Session, batches: Sequence[Batch] = ()) -> None:
        if self.head is None:
            self.next_id = batches[0].first_id if batches else head.next_id
        self.ahead = self.head is not None and (
            self.head.version > head.version or self.next_id > head.next_id
        )
        if self.head is None or self.head.version < head.version:
            self.head = head
        for batch in batches:
            if batch.name in TERMINAL:
                for future in self._endings.pop(batch.run, ()):
                    resolve(future, batch)
            if batch.first_id == self.next_id:
                self.next_id = batch.last_id + 1
                if self.readers:
                    self._recent.append(batch)
                    self._grow(len(batch.data) + _BATCH_OVERHEAD)
                else:
                    self.drop_recent()
        if self.next_id < self.head.first_id:
            self.wake_ending_waiters(None)
            self.next_id = self.head.first_id
            self.drop_recent()
        self.wake()

    def recent(self, cursor: int) -> list[Batch]:
        """A page of events from `cursor`, or none if those are not in memory."""
        recent, size = self._recent, 0
        if not recent or cursor < recent[0].first_id:
            return []
        start = end = bisect_left(recent, cursor, key=attrgetter("last_id"))
        while end < len(recent) and size < PAGE:
            size += len(recent[end].data)
            end += 1
        return [recent[start].since(cursor), *recent[start + 1 : end]] if end > start else []

    def changed(self) -> asyncio.Future[None]:
        """Returns a future that resolves at the next change, for a reader that has caught up.

        Once every reader has caught up, the events in memory are dropped.
        """
        if len(self._sleepers) + 1 >= len(self.readers):
            self._sleepers = [sleeper for sleeper in self._sleepers if not sleeper.done()]
            if len(self._sleepers) + 1 >= len(self.readers):
                self.drop_recent()
        self._sleepers.append(future := asyncio.get_running_loop().create_future())
        return future

    def wake(self) -> None:
        sleepers, self._sleepers = self._sleepers, []
        for sleeper in sleepers:
            if not sleeper.done():
                sleeper.set_result(None)

    def fail(self, error: Error) -> None:
        """Raises the error in every reader and caller that is waiting on the feed now."""
        self.wake_ending_waiters(error)
        sleepers, self._sleepers = self._sleepers, []
        for sleeper in sleepers:
            resolve(sleeper, error)

    def expect_ending(self, run: str, future: asyncio.Future[Batch | None]) -> None:
        """Has the future resolve to the run's terminal event, or to None if that may be missed."""
        self._endings.setdefault(run, []).append(future)

    def forget_ending(self, run: str) -> None:
        if run in self._endings and all(future.done() for future in self._endings[run]):
            del self._endings[run]

    def backlog(self, next_id: int) -> int:
        """How many events the slowest reader has yet to take.

        Stalled readers are ignored, and so are events from before a reader attached.
        """
        stalled = time.monotonic() - STALLED_AFTER
        floors = (reader.floor for reader in self.readers if reader.taken_at > stalled)
        return max(next_id - min(floors, default=next_id), 0)

    def wake_ending_waiters(self, error: Error | None) -> None:
        endings, self._endings = self._endings, {}
        for futures in endings.values():
            for future in futures:
                resolve(future, error)

    def drop_recent(self) -> None:
        self._feeds.size -= self._size
        self._recent, self._size = [], 0

    def _grow(self, size: int) -> None:
        self._size += size
        self._feeds.size += size
        if self._size > _FEED_BYTES or self._feeds.size > _ALL_FEEDS_BYTES:
            older = (len(self._recent) + 1) // 2
            freed = sum(len(batch.data) + _BATCH_OVERHEAD for batch in self._recent[:older])
            del self._recent[:older]
            self._size -= freed
            self._feeds.size -= freed


class Feeds:
    """A feed lasts for as long as someone holds it, so idle sessions take no memory."""

    def __init__(self, on_taken: Callable[[str], None]) -> None:
        self.on_taken = on_taken  # called when a session's reader advances or leaves
        self.size = 0
        self.closed: Error | None = None
        self.stuck: dict[str, Error] = {}  # sessions whose writes the store refuses, and why
        self._feeds: dict[str, Feed] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._feeds)

    def get(self, key: str) -> Feed | None:
        return self._feeds.get(key)

    def hold(self, key: str) -> Feed:
        feed = self._feeds.get(key) or self._feeds.setdefault(key, Feed(key, self))
        feed.holders += 1
        return feed

    def let_go(self, feed: Feed) -> None:
        feed.holders -= 1
        if not feed.holders:
            feed.drop_recent()
            del self._feeds[feed.key]

    @contextmanager
    def holding(self, key: str) -> Iterator[Feed]:
        feed = self.hold(key)
        try:
            yield feed
        finally:
            self.let_go(feed)

    def backlog(self, session: Session) -> int:
        feed = self._feeds.get(session.key)
        return feed.backlog(session.next_id) if feed else 0

    def publish(
        self, sessions: Iterable[Session], batches: Mapping[str, Sequence[Batch]]
    ) -> list[str]:
        """Adds a commit to the feeds.

        Returns the keys of the feeds that are still missing events.
        """
        behind = []
        for session in sessions:
            if feed := self._feeds.get(session.key):
                feed.update(session, batches.get(session.key, ()))
                if feed.behind:
                    behind.append(session.key)
        return behind

    def among(self, keys: Iterable[str]) -> list[Feed]:
        return [self._feeds[key] for key in keys if key in self._feeds]

    def close(self, error: Error) -> None:
        self.closed = error
        for feed in self._feeds.values():
            feed.wake_ending_waiters(error)
            feed.wake()
