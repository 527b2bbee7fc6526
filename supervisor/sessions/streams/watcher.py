"""Reads what other nodes have committed to the sessions that this node cares about.

The store sends hints that name the sessions that have changed, and reports when hints may have been
lost. In case a loss goes unreported, the watcher also polls. Each poll reads all of this node's
claimed sessions, and the next few of the sessions that have feeds.
"""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Protocol

from ...core.errors import StoreFault
from ...core.records import Batch, Session
from ...store.port import Hint
from ...store.read_pool import ReadPool
from ..periodic import PeriodicTask
from .feeds import Feeds

_POLL = 0.5  # seconds
_FEEDS_A_POLL = 100
_CATCH_UP_BYTES = 2**23  # for all sessions together, in one read
_SMALLEST_PAGE = 2**14
_LARGEST_PAGE = 2**20


class Listener(Protocol):
    """The rest of the node, as the watcher sees it."""

    def claimed_among(self, keys: Collection[str] | None) -> Iterable[str]:
        """Returns the sessions that this node has claimed, among `keys` if that is not None."""

    def look_for_work(self, workers: Collection[str] | None) -> None:
        """Notes that these workers (None: any worker) may have sessions to claim."""

    def sessions_changed(
        self, sessions: Collection[Session], batches: Mapping[str, Sequence[Batch]]
    ) -> None: ...


class Watcher:
    def __init__(self, read: ReadPool, feeds: Feeds, listener: Listener) -> None:
        self.task = PeriodicTask(self._refresh)
        self._read = read
        self._feeds = feeds
        self._listener = listener
        self._stale: set[str] = set()
        self._poll_at = 0.0
        self._unpolled: list[str] = []  # the feeds whose turn is yet to come

    def hinted(self, hint: Hint) -> None:
        self._listener.look_for_work(None if hint.keys is None else hint.workers)
        followed = self._feeds if hint.keys is None else filter(self._feeds.get, hint.keys)
        self.read_again([*followed, *self._listener.claimed_among(hint.keys)])

    def read_again(self, keys: Collection[str]) -> None:
        if keys:
            self._stale.update(keys)
            self.task.wake()

    async def _refresh(self) -> float:
        shared, clock = self._read.store.shared, asyncio.get_running_loop().time
        if shared and clock() >= self._poll_at:
            self._poll_at = clock() + _POLL
            self._poll()
        keys, self._stale = self._stale, set()
        if keys:
            await self._catch_up(list(keys))
        return max(self._poll_at - clock(), 0.001) if shared else 3600

    def _poll(self) -> None:
        self._unpolled = self._unpolled or list(self._feeds)
        some = self._unpolled[-_FEEDS_A_POLL:]
        del self._unpolled[-_FEEDS_A_POLL:]
        self._listener.look_for_work(None)
        self._stale.update(filter(self._feeds.get, some), self._listener.claimed_among(None))

    async def _catch_up(self, keys: list[str]) -> None:
        heads = {feed.key: feed.head for feed in self._feeds.among(keys) if feed.head}
        cursors = {feed.key: feed.next_id for feed in self._feeds.among(heads)}
        try:
            sessions, batches = await self._read(self._look_up, keys, cursors)
        except StoreFault as error:
            # Try each half separately, so that one damaged session holds up no other.
            if half := len(keys) // 2:
                await self._catch_up(keys[:half])
                await self._catch_up(keys[half:])
            elif feed := self._feeds.get(keys[0]):
                feed.fail(error)
            return
        logged = {key: list(group) for key, group in groupby(batches, attrgetter("key"))}
        gone = heads.keys() - {session.key for session in sessions}
        for feed in self._feeds.among(gone):
            # A finished job's readers are first left to take the events that are in memory.
            if (head := heads[feed.key]).job and (
                head.pending or head.timers or not feed.has_recent
            ):
                sessions.append(_expired(head))
        self._listener.sessions_changed(sessions, logged)

    def _look_up(
        self, keys: Iterable[str], cursors: dict[str, int]
    ) -> tuple[list[Session], list[Batch]]:
        store = self._read.store
        sessions = store.sessions.get(list(keys))
        behind = {
            s.key: cursors[s.key] for s in sessions if cursors.get(s.key, s.next_id) < s.next_id
        }
        size = min(max(_CATCH_UP_BYTES // (len(behind) or 1), _SMALLEST_PAGE), _LARGEST_PAGE)
        return sessions, store.log.read(behind, size)


def _expired(job: Session) -> Session:
    """Returns a stand-in for a job's session that has been removed.

    The stand-in has no stored events, so the job's readers are told that they have expired.
    """
    end = job.next_id + 1
    return Session(job.key, job.worker, job.version + 1, first_id=end, next_id=end)
