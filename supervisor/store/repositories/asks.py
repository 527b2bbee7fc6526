"""What runs have asked of other runs, and the notices that pass between the two."""

from collections.abc import Collection, Sequence
from itertools import starmap

from msgspec.structs import astuple

from ...core.records import Ask, Notice
from ..schema import ASKS, NOTICES
from ..sql import LIMIT, Parameter, Statement, singles
from .base import KEY, Repository

_RUN, _ASKER, _NAME, _NEW_RUN = ASKS["run"], ASKS["asker"], ASKS["name"], Parameter("new_run", str)
_NUMBER = NOTICES["number"]
_SELECT = t"SELECT {ASKS.fields} FROM {ASKS}"
_IS_OPEN = t"asker_key = {KEY} AND status = 'open'"
_OF_WAIT = t"asker = {_ASKER} AND name = {_NAME}"


class Asks(Repository):
    _ADD = ASKS.insert()
    _SAVE = ASKS.update("run", "status", "answer")
    _GET = Statement(t"{_SELECT} WHERE run = {_RUN}", _RUN)
    _OPEN = Statement(t"{_SELECT} WHERE {_IS_OPEN}", KEY)
    _ANY_OPEN = Statement(
        t"SELECT name FROM {ASKS} WHERE {_IS_OPEN} AND name = {_NAME} LIMIT 1", KEY, _NAME
    )
    _SIZE = Statement(t"SELECT sum(length(answer)) FROM {ASKS} WHERE {_OF_WAIT}", _ASKER, _NAME)
    _OF = Statement(t"{_SELECT} WHERE {_OF_WAIT} ORDER BY place", _ASKER, _NAME)
    _REMOVE = ASKS.delete("asker", "name")
    _PASS_ON = Statement(
        t"UPDATE {ASKS} SET asker = {_NEW_RUN} WHERE asker = {_ASKER} AND status = 'done'",
        _ASKER,
        _NEW_RUN,
    )

    def add(self, asks: Sequence[Ask]) -> None:
        self._db.write_each(self._ADD, list(map(astuple, asks)))

    def save(self, asks: Sequence[Ask]) -> None:
        self._db.write_each(self._SAVE, [(ask.run, ask.status, ask.answer) for ask in asks])

    def get(self, runs: Collection[str]) -> list[Ask]:
        return list(starmap(Ask, self._db.select_each(self._GET, singles(runs))))

    def open(self, keys: Collection[str]) -> list[Ask]:
        return list(starmap(Ask, self._db.select_each(self._OPEN, singles(keys))))

    def still_open(self, key: str, names: Collection[str]) -> set[str]:
        rows = self._db.select_each(self._ANY_OPEN, [(key, name) for name in names])
        return {name for (name,) in rows}

    def size(self, asker: str, name: str) -> int:
        return int(self._db.select(self._SIZE, asker, name)[0][0] or 0)

    def of(self, asker: str, name: str) -> list[Ask]:
        return list(starmap(Ask, self._db.select(self._OF, asker, name)))

    def remove(self, asker: str, name: str) -> None:
        self._db.write_each(self._REMOVE, [(asker, name)])

    def pass_on(self, asker: str, new_run: str) -> None:
        self._db.write(self._PASS_ON, asker, new_run)


class Notices(Repository):
    _ADD = NOTICES.insert("key", "run", "status", "size", "answer")
    _FIRST = Statement(
        t"""SELECT key, run, status, size, NULL, number FROM {NOTICES} WHERE key = {KEY}
        ORDER BY number LIMIT {LIMIT}""",
        KEY,
        LIMIT,
    )
    _WHOLE = Statement(t"SELECT {NOTICES.fields} FROM {NOTICES} WHERE number = {_NUMBER}", _NUMBER)
    _REMOVE = NOTICES.delete("number")
    # A skip scan: it jumps from one session's key to the next in the index.
    _KEYS = Statement(
        t"""WITH RECURSIVE each_key (target) AS (
            SELECT min(key) FROM {NOTICES}
            UNION ALL SELECT (SELECT min(key) FROM {NOTICES} WHERE key > target)
            FROM each_key WHERE target IS NOT NULL
        ) SELECT target FROM each_key WHERE target IS NOT NULL LIMIT {LIMIT}""",
        LIMIT,
    )

    def add(self, notices: Sequence[Notice]) -> None:
        self._db.write_each(self._ADD, [astuple(notice)[:-1] for notice in notices])

    def first(self, key: str, limit: int) -> list[Notice]:
        return list(starmap(Notice, self._db.select(self._FIRST, key, limit)))

    def take(self, notices: Sequence[Notice]) -> list[Notice]:
        numbers = singles(notice.number for notice in notices)
        whole = list(starmap(Notice, self._db.select_each(self._WHOLE, numbers)))
        self._db.write_each(self._REMOVE, numbers)
        return whole

    def keys(self, limit: int) -> list[str]:
        return [key for (key,) in self._db.select(self._KEYS, limit)]
