"""Pages of sessions and of runs. Each is read along an index, so its cost depends on its size."""

from collections.abc import Collection
from itertools import starmap

from ...core.clocks import StoreTime
from ...core.records import Run, Session
from ..schema import RUNS, SESSIONS
from ..sql import LIMIT, Parameter, Statement
from .base import KEY, TIME, WORKER, WORKER_OF_KEY, Repository

# A parked run is stored as waiting. The index `runs_listed` has this same expression.
_LISTED_AS = "(CASE WHEN parked AND status = 'waiting' THEN 'parked' ELSE status END)"
_END, _SINCE = Parameter("end_key", str), Parameter("since", float)
_ID, _STATUS = RUNS["id"], RUNS["status"]
_FIRST, _BEFORE = Parameter("first_number", int), Parameter("end_number", int)


class Lists(Repository):
    _SESSIONS = Statement(
        t"""SELECT {SESSIONS.fields} FROM {SESSIONS}
        WHERE key >= {KEY} AND key < {_END} AND next_seq > first_seq ORDER BY key LIMIT {LIMIT}""",
        KEY,
        _END,
        LIMIT,
    )
    _RUNS = Statement(
        t"""SELECT submitted, id FROM {RUNS} AS r
        WHERE {WORKER_OF_KEY} = {WORKER} AND {_LISTED_AS} = {_STATUS}
        AND submitted >= {_SINCE} AND (submitted, id) < ({TIME}, {_ID})
        AND (SELECT r.seq >= first_seq FROM {SESSIONS} AS s WHERE s.key = r.key)
        ORDER BY submitted DESC, id DESC LIMIT {LIMIT}""",
        WORKER,
        _STATUS,
        _SINCE,
        TIME,
        _ID,
        LIMIT,
    )
    _RUNS_OF = Statement(
        t"""SELECT {RUNS.fields} FROM {RUNS} WHERE key = {KEY}
        AND seq >= {_FIRST} AND seq < {_BEFORE} ORDER BY seq DESC LIMIT {LIMIT}""",
        KEY,
        _FIRST,
        _BEFORE,
        LIMIT,
    )
    _NEXT_WORKER = Statement(
        t"SELECT {WORKER_OF_KEY} FROM {RUNS} WHERE {WORKER_OF_KEY} > {WORKER} ORDER BY 1 LIMIT 1",
        WORKER,
    )

    def sessions(self, first_key: str, end_key: str, limit: int) -> list[Session]:
        return list(starmap(Session, self._db.select(self._SESSIONS, first_key, end_key, limit)))

    def runs(
        self,
        workers: Collection[str],
        statuses: Collection[str],
        since: StoreTime,
        before: tuple[StoreTime, str],
        limit: int,
    ) -> list[tuple[StoreTime, str]]:
        rows = [(one, status, since, *before, limit) for one in workers for status in statuses]
        # A set, as a run whose status changes between two of the reads is found by both.
        return sorted(set(map(tuple, self._db.select_each(self._RUNS, rows))), reverse=True)[:limit]

    def runs_of(self, session: Session, before: int, limit: int) -> list[Run]:
        rows = self._db.select(self._RUNS_OF, session.key, session.first_seq, before, limit)
        return list(starmap(Run, rows))

    def workers(self) -> list[str]:
        return self._each_worker(self._NEXT_WORKER)
