"""Messages from handlers that have yet to enter their mailboxes."""

from collections.abc import Mapping, Sequence
from itertools import starmap

from ...core.clocks import NodeTime
from ...core.records import Backlog, Delivery
from ..schema import DELIVERIES, SESSIONS
from ..sql import LIMIT, Statement
from .base import KEY, WORKER, WORKER_OF_KEY, Repository

_NUMBER = DELIVERIES["number"]
_KEY_AFTER = t"SELECT key FROM {DELIVERIES} WHERE key >"


class Deliveries(Repository):
    _ADD = DELIVERIES.insert("key", "size", "accepted", "message")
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
    _BACKLOGS = Statement(
        t"SELECT {WORKER_OF_KEY}, count(*), sum(size) FROM {DELIVERIES} GROUP BY 1"
    )
    # It hops from session to session in the index. '0' is the character after '/'.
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

    def add(self, messages: Sequence[tuple[str, bytes, NodeTime | None]]) -> None:
        self._db.write_each(self._ADD, [(key, len(body), at, body) for key, body, at in messages])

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
