"""Passes what was committed, by this node or by another, to those here who care."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from ..core.records import Batch, Session, worker_of
from ..store.port import Hint
from .commands import Claim, Release
from .ledger import Grant, Ledger
from .pool import Pool, Services
from .upkeep import Chore

_POLL = 0.5  # hints can be lost
_CATCH_UP_BYTES = 2**23  # for all sessions together, in one read
_SMALLEST_PAGE = 2**14
_LARGEST_PAGE = 2**20


class Watcher:
    def __init__(self, services: Services, pools: Mapping[str, Pool]) -> None:
        self._services = services
        self._pools = pools
        self._stale: set[str] = set()
        self._poll_at = 0.0
        self._lapses = 0  # of the lease, as of the last claim
        self.chore = Chore(self._refresh)

    def committed(self, ledger: Ledger) -> None:
        if ledger.grants:
            # A claim that was made across a lapse of the lease may be freed by others at any time.
            lapses, self._lapses = self._lapses, self._services.lease.lapses
            for grant in ledger.grants:
                if lapses == self._lapses:
                    self._pools[grant.session.worker].take(grant)
                else:
                    self._give_back(grant)
        for key, session in ledger.books.changed.items():
            self._publish(session, ledger.books.batches.get(key, ()))

    def hinted(self, hint: Hint) -> None:
        self._services.committer.look_for_work(self._pools if hint.keys is None else hint.workers)
        if stale := self._watched() if hint.keys is None else set(filter(self._watches, hint.keys)):
            self._stale |= stale
            self.chore.wake()

    def _give_back(self, grant: Grant) -> None:
        claim = Claim(grant.session.key, grant.session.claim)
        self._services.committer.submit(Release(claim, grant.work[0].run.id, unstarted=True))

    def _watched(self) -> set[str]:
        return set(self._services.feeds).union(*(pool.turns for pool in self._pools.values()))

    def _watches(self, key: str) -> bool:
        pool = self._pools.get(worker_of(key))
        return bool(self._services.feeds.get(key) or (pool and key in pool.turns))

    def _publish(self, session: Session, batches: Sequence[Batch]) -> None:
        if feed := self._services.feeds.get(session.key):
            feed.update(session, batches)
            if feed.behind:
                self._stale.add(session.key)
                self.chore.wake()
        if pool := self._pools.get(session.worker):
            pool.observe(session)

    async def _refresh(self) -> float:
        shared, clock = self._services.reading.store.shared, asyncio.get_running_loop().time
        if shared and clock() >= self._poll_at:
            self._poll_at = clock() + _POLL
            self.hinted(Hint(None, ()))
        keys, self._stale = self._stale, set()
        if keys:
            cursors = {f.key: f.next_id for f in self._services.feeds.among(keys) if f.head}
            sessions, batches = await self._services.reading(self._read, keys, cursors)
            logged = {key: list(group) for key, group in groupby(batches, attrgetter("key"))}
            for session in sessions:
                self._publish(session, logged.get(session.key, ()))
        return max(self._poll_at - clock(), 0.001) if shared else 3600

    def _read(
        self, keys: Iterable[str], cursors: dict[str, int]
    ) -> tuple[list[Session], list[Batch]]:
        store = self._services.reading.store
        sessions = store.sessions.get(list(keys))
        behind = {
            s.key: cursors[s.key] for s in sessions if cursors.get(s.key, s.next_id) < s.next_id
        }
        size = min(max(_CATCH_UP_BYTES // (len(behind) or 1), _SMALLEST_PAGE), _LARGEST_PAGE)
        return sessions, store.log.read(behind, size)
