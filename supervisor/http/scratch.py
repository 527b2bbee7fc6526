"""Lends sessions to requests that have none of their own."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ..core.errors import NotFound, Unavailable
from ..core.records import Session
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
        self._blank: set[str] = set()  # of the others, nothing is known: a kill may have left them

    @asynccontextmanager
    async def borrow(self, worker: str) -> AsyncIterator[str]:
        """Gives a session's key."""
        key = self._take(worker)
        try:
            if key not in self._blank:
                await self._wipe(key)
            self._blank.discard(key)
            with self._sessions.engine.feeds.holding(key) as feed:
                try:
                    yield key
                finally:
                    with suppress(Unavailable):
                        if not (feed.head and _is_blank(feed.head)):
                            await self._wipe(key)
                        self._blank.add(key)
        finally:
            self._free[worker].append(key)

    def _take(self, worker: str) -> str:
        if free := self._free.get(worker):
            return free.pop()
        key = self._sessions.key(worker, f"{self._prefix}-{self._made[worker]}")
        self._made[worker] += 1
        return key

    async def _wipe(self, key: str) -> None:
        with suppress(NotFound):
            if not _is_blank(await self._sessions.queries.session(key)):
                await self._sessions.delete(key)


def _is_blank(session: Session) -> bool:
    return not (session.pending or session.state_version)
