"""The steps and waits of runs, and the signals that no wait has consumed yet."""

from collections.abc import Collection, Sequence
from itertools import accumulate, starmap

from msgspec.structs import astuple

from ...core.clocks import StoreTime
from ...core.records import Signal, Step
from ..schema import SIGNALS, STEPS
from ..sql import FROM_ROWS, LIMIT, Parameter, Statement, looked_up
from .base import TIME, Repository

_RUN, _NAME, _NUMBER = STEPS["run"], STEPS["name"], STEPS["number"]
_NEW_RUN, _LAST = Parameter("new_run", str), Parameter("last", int)
_SELECT = t"SELECT {STEPS.fields} FROM {STEPS} WHERE run = {_RUN}"
IS_UNFINISHED = "status IN ('running', 'waiting', 'interrupted')"
_BY_NUMBER = "number >= 0 AND number"  # with the condition of the index `steps_in_order`
_COLUMNS_BUT_RUN = ", ".join(list(STEPS.columns)[1:])
_REPLACED = ", ".join(
    f"{name} = excluded.{name}" for name in list(STEPS.columns)[2:] if name != "first_id"
)


def _change_by_name(change: str) -> Statement:
    where = t"t.run = {looked_up(_RUN)} AND t.name = {_NAME}"
    return Statement(t"UPDATE {STEPS} AS t SET {change} {FROM_ROWS} WHERE {where}", _RUN, _NAME)


class Steps(Repository):
    _SAVE = STEPS.insert(
        ending=f"""ON CONFLICT (run, name) DO UPDATE SET {_REPLACED},
        first_id = coalesce({STEPS.name}.first_id, excluded.first_id)"""
    )
    _GET = Statement(t"{_SELECT} AND name = {_NAME}", _RUN, _NAME)
    _UNFINISHED = Statement(t"{_SELECT} AND {IS_UNFINISHED}", _RUN)
    _WAITS = t"{_SELECT} AND {IS_UNFINISHED} AND answered"
    _ENDING = Statement(
        t"""{_WAITS} = true
        UNION ALL {_WAITS} = false AND due_at <= {TIME}
        UNION ALL SELECT * FROM (
            {_WAITS} = false AND due_at > {TIME} ORDER BY due_at LIMIT 1
        ) AS next_due""",
        _RUN,
        TIME,
    )
    _ANSWERED = _change_by_name("answered = true")
    _SIZES = Statement(
        t"""SELECT number, coalesce(length(result), 0) FROM {STEPS}
        WHERE run = {_RUN} AND {_BY_NUMBER} >= {_NUMBER} ORDER BY number LIMIT {LIMIT}""",
        _RUN,
        _NUMBER,
        LIMIT,
    )
    _BETWEEN = Statement(
        t"{_SELECT} AND {_BY_NUMBER} BETWEEN {_NUMBER} AND {_LAST} ORDER BY number",
        _RUN,
        _NUMBER,
        _LAST,
    )
    _VOIDED = _change_by_name("first_id = NULL")
    _INTERRUPT = Statement(
        t"UPDATE {STEPS} SET status = 'interrupted' WHERE run = {_RUN} AND {IS_UNFINISHED}", _RUN
    )
    _COPY = Statement(
        t"""INSERT INTO {STEPS} ({STEPS.fields}) SELECT {_NEW_RUN}, {_COLUMNS_BUT_RUN} FROM {STEPS}
        WHERE run = {_RUN} AND status = 'done'""",
        _RUN,
        _NEW_RUN,
    )
    _NAMES = Statement(
        t"SELECT run, name FROM {STEPS} WHERE run = {_RUN} LIMIT {LIMIT}", _RUN, LIMIT
    )
    _REMOVE = STEPS.delete("run", "name")

    def save(self, steps: Sequence[Step]) -> None:
        self._db.write_each(self._SAVE, list(map(astuple, steps)))

    def get(self, run: str, names: Collection[str]) -> list[Step]:
        return list(starmap(Step, self._db.select_each(self._GET, [(run, name) for name in names])))

    def unfinished(self, run: str) -> list[Step]:
        return list(starmap(Step, self._db.select(self._UNFINISHED, run)))

    def ending(self, run: str, now: StoreTime) -> list[Step]:
        return list(starmap(Step, self._db.select(self._ENDING, run, now)))

    def note_answered(self, run: str, names: Collection[str]) -> None:
        self._db.write_each(self._ANSWERED, [(run, name) for name in names])

    def page(
        self, run: str, from_number: int, limit: int, size: int
    ) -> tuple[list[Step], int | None]:
        found = self._db.select(self._SIZES, run, from_number, limit + 1)
        before = accumulate((length for _, length in found), initial=0)
        count = sum(total < size for total, _ in zip(before, found[:limit], strict=False))
        rows = (
            self._db.select(self._BETWEEN, run, from_number, found[count - 1][0]) if count else []
        )
        return list(starmap(Step, rows)), found[count][0] if count < len(found) else None

    def note_voided(self, run: str, names: Collection[str]) -> None:
        self._db.write_each(self._VOIDED, [(run, name) for name in names])

    def interrupt(self, run: str) -> None:
        self._db.write(self._INTERRUPT, run)

    def copy_done(self, run: str, new_run: str) -> None:
        self._db.write(self._COPY, run, new_run)

    def remove_some(self, runs: Collection[str], limit: int) -> set[str]:
        return self._remove_some(self._NAMES, self._REMOVE, runs, limit)


class Signals(Repository):
    _ADD = SIGNALS.insert()
    _GET = Statement(
        t"SELECT {SIGNALS.fields} FROM {SIGNALS} WHERE run = {_RUN} AND name = {_NAME}", _RUN, _NAME
    )
    _COUNT = Statement(t"SELECT count(*) FROM {SIGNALS} WHERE run = {_RUN}", _RUN)
    _REMOVE = SIGNALS.delete("run", "name")
    _PASS_ON = Statement(
        t"UPDATE {SIGNALS} SET run = {_NEW_RUN} WHERE run = {_RUN}", _RUN, _NEW_RUN
    )

    def add(self, signal: Signal) -> None:
        self._db.write_each(self._ADD, [astuple(signal)])

    def get(self, run: str, names: Collection[str]) -> list[Signal]:
        rows = self._db.select_each(self._GET, [(run, name) for name in names])
        return list(starmap(Signal, rows))

    def count(self, run: str) -> int:
        return int(self._db.select(self._COUNT, run)[0][0])

    def remove(self, run: str, names: Collection[str]) -> None:
        self._db.write_each(self._REMOVE, [(run, name) for name in names])

    def pass_on(self, run: str, new_run: str) -> None:
        self._db.write(self._PASS_ON, run, new_run)
