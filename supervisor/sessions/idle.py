"""Deletes the sessions that have been idle for their worker's `keep_sessions`.

All of such a worker's sessions are scanned periodically. An index of idle sessions would avoid the
scan, but every run of every worker would pay to keep that index up to date.
"""

import asyncio

from ..core.keys import key_after, key_range
from ..store.read_pool import ReadPool
from .commit.queue import CommitQueue
from .periodic import throttled
from .rules import commands as do
from .rules.policy import Policy
from .rules.retention import SESSIONS_AT_ONCE, is_idle_since

_SOONEST, _LATEST = 0.25, 3600.0  # seconds between two scans


async def retire_idle_sessions(policy: Policy, read: ReadPool, commits: CommitQueue) -> float:
    """Scans the sessions once, and returns the seconds until the next scan."""
    keeps = {name: one.keep_sessions for name, one in policy.workers.items() if one.keep_sessions}
    for worker, keep in keeps.items():
        first, end = key_range(worker, "")
        while page := await read(read.store.lists.sessions, first, end, SESSIONS_AT_ONCE):
            since = await read(read.store.now) + -keep
            if policy.worker(worker).keep_sessions != keep:
                break  # a reload has changed the setting
            idle = [session.key for session in page if is_idle_since(session, since)]
            retirements = (commits.ask(do.Retire(key, since)) for key in idle)
            # A deletion that fails is tried again by the next scan.
            await throttled(asyncio.gather(*retirements, return_exceptions=True))
            first = key_after(page[-1].key)
    return max(min([_LATEST, *(keep / 4 for keep in keeps.values())]), _SOONEST)
