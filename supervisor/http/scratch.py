"""Lends sessions to requests that have none of their own."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ..core.errors import NotFound, Unavailable
from ..sessions.manager import Sessions


class Scratch:
    """Names are used again, because even a deleted session leaves a row that keeps its next id.

    So there are only as many as there have been requests at once. Each borrower finds no state
    and no other run. `owner` is the same at each start of this node, and differs on other nodes.
    """

    def __init__(self, sessions: Sessions, prefix: str, owner: bytes) -> None:
        self._sessions = sessions
        self._prefix = f"{prefix}-{hashlib.sha256(owner).hexdigest()[:8]}"
        self._made: Counter[str] = Counter()
        self._free: dict[str, list[str]] = defaultdict(list)
        # The version of the empty state, of those known to be blank. A kill can leave others.
        self._blank: dict[str, int] = {}

    @asynccontextmanager
    async def borrow(self, worker: str) -> AsyncIterator[str]:
        """Gives a session's key."""
        key = self._take(worker)
        try:
            if (version := self._blank.pop(key, None)) is None:
                version = await self._wipe(key)
            with self._sessions.engine.feeds.holding(key) as feed:
                try:
                    yield key
                finally:
                    head = feed.head
                    untouched = head and not head.pending and head.state_version == version
                    with suppress(Unavailable):
                        self._blank[key] = version if untouched else await self._wipe(key)
        finally:
            self._free[worker].append(key)

    def _take(self, worker: str) -> str:
        if free := self._free.get(worker):
            return free.pop()
        key = self._sessions.key(worker, f"{self._prefix}-{self._made[worker]}")
        self._made[worker] += 1
        return key

    async def _wipe(self, key: str) -> int:
        """Returns its state's version. Its log and dead letters are kept if that is all it has."""
        queries, engine = self._sessions.queries, self._sessions.engine
        with suppress(NotFound):
            if (await queries.session(key)).pending or await queries.state(key):
                await self._sessions.delete(key)
        found = await engine.reading(engine.store.sessions.get, [key])
        return found[0].state_version if found else 0
