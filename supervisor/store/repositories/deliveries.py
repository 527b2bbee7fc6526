"""Messages from handlers and timers that have yet to enter their mailboxes."""

from collections.abc import Collection, Mapping, Sequence
from itertools import starmap

from msgspec.structs import astuple

from ...core.records import Backlog, Delivery
from ..schema import DELIVERIES, SESSIONS
from ..sql import LIMIT, Statement, singles
from .base import KEY, WORKER, WORKER_OF_KEY, Repository

_NUMBER, _RUN = DELIVERIES["number"], DELIVERIES["run"]
_KEY_AFTER = t"SELECT key FROM {DELIVERIES} WHERE key >"


class Deliveries(Repository):
    _ADD = DELIVERIES.insert(*(name for name in DELIVERIES.columns if name != "number"))
    _REMOVE = DELIVERIES.delete("key", "number")
    _FIRST = Statement(
        t"""SELECT {DELIVERIES.fields} FROM {DELIVERIES} WHERE key = {KEY}
        ORDER BY number LIMIT {LIMIT}""",
        KEY,
        LIMIT,
    )
    _MESSAGE = Statement(
        t"SELECT message FROM {DELIVERIES} WHERE key = {KEY} AND number = {_NUMBER}", KEY, _NUMBER
    )
    _OF_RUN = Statement(t"SELECT {DELIVERIES.fields} FROM {DELIVERIES} WHERE run = {_RUN}", _RUN)
    _BACKLOGS = Statement(
        t"SELECT {WORKER_OF_KEY}, count(*), sum(size) FROM {DELIVERIES} GROUP BY 1"
    )
    # A skip scan: it jumps from one session's key to the next in the index. '0' is the character
    # after '/'.
    _DELIVERABLE = Statement(
        t"""WITH RECURSIVE each_key (target) AS (
            SELECT ({_KEY_AFTER} {WORKER} || '/' ORDER BY key LIMIT 1)
            UNION ALL SELECT ({_KEY_AFTER} target ORDER BY key LIMIT 1)
            FROM each_key WHERE target < {WORKER} || '0'
        ) SELECT target FROM each_key WHERE target < {WORKER} || '0'
        AND NOT coalesce((SELECT has_deliveries FROM {SESSIONS} WHERE key = target), false)
        LIMIT {LIMIT}""",
        WORKER,
        LIMIT,
    )

    def add(self, messages: Sequence[tuple[Delivery, bytes]]) -> None:
        rows = [(delivery.key, *astuple(delivery)[2:], body) for delivery, body in messages]
        self._db.write_each(self._ADD, rows)

    def of_runs(self, runs: Collection[str]) -> list[Delivery]:
        return list(starmap(Delivery, self._db.select_each(self._OF_RUN, singles(runs))))

    def first(self, limits: Mapping[str, int]) -> list[Delivery]:
        return list(starmap(Delivery, self._db.select_each(self._FIRST, limits.items())))

    def messages(self, deliveries: Sequence[Delivery]) -> list[bytes]:
        return [body for (body,) in self._db.select_each(self._MESSAGE, _rows(deliveries))]

    def remove(self, deliveries: Sequence[Delivery]) -> None:
        self._db.write_each(self._REMOVE, _rows(deliveries))

    def deliverable(self, worker: str, limit: int) -> list[str]:
        return [key for (key,) in self._db.select(self._DELIVERABLE, worker, limit)]

    def backlogs(self) -> dict[str, Backlog]:
        return self._by_worker(self._BACKLOGS)


def _rows(deliveries: Sequence[Delivery]) -> list[tuple[str, int]]:
    return [(delivery.key, delivery.number) for delivery in deliveries]
