"""Lists the runs that failed and the messages that were refused, newest first."""

import time
from collections.abc import Collection

from supervisord_lite.runtime.values import decode_json

from ..core.clocks import StoreTime, rfc3339
from ..core.keys import name_of, worker_of
from ..core.records import Run
from .engine import Engine
from .lists import Page, Place, cursor_of, place_of
from .queries import View

_ALWAYS_COUNTED = 1000  # up to this many failed runs are counted afresh on every call
_COUNTED_A_SECOND = 5000  # a larger count is cached for one second per this many runs


class DeadLetters:
    def __init__(self, engine: Engine) -> None:
        self._letters = engine.store.dead_letters
        self._read = engine.read
        self._large_counts: dict[str, tuple[int, float]] = {}  # each worker's count and its expiry

    async def of_worker(self, worker: str, limit: int) -> View:
        """Returns the worker's counts, with up to `limit` failed runs and `limit` refusals."""
        counts, (runs, _) = await self.counts(worker), await self.failed([worker], None, limit)
        return counts | {"letters": runs + await self.refused([worker], limit)}

    async def counts(self, worker: str, most: int | None = None) -> View:
        """Counts the dead letters. Counting failed runs is slow, so it stops at `most` of them."""
        failed, refused, dropped = await self._read(self._letters.count, worker, most)
        return {"worker": worker, "failed": failed, "refused": refused, "dropped": dropped}

    async def recent_counts(self, worker: str) -> View:
        """Like `counts`, for a caller that polls.

        A large count is cached, for a time in proportion to its size.
        """
        counts = await self.counts(worker, _ALWAYS_COUNTED)
        if counts["failed"] < _ALWAYS_COUNTED:
            self._large_counts.pop(worker, None)
            return counts
        failed, expires_at = self._large_counts.get(worker, (0, 0))
        if expires_at <= time.monotonic():
            failed = (await self.counts(worker))["failed"]
            self._large_counts[worker] = failed, time.monotonic() + failed / _COUNTED_A_SECOND
        return counts | {"failed": failed}

    async def failed(self, workers: Collection[str], before: str | None, limit: int) -> Page:
        place, latest = place_of(before), self._letters.latest
        runs = await self._read(lambda: [r for w in workers for r in latest(w, place, limit + 1)])
        runs.sort(key=_place, reverse=True)
        views = [
            _view(run.key, run.settled, **decode_json(run.error))
            for run in runs[:limit]
            if run.error
        ]
        return views, cursor_of(_place(runs[limit - 1])) if len(runs) > limit else None

    async def refused(self, workers: Collection[str], limit: int) -> list[View]:
        latest = self._letters.refusals
        found = await self._read(lambda: [one for w in workers for one in latest(w, limit)])
        found.sort(key=lambda refusal: refusal.refused_at, reverse=True)
        return [_view(one.key, one.refused_at, one.reason) for one in found[:limit]]


def _place(run: Run) -> Place:
    return run.settled or StoreTime(0), run.id


def _view(
    key: str, at: StoreTime | None, reason: str, message: str | None = None, run: str | None = None
) -> View:
    return {
        "worker": worker_of(key),
        "session": name_of(key),
        "run": run,
        "reason": reason,
        "message": message,
        "at": rfc3339(at),
        "retryable": run is not None,
    }
