"""Messages that are not yet due, and the stored state of each schedule."""

from collections.abc import Collection, Sequence
from itertools import starmap

from msgspec.structs import astuple

from ...core.clocks import StoreTime
from ...core.records import Tick, Timer
from ..schema import TICKS, TIMERS
from ..sql import LIMIT, SKIP_LOCKED, Parameter, Statement, among, singles
from .base import KEY, TIME, Repository

_NAME, _NUMBER, _SCHEDULE = TIMERS["name"], TIMERS["number"], TICKS["schedule"]
_SELECT = t"SELECT {TIMERS.fields} FROM {TIMERS}"
_NOTHING = Parameter("nothing", bytes)


class Timers(Repository):
    _ADD = TIMERS.insert("key", "name", "target", "run", "due_at", "size", "traceparent", "message")
    _REMOVE = TIMERS.delete("number")
    _NAMED = Statement(t"{_SELECT} WHERE key = {KEY} AND name = {_NAME}", KEY, _NAME)
    _DUE = Statement(
        t"{_SELECT} WHERE key = {KEY} AND due_at <= {TIME} ORDER BY due_at, number LIMIT {LIMIT}",
        KEY,
        TIME,
        LIMIT,
    )
    _UPCOMING = Statement(
        t"{_SELECT} WHERE due_at <= {TIME} ORDER BY due_at LIMIT {LIMIT}", TIME, LIMIT
    )
    _MESSAGE = Statement(t"SELECT message FROM {TIMERS} WHERE number = {_NUMBER}", _NUMBER)
    _EMPTY = Statement(
        t"""UPDATE {TIMERS} SET target = NULL, message = {_NOTHING} WHERE number {
            among(t"SELECT number FROM {TIMERS} WHERE target = {KEY} {SKIP_LOCKED}")
        }""",
        KEY,
        _NOTHING,
    )
    _OF = Statement(t"{_SELECT} WHERE key = {KEY} AND target IS NULL", KEY)

    def add(self, timers: Sequence[tuple[Timer, bytes]]) -> None:
        self._db.write_each(self._ADD, [(*astuple(timer)[:-1], body) for timer, body in timers])

    def named(self, key: str, names: Collection[str]) -> list[Timer]:
        rows = self._db.select_each(self._NAMED, [(key, name) for name in names])
        return list(starmap(Timer, rows))

    def due(self, key: str, before: StoreTime, limit: int) -> list[Timer]:
        return list(starmap(Timer, self._db.select(self._DUE, key, before, limit)))

    def upcoming(self, before: StoreTime, limit: int) -> list[Timer]:
        return list(starmap(Timer, self._db.select(self._UPCOMING, before, limit)))

    def messages(self, timers: Sequence[Timer]) -> list[bytes]:
        return [body for (body,) in self._db.select_each(self._MESSAGE, _numbers(timers))]

    def remove(self, timers: Sequence[Timer]) -> None:
        self._db.write_each(self._REMOVE, _numbers(timers))

    def empty_those_for(self, target: str) -> list[Timer]:
        self._db.write(self._EMPTY, target, b"")
        return list(starmap(Timer, self._db.select(self._OF, target)))


class Ticks(Repository):
    _ADD = TICKS.insert(ending="ON CONFLICT DO NOTHING")
    _SAVE = TICKS.update(*TICKS.columns)
    _REMOVE = TICKS.delete("schedule")
    _ALL = Statement(t"SELECT {TICKS.fields} FROM {TICKS}")
    _LOCK = Statement(
        t"SELECT {TICKS.fields} FROM {TICKS} WHERE schedule = {_SCHEDULE} {SKIP_LOCKED}", _SCHEDULE
    )

    def add(self, tick: Tick) -> None:
        self._db.write_each(self._ADD, [astuple(tick)])

    def lock(self, schedule: str) -> Tick | None:
        return next(starmap(Tick, self._db.select(self._LOCK, schedule)), None)

    def save(self, tick: Tick) -> None:
        self._db.write_each(self._SAVE, [astuple(tick)])

    def remove(self, schedule: str) -> None:
        self._db.write_each(self._REMOVE, [(schedule,)])

    def all(self) -> list[Tick]:
        return list(starmap(Tick, self._db.select(self._ALL)))


def _numbers(timers: Sequence[Timer]) -> list[tuple[object]]:
    return singles(timer.number for timer in timers)
