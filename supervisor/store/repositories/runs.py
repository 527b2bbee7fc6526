"""Runs, with their messages, checkpoints and logs, and what they remember of their crashes."""

from collections.abc import Collection, Mapping, Sequence
from itertools import starmap
from operator import attrgetter

from msgspec import DecodeError, json, msgpack
from msgspec.structs import astuple

from ...core.clocks import StoreTime
from ...core.records import Checkpoint, Crashes, Outcome, Run, Session, Work
from ...core.run_logs import RunLog
from ..failures import damaged
from ..schema import (
    ASKS,
    BATCHES,
    CHECKPOINTS,
    CRASHES,
    NODES,
    RUN_LOGS,
    RUNS,
    SESSIONS,
    SIGNALS,
    STEPS,
)
from ..sql import FROM_ROWS, LIMIT, Parameter, Statement, looked_up, singles
from .base import KEY, TIME, Repository

_ID, _SEQ, _IDEMPOTENCY = RUNS["id"], RUNS["seq"], RUNS["idempotency"]
_LONGEST = Parameter("longest", int)
_SELECT = t"SELECT {RUNS.fields} FROM {RUNS}"
_IS_OPEN = t"key = {KEY} AND seq >= {_SEQ} AND last_id IS NULL AND status <> 'delayed'"
_CHANGING = "id", *Run.__struct_fields__[Run.__struct_fields__.index("status") :]
_WIDTH = len(Run.__struct_fields__)
_changes_of = attrgetter(*_CHANGING)


