"""Pages of a session's events for a person to read, from any place and in either direction.

A stream leaves it to its client to obey rewinds. A page in the middle of a log does not hold the
rewinds that come after it, so each of its batches has `voided_from`: the lowest id from which a
later rewind voids that run's events.
"""

from collections.abc import Sequence
from contextlib import suppress

from supervisord_lite.runtime.values import decode_json

from ..core.clocks import rfc3339
from ..core.errors import Expired
from ..core.records import Batch, Session
from .engine import Engine
from .queries import Queries, View

_PAGE_BYTES = 2**20


class Transcripts:
    def __init__(self, engine: Engine, queries: Queries) -> None:
        self._queries = queries
        self._store = engine.store
        self._read = engine.read

    async def page(
        self, key: str, run_id: str | None, start: int | None, before: int | None, limit: int
    ) -> View:
        """Returns up to `limit` events: from `start` on, or else before `before`, or else the last.

        The page covers the ids in [`start`, `end`), out of those still stored, [`first_id`,
        `next_id`). With `run_id` it has only that run's events. Each value is given as JSON text.
        """
        session = await self._queries.session(key)
        first, following = 0, session.next_id
        if run_id is not None:
            run = await self._queries.run(key, run_id)
            first = following if run.first_id is None else run.first_id
            following = max(following, first) if run.last_id is None else run.last_id + 1
        kept_from = min(max(first, session.first_id), following)

        def kept(place: int) -> int:
            return min(max(place, kept_from), following)

        if start is None:
            end = following if before is None else kept(before)
            batches = await self._backwards(key, kept(end - limit), end)
            start = batches[0].first_id if batches else end
        else:
            batches = await self._forwards(key, start := kept(start), kept(start + limit))
            end = batches[-1].last_id + 1 if batches else start
        batches = [batch for batch in batches if run_id in (None, batch.run)]
        return {
            "batches": _views(batches, await self._read(self._rewinds, session, batches)),
            "start": start,
            "end": end,
            "first_id": kept_from,
            "next_id": following,
            "has_expired": first < kept_from,
        }

    async def _forwards(self, key: str, start: int, end: int) -> list[Batch]:
        """Reads the events from `start` to `end`, and stops early if the page is full."""
        batches, size = [], 0
        with suppress(Expired):  # they expired just now; the next request will say so
            async for batch in self._read.between(key, start, end):
                if batch.first_id >= end or size >= _PAGE_BYTES:
                    break
                batches.append(batch.before(end))
                size += len(batches[-1].data)
        return batches

    async def _backwards(self, key: str, start: int, end: int) -> list[Batch]:
        """Reads a page that ends at `end`.

        The log can only be read forwards, so if the page fills up early, it is read again from a
        later start.
        """
        while (batches := await self._forwards(key, start, end)) and batches[-1].last_id + 1 < end:
            start = end - (batches[-1].last_id + 1 - start)
        return batches

    def _rewinds(self, session: Session, batches: Sequence[Batch]) -> list[Batch]:
        """Reads the rewind events between the first batch and the end of the batches' runs."""
        if not (runs := self._store.runs.get({batch.run for batch in batches})):
            return []
        end = max(session.next_id if run.last_id is None else run.last_id for run in runs)
        return self._store.log.rewinds(session.key, batches[0].first_id, end)


def _views(batches: Sequence[Batch], rewinds: list[Batch]) -> list[View]:
    """Builds the batches' views, each with its `voided_from`.

    It goes from the newest back, tracking for each run the lowest id that a later rewind names.
    """
    views: list[View] = []
    voided_from: dict[str, int] = {}
    for batch in reversed(batches):
        while rewinds and rewinds[-1].first_id > batch.last_id:
            rewind = rewinds.pop()
            named = min(decode_json(line)["from"] for line in rewind.data.split(b"\n"))
            voided_from[rewind.run] = min(named, voided_from.get(rewind.run, named))
        views.append(
            {
                "id": batch.first_id,
                "run": batch.run,
                "event": batch.name,
                "step": batch.step,
                "at": rfc3339(batch.recorded_at),
                "voided_from": voided_from.get(batch.run),
                "data": batch.data.decode().split("\n"),
            }
        )
    return views[::-1]
