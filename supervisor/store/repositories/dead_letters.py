"""Runs that failed, and a note of each message that was refused."""

from collections.abc import Sequence
from itertools import groupby, starmap
from operator import attrgetter

from msgspec.structs import astuple

from ...core.clocks import StoreTime
from ...core.keys import worker_of
from ...core.records import Refusal, Run, Session
from ..schema import REFUSALS, RUNS, SESSIONS, TALLIES
from ..sql import LIMIT, SKIP_LOCKED, Statement, among
from .base import KEY, NO_LIMIT, TIME, WORKER, WORKER_OF_KEY, Repository

_NUMBER, _REFUSED = REFUSALS["number"], TALLIES["refused"]
_FAILED = t"{RUNS} AS r WHERE error IS NOT NULL AND {WORKER_OF_KEY} = {WORKER}"
# A deleted session's runs stay in the table until retention reaches them.
_DEAD = t"""{RUNS} AS r WHERE dead AND {WORKER_OF_KEY} = {WORKER}
    AND seq >= (SELECT first_seq FROM {SESSIONS} AS s WHERE s.key = r.key)"""
_NEWEST_FIRST = t"ORDER BY settled DESC, id DESC LIMIT {LIMIT}"
_IS_OLD = t"worker = {WORKER} AND number < {_NUMBER}"


class DeadLetters(Repository):
    _ADD = REFUSALS.insert()
    _TALLY = Statement(
        t"""INSERT INTO {TALLIES} AS t VALUES ({WORKER}, {_REFUSED}) ON CONFLICT (worker)
        DO UPDATE SET refused = t.refused + {_REFUSED} RETURNING refused""",
        WORKER,
        _REFUSED,
    )
    # It skips rows that another node is deleting, as that node may next wait for our tally.
    _DROP_OLD = Statement(
        t"""DELETE FROM {REFUSALS} WHERE worker = {WORKER} AND number {
            among(t"SELECT number FROM {REFUSALS} WHERE {_IS_OLD} {SKIP_LOCKED}")
        }""",
        WORKER,
        _NUMBER,
    )
    _FORGET = REFUSALS.delete("worker", "key")
    _PURGE = TALLIES.delete("worker"), REFUSALS.delete("worker")
    _REFUSALS = Statement(
        t"""SELECT {REFUSALS.fields} FROM {REFUSALS} WHERE worker = {WORKER}
        ORDER BY number DESC LIMIT {LIMIT}""",
        WORKER,
        LIMIT,
    )
    _RUNS = Statement(
        t"SELECT {RUNS.fields} FROM {_DEAD} ORDER BY settled, id LIMIT {LIMIT}", WORKER, LIMIT
    )
    _LATEST = Statement(
        t"""SELECT {RUNS.fields} FROM {_DEAD}
        AND (settled, id) < ({TIME}, {RUNS["id"]}) {_NEWEST_FIRST}""",
        WORKER,
        TIME,
        RUNS["id"],
        LIMIT,
    )
    _ONE_OF = Statement(
        t"SELECT id FROM {RUNS} WHERE key = {KEY} AND seq >= {RUNS['seq']} AND dead LIMIT 1",
        KEY,
        RUNS["seq"],
    )
    _FAILED_BY = Statement(
        t"""SELECT {RUNS.fields} FROM {_FAILED} AND settled <= {TIME}
        ORDER BY settled LIMIT {LIMIT}""",
        WORKER,
        TIME,
        LIMIT,
    )
    _NEXT_WORKER = Statement(
        t"""SELECT {WORKER_OF_KEY} FROM {RUNS} WHERE error IS NOT NULL
        AND {WORKER_OF_KEY} > {WORKER} ORDER BY 1 LIMIT 1""",
        WORKER,
    )
    _COUNT = Statement(
        t"""SELECT (SELECT count(*) FROM (SELECT 1 FROM {_DEAD} {_NEWEST_FIRST}) AS counted),
            (SELECT count(*) FROM {REFUSALS} WHERE worker = {WORKER}),
            (SELECT refused FROM {TALLIES} WHERE worker = {WORKER})""",
        WORKER,
        LIMIT,
    )

    def note(self, refusals: Sequence[Refusal], keep: int) -> None:
        by_worker = attrgetter("worker")
        for worker, group in groupby(sorted(refusals, key=by_worker), by_worker):
            rows = list(map(astuple, group))
            [(total,)] = self._db.write(self._TALLY, worker, len(rows))
            numbered = [(*row, number) for number, row in enumerate(rows, total - len(rows))]
            self._db.write_each(self._ADD, numbered)
            self._db.write(self._DROP_OLD, worker, total - keep)

    def refusals(self, worker: str, limit: int) -> list[Refusal]:
        return list(starmap(Refusal, self._db.select(self._REFUSALS, worker, limit)))

    def forget_refusals(self, key: str) -> None:
        self._db.write_each(self._FORGET, [(worker_of(key), key)])

    def purge_refusals(self, worker: str) -> None:
        with self._db.transaction():
            for statement in self._PURGE:
                self._db.write_each(statement, [(worker,)])

    def runs(self, worker: str, limit: int) -> list[Run]:
        return list(starmap(Run, self._db.select(self._RUNS, worker, limit)))

    def latest(self, worker: str, before: tuple[StoreTime, str], limit: int) -> list[Run]:
        return list(starmap(Run, self._db.select(self._LATEST, worker, *before, limit)))

    def has_any(self, session: Session) -> bool:
        return bool(self._db.select(self._ONE_OF, session.key, session.first_seq))

    def failed_by(self, worker: str, before: StoreTime, limit: int) -> list[Run]:
        return list(starmap(Run, self._db.select(self._FAILED_BY, worker, before, limit)))

    def workers(self) -> list[str]:
        return self._each_worker(self._NEXT_WORKER)

    def count(self, worker: str, most: int | None = None) -> tuple[int, int, int]:
        [(failed, kept, refused)] = self._db.select(self._COUNT, worker, most or NO_LIMIT)
        return failed, kept, (refused or 0) - kept
