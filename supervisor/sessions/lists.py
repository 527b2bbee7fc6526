"""Finds sessions and runs. Each page comes with a cursor for the next, or None at the end."""

import re
from collections.abc import Collection

from ..core.clocks import StoreTime, rfc3339
from ..core.errors import BadRequest
from ..core.keys import key_after, key_of, key_range
from ..core.lifecycles import LISTED_STATUSES
from .engine import Engine
from .queries import Queries, View

type Page = tuple[list[View], str | None]
type Place = tuple[StoreTime, str]  # a run's position in a list: a time and the run's id

_RUN_CURSOR = re.compile(r"(\d+\.\d+)-([0-9a-z]+)")
_END_OF_TIME = StoreTime(1e18)  # not infinity, which PostgreSQL is given as null
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class Lists:
    def __init__(self, engine: Engine, queries: Queries) -> None:
        self._queries = queries
        self._store = engine.store
        self._read = engine.read

    async def sessions(self, worker: str, prefix: str, after: str | None, limit: int) -> Page:
        """Lists the worker's sessions whose names start with `prefix`, in order of name."""
        if _UNSTORABLE.search(prefix + (after or "")):
            raise BadRequest("bad_parameter", "a session's name must be UTF-8 with no NUL")
        first, end = key_range(worker, prefix)
        if after is not None:
            first = max(first, key_after(key_of(worker, after)))
        found = await self._read(self._store.lists.sessions, first, end, limit + 1)
        views = [
            {"worker": worker, "session": session.name, "job": bool(session.job)}
            | self._queries.summary(session)
            | {"used_at": rfc3339(session.used_at)}
            for session in found[:limit]
        ]
        return views, found[limit - 1].name if len(found) > limit else None

    async def runs(
        self,
        workers: Collection[str] | None,
        status: str | None,
        since: float | None,
        before: str | None,
        limit: int,
    ) -> Page:
        """Lists the runs of those workers, or of all, newest first. `since` is a Unix time."""
        if status is not None and status not in LISTED_STATUSES:
            problem = f"{status!r} is not one of {', '.join(LISTED_STATUSES)}"
            raise BadRequest("bad_parameter", f"status: {problem}")
        store, place = self._store, place_of(before)

        def read_page() -> Page:
            among = store.lists.workers() if workers is None else workers
            earliest = StoreTime(0) if since is None else store.instant(since)
            statuses = LISTED_STATUSES if status is None else [status]
            places = store.lists.runs(among, statuses, earliest, place, limit + 1)
            runs = {run.id: run for run in store.runs.get([run for _, run in places[:limit]])}
            sessions = {one.key: one for one in store.sessions.get({r.key for r in runs.values()})}
            listed = (runs[run] for _, run in places if run in runs)
            views = [
                self._queries.outline(sessions[run.key], run, run.error)
                for run in listed
                if run.key in sessions
            ]
            return views, cursor_of(places[limit - 1]) if len(places) > limit else None

        return await self._read(read_page)


def cursor_of(place: Place) -> str:
    return "{!r}-{}".format(*place)


def place_of(cursor: str | None) -> Place:
    if cursor is None:
        return _END_OF_TIME, ""
    if not (parts := _RUN_CURSOR.fullmatch(cursor)):
        raise BadRequest("bad_cursor", "before: not a valid cursor; use the previous page's `next`")
    return StoreTime(float(parts[1])), parts[2]