class Runs(Repository):
    _ADD = RUNS.insert()
    _SAVE = RUNS.update(*_CHANGING)
    _NOTE_PARKED = Statement(
        t"""UPDATE {RUNS} AS t SET parked = {RUNS["parked"]} {FROM_ROWS}
        WHERE t.key = {looked_up(KEY)} AND t.seq = {_SEQ}""",
        KEY,
        _SEQ,
        RUNS["parked"],
    )
    _REMOVE_ROW = RUNS.delete("id")
    _REMOVE = (
        _REMOVE_ROW,
        *(table.delete("run") for table in (CHECKPOINTS, CRASHES, RUN_LOGS, STEPS, SIGNALS)),
        ASKS.delete("asker"),
    )
    _DELAYED = Statement(
        t"{_SELECT} WHERE key = {KEY} AND status = 'delayed' LIMIT {LIMIT}", KEY, LIMIT
    )
    _GET = Statement(t"{_SELECT} WHERE id = {_ID}", _ID)
    _WITH_IDEMPOTENCY = Statement(
        t"{_SELECT} WHERE key = {KEY} AND idempotency = {_IDEMPOTENCY}", KEY, _IDEMPOTENCY
    )
    _OPEN = Statement(t"{_SELECT} WHERE {_IS_OPEN} ORDER BY seq LIMIT {LIMIT}", KEY, _SEQ, LIMIT)
    _NEXT_WORK = Statement(
        t"""SELECT {RUNS.fields}, message, record, c.{CHECKPOINTS.fields} FROM {RUNS}
        LEFT JOIN {CHECKPOINTS} AS c ON c.run = {looked_up("id")}
        LEFT JOIN {CRASHES} AS x ON x.run = {looked_up("id")}
        WHERE {_IS_OPEN} ORDER BY seq LIMIT 1""",
        KEY,
        _SEQ,
    )
    _TOP_PRIORITY = Statement(
        t"""SELECT priority, count(*) FROM {RUNS} WHERE {_IS_OPEN}
        GROUP BY priority ORDER BY priority DESC LIMIT 1""",
        KEY,
        _SEQ,
    )
    _OUTCOME = Statement(
        t"""SELECT r.id, r.key, r.status, r.last_id, coalesce(length(b.data), length(r.error)),
            CASE WHEN b.key IS NULL THEN r.error WHEN length(b.data) <= {_LONGEST} THEN b.data END
        FROM {RUNS} AS r
        LEFT JOIN {BATCHES} AS b ON b.key = {looked_up("r.key")} AND b.last_id = r.last_id
        WHERE r.id = {_ID} AND r.seq >= (SELECT first_seq FROM {SESSIONS} WHERE key = r.key)""",
        _ID,
        _LONGEST,
    )
    _PAGE = Statement(
        t"{_SELECT} WHERE key = {KEY} AND seq >= {_SEQ} ORDER BY seq LIMIT {LIMIT}",
        KEY,
        _SEQ,
        LIMIT,
    )
    _MESSAGE = Statement(t"SELECT id, message FROM {RUNS} WHERE id = {_ID}", _ID)
    _CHECKPOINT = Statement(
        t"SELECT {CHECKPOINTS.fields} FROM {CHECKPOINTS} WHERE run = {_ID}", _ID
    )
    _SAVE_CHECKPOINT = CHECKPOINTS.upsert("run")
    _CRASHES = Statement(t"SELECT record FROM {CRASHES} WHERE run = {_ID}", _ID)
    _SAVE_CRASHES = CRASHES.upsert("run")
    _LOG = Statement(t"SELECT run, record FROM {RUN_LOGS} WHERE run = {_ID}", _ID)
    _SAVE_LOG = RUN_LOGS.upsert("run")
    _DUE = tuple(
        Statement(
            t"""{_SELECT} WHERE {column} <= {TIME} AND last_id IS NULL
            ORDER BY {column} LIMIT {LIMIT}""",
            TIME,
            LIMIT,
        )
        for column in ("deadline", "times_out_at")
    )
    _WITHOUT_CALLER = Statement(
        t"""{_SELECT} WHERE caller IS NOT NULL AND last_id IS NULL
        AND caller NOT IN (SELECT n.id FROM {NODES} AS n WHERE expires_at > {TIME})
        LIMIT {LIMIT}""",
        TIME,
        LIMIT,
    )

    def add(self, runs: Sequence[tuple[Run, bytes]]) -> None:
        self._db.write_each(self._ADD, [(*astuple(run), False, body) for run, body in runs])

    def get(self, ids: Collection[str]) -> list[Run]:
        return list(starmap(Run, self._db.select_each(self._GET, singles(_well_formed(ids)))))

    def save(self, runs: Sequence[Run]) -> None:
        self._db.write_each(self._SAVE, list(map(_changes_of, runs)))

    def with_idempotency(self, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Run]:
        runs = starmap(Run, self._db.select_each(self._WITH_IDEMPOTENCY, keys))
        return {(r.key, r.idempotency or ""): r for r in sorted(runs, key=attrgetter("seq"))}

    def open(self, sessions: Sequence[Session], limit: int) -> list[Run]:
        rows = [(session.key, session.open_seq, limit) for session in sessions]
        return list(starmap(Run, self._db.select_each(self._OPEN, rows)))

    def next_work(self, sessions: Sequence[Session]) -> list[Work]:
        rows = [(session.key, session.open_seq) for session in sessions]
        return [
            Work(Run(*row[:_WIDTH]), message, saved[0] and Checkpoint(*saved), _decoded(crashes))
            for row in self._db.select_each(self._NEXT_WORK, rows)
            for message, crashes, *saved in [row[_WIDTH:]]
        ]

    def top_priority(self, session: Session) -> tuple[int, int]:
        [(priority, count)] = self._db.select(
            self._TOP_PRIORITY, session.key, session.open_seq
        ) or [(0, 0)]
        return priority, count

    def outcomes(self, ids: Collection[str], longest: int) -> list[Outcome]:
        rows = [(run, longest) for run in _well_formed(ids)]
        return list(starmap(Outcome, self._db.select_each(self._OUTCOME, rows)))

    def delayed(self, key: str, limit: int) -> list[Run]:
        return list(starmap(Run, self._db.select(self._DELAYED, key, limit)))

    def note_parked(self, sessions: Collection[Session]) -> None:
        rows = [(session.key, session.open_seq, session.is_parked) for session in sessions]
        self._db.write_each(self._NOTE_PARKED, rows)

    def take_out(self, run: str) -> bytes:
        message = self.messages([run])[run]
        self._db.write_each(self._REMOVE_ROW, [(run,)])
        return message

    def page(self, keys: Collection[str], from_seq: int, limit: int) -> list[Run]:
        rows = [(key, from_seq, limit) for key in keys]
        return list(starmap(Run, self._db.select_each(self._PAGE, rows)))

    def messages(self, ids: Collection[str]) -> dict[str, bytes]:
        return dict(self._db.select_each(self._MESSAGE, singles(ids)))

    def checkpoint(self, run: str) -> Checkpoint | None:
        return next(starmap(Checkpoint, self._db.select(self._CHECKPOINT, run)), None)

    def save_checkpoints(self, checkpoints: Sequence[Checkpoint]) -> None:
        self._db.write_each(self._SAVE_CHECKPOINT, list(map(astuple, checkpoints)))

    def crashes(self, run: str) -> Crashes:
        [(record,)] = self._db.select(self._CRASHES, run) or [(None,)]
        return _decoded(record)

    def save_crashes(self, crashes: Mapping[str, Crashes]) -> None:
        rows = [(run, json.encode(record)) for run, record in crashes.items()]
        self._db.write_each(self._SAVE_CRASHES, rows)

    def logs(self, ids: Collection[str]) -> dict[str, RunLog]:
        rows = self._db.select_each(self._LOG, singles(ids))
        try:
            return {run: msgpack.decode(record, type=RunLog) for run, record in rows}
        except DecodeError, UnicodeError:
            raise damaged("a run's log can't be decoded") from None

    def save_logs(self, logs: Mapping[str, RunLog]) -> None:
        rows = [(run, msgpack.encode(log)) for run, log in logs.items()]
        self._db.write_each(self._SAVE_LOG, rows)

    def due(self, before: StoreTime, limit: int) -> list[Run]:
        return [Run(*row) for due in self._DUE for row in self._db.select(due, before, limit)]

    def without_caller(self, now: StoreTime, limit: int) -> list[Run]:
        return list(starmap(Run, self._db.select(self._WITHOUT_CALLER, now, limit)))

    def remove(self, ids: Collection[str]) -> None:
        for statement in self._REMOVE:
            self._db.write_each(statement, singles(ids))


def _decoded(record: bytes | None) -> Crashes:
    try:
        return json.decode(record, type=Crashes) if record else Crashes()
    except DecodeError, UnicodeError:
        raise damaged("a run's record of its crashes can't be decoded") from None


def _well_formed(ids: Collection[str]) -> list[str]:
    """Drops ids that no run can have. Callers can pass text that the database can't encode."""
    return list(filter(str.isalnum, ids))
