"""The port's repositories, in the SQL that SQLite and PostgreSQL have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby, starmap
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import astuple

from ..core.clocks import StoreTime
from ..core.records import (
    Backlog,
    Batch,
    Checkpoint,
    Extent,
    Node,
    Part,
    Refusal,
    Run,
    Session,
    worker_of,
)
from .database import Database
from .port import Work

_FORGET_NODES_AFTER = 86400
_ROW_COST = 200  # bytes that a batch counts for in a page, besides its data


def _columns(record: type[Struct]) -> str:
    return ", ".join(record.__struct_fields__)


def _insert(table: str, columns: str) -> str:
    return f"INSERT INTO {table} ({columns}) SELECT :{columns.replace(', ', ', :')} {{each}}"


def _update(table: str, key: str, columns: str) -> str:
    assignments = ", ".join(f"{name} = :{name}" for name in columns.split(", ") if name != key)
    return f"UPDATE {table} AS t SET {assignments} {{each}} WHERE t.{key} = :{key}"


def _upsert(table: str, key: str, columns: str) -> str:
    changes = ", ".join(f"{name} = excluded.{name}" for name in columns.split(", ") if name != key)
    return f"{_insert(table, columns)} WHERE true ON CONFLICT ({key}) DO UPDATE SET {changes}"


def _singles(values: Collection[object]) -> list[tuple[object]]:
    return [(value,) for value in values]


SESSION = _columns(Session)
_RUN = _columns(Run)
_PLACE = "key, version, next_id, position"
_BATCH = _columns(Batch)
_RUN_CHANGES = "id, " + _RUN[_RUN.index("status") :]
_changes_of = attrgetter(*_RUN_CHANGES.split(", "))
_OF_WORKER = "key > :worker || '/' AND key < :worker || '0'"  # '0' follows '/'


class _Table:
    def __init__(self, database: Database) -> None:
        self._db = database


class Sessions(_Table):
    _GET = f"SELECT {SESSION} FROM sessions WHERE key = :key"
    _SAVE = _upsert("sessions", "key", SESSION)
    _ADVANCE = _update("sessions", "key", _PLACE)
    _SAVE_STATE = _upsert("states", "key", "key, data")
    # As two halves, each of which has an index.
    _BUSY = f"""
        SELECT {SESSION} FROM sessions WHERE owner IS NOT NULL AND pending > 0
        UNION ALL SELECT {SESSION} FROM sessions WHERE pending > 0 AND owner IS NULL"""

    def get(self, keys: Collection[str]) -> list[Session]:
        return list(starmap(Session, self._db.select_each(self._GET, "key", _singles(keys))))

    def lock(self, keys: Collection[str]) -> list[Session]:
        """Enough where a transaction locks the whole database."""
        found = {session.key: session for session in self.get(keys)}
        return [found.get(key) or Session(key, worker_of(key)) for key in keys]

    def lock_claimable(self, worker: str, limit: int) -> list[Session]:
        return self._select(
            f"""SELECT {SESSION} FROM sessions
            WHERE worker = :worker AND pending > 0 AND owner IS NULL
            ORDER BY ready_at LIMIT :count {{skip_locked}}""",
            worker=worker,
            count=limit,
        )

    def save(self, sessions: Sequence[Session]) -> None:
        self._db.write_each(self._SAVE, SESSION, list(map(astuple, sessions)))

    def advance(self, sessions: Sequence[Session]) -> None:
        # SQLite rewrites the index entries of every column that an UPDATE names.
        rows = [(one.key, one.version, one.next_id, one.position) for one in sessions]
        self._db.write_each(self._ADVANCE, _PLACE, rows)

    def states(self, keys: Collection[str]) -> dict[str, bytes]:
        sql = "SELECT key, data FROM states WHERE key = :key"
        return dict(self._db.select_each(sql, "key", _singles(keys)))

    def save_states(self, states: Mapping[str, bytes]) -> None:
        self._db.write_each(self._SAVE_STATE, "key, data", states.items())

    def busy(self, worker: str, limit: int) -> list[Session]:
        sql = f"SELECT * FROM ({self._BUSY}) AS busy WHERE worker = :worker LIMIT :count"
        return self._select(sql, worker=worker, count=limit)

    def abandoned(self, now: StoreTime, limit: int) -> list[Session]:
        # It hops from owner to owner in the index, past the sessions of those that are alive.
        return self._select(
            f"""WITH RECURSIVE each_owner (node) AS (
                SELECT min(owner) FROM sessions WHERE owner IS NOT NULL
                UNION ALL SELECT (SELECT min(owner) FROM sessions WHERE owner > node)
                FROM each_owner WHERE node IS NOT NULL
            ) SELECT {SESSION} FROM each_owner CROSS JOIN sessions WHERE owner = node
            AND node NOT IN (SELECT id FROM nodes WHERE expires_at > :now) LIMIT :count""",
            now=now,
            count=limit,
        )

    def sweepable(self, worker: str, before: StoreTime, limit: int) -> list[str]:
        sql = "SELECT key FROM sessions WHERE worker = :worker AND sweep_at <= :now LIMIT :count"
        return [key for (key,) in self._db.select(sql, worker=worker, now=before, count=limit)]

    def backlogs(self) -> dict[str, Backlog]:
        sql = f"""SELECT worker, sum(pending), sum(pending_bytes)
            FROM ({self._BUSY}) AS busy GROUP BY worker"""
        return {
            worker: Backlog(int(runs), int(size)) for worker, runs, size in self._db.select(sql)
        }

    def workers(self) -> list[str]:
        sql = """SELECT worker FROM sessions WHERE worker > :worker AND sweep_at IS NOT NULL
            ORDER BY worker LIMIT 1"""
        found = [""]
        while following := self._db.select(sql, worker=found[-1]):
            found += following[0]
        return found[1:]

    def _select(self, sql: str, **parameters: object) -> list[Session]:
        return list(starmap(Session, self._db.select(sql, **parameters)))


class Runs(_Table):
    _ADD = _insert("runs", f"{_RUN}, message")
    _SAVE = _update("runs", "id", _RUN_CHANGES)
    _SAVE_CHECKPOINT = _upsert("checkpoints", "run", _columns(Checkpoint))
    _OPEN = "WHERE key = :key AND seq >= :seq AND last_id IS NULL ORDER BY seq LIMIT :count"

    def add(self, runs: Sequence[tuple[Run, bytes]]) -> None:
        rows = [(*astuple(run), message) for run, message in runs]
        self._db.write_each(self._ADD, f"{_RUN}, message", rows)

    def get(self, ids: Collection[str]) -> list[Run]:
        sql = f"SELECT {_RUN} FROM runs WHERE id = :id"
        return list(starmap(Run, self._db.select_each(sql, "id", _singles(ids))))

    def save(self, runs: Sequence[Run]) -> None:
        self._db.write_each(self._SAVE, _RUN_CHANGES, list(map(_changes_of, runs)))

    def with_idempotency(self, keys: Collection[tuple[str, str]]) -> list[Run]:
        sql = f"SELECT {_RUN} FROM runs WHERE key = :key AND idempotency = :idempotency"
        runs = starmap(Run, self._db.select_each(sql, "key, idempotency", keys))
        return sorted(runs, key=attrgetter("seq"))

    def open(self, sessions: Sequence[Session], limit: int) -> list[Run]:
        rows = [(session.key, session.open_seq, limit) for session in sessions]
        sql = f"SELECT {_RUN} FROM runs {self._OPEN}"
        return list(starmap(Run, self._db.select_each(sql, "key, seq, count", rows)))

    def work(self, sessions: Sequence[Session], limit: int) -> list[Work]:
        rows = [(session.key, session.open_seq, limit) for session in sessions]
        sql = f"""SELECT {_RUN}, message, progress, mark, logged
            FROM runs LEFT JOIN checkpoints ON run = id {self._OPEN}"""
        return [
            Work(Run(*row[:-4]), row[-4], row[-3] and Checkpoint(row[0], *row[-3:]))
            for row in self._db.select_each(sql, "key, seq, count", rows)
        ]

    def page(self, key: str, from_seq: int, limit: int) -> list[Run]:
        sql = f"SELECT {_RUN} FROM runs WHERE key = :key AND seq >= :seq ORDER BY seq LIMIT :count"
        return list(starmap(Run, self._db.select(sql, key=key, seq=from_seq, count=limit)))

    def messages(self, ids: Collection[str]) -> dict[str, bytes]:
        sql = "SELECT id, message FROM runs WHERE id = :id"
        return dict(self._db.select_each(sql, "id", _singles(ids)))

    def checkpoint(self, run: str) -> Checkpoint | None:
        sql = f"SELECT {_columns(Checkpoint)} FROM checkpoints WHERE run = :run"
        return next(starmap(Checkpoint, self._db.select(sql, run=run)), None)

    def save_checkpoints(self, checkpoints: Sequence[Checkpoint]) -> None:
        rows = list(map(astuple, checkpoints))
        self._db.write_each(self._SAVE_CHECKPOINT, _columns(Checkpoint), rows)

    def deadlines(self, before: StoreTime, limit: int) -> list[Run]:
        sql = f"""SELECT {_RUN} FROM runs WHERE deadline <= :now AND last_id IS NULL
            ORDER BY deadline LIMIT :count"""
        return list(starmap(Run, self._db.select(sql, now=before, count=limit)))

    def remove(self, ids: Collection[str]) -> None:
        rows = _singles(ids)
        self._db.write_each("DELETE FROM runs AS t {each} WHERE t.id = :id", "id", rows)
        self._db.write_each("DELETE FROM checkpoints AS t {each} WHERE t.run = :id", "id", rows)


class Log(_Table):
    _APPEND = _insert("batches", _BATCH)

    def append(self, batches: Sequence[Batch]) -> None:
        self._db.write_each(self._APPEND, _BATCH, list(map(astuple, batches)))

    def read(self, cursors: Mapping[str, int], size: int) -> list[Batch]:
        # The running total is read only as far as the batch that fills the page.
        sql = f"""SELECT {_BATCH} FROM batches
            WHERE key = :key AND last_id BETWEEN :first_id AND coalesce((
                SELECT last_id FROM (
                    SELECT last_id, sum(length(data) + {_ROW_COST})
                        OVER (ORDER BY last_id ROWS UNBOUNDED PRECEDING) AS total
                    FROM batches WHERE key = :key AND last_id >= :first_id
                ) AS totals WHERE total >= :size LIMIT 1
            ), {2**63 - 1}) ORDER BY last_id"""
        rows = [(key, cursor, size) for key, cursor in cursors.items()]
        return list(starmap(Batch, self._db.select_each(sql, "key, first_id, size", rows)))

    def at(self, places: Collection[tuple[str, int]]) -> list[Batch]:
        sql = f"SELECT {_BATCH} FROM batches WHERE key = :key AND last_id = :last_id"
        return list(starmap(Batch, self._db.select_each(sql, "key, last_id", places)))

    def oldest(self, keys: Collection[str], limit: int) -> list[Extent]:
        sql = """SELECT b.key, b.last_id,
                length(b.data) + CASE WHEN r.last_id = b.last_id THEN r.size ELSE 0 END,
                b.run, b.name, r.settled
            FROM batches AS b LEFT JOIN runs AS r ON r.id = b.run
            WHERE b.key = :key ORDER BY b.last_id LIMIT :count"""
        rows = [(key, limit) for key in keys]
        return list(starmap(Extent, self._db.select_each(sql, "key, count", rows)))

    def trim(self, through_ids: Mapping[str, int]) -> None:
        sql = "DELETE FROM batches AS t {each} WHERE t.key = :key AND t.last_id <= :last_id"
        self._db.write_each(sql, "key, last_id", list(through_ids.items()))


class Artifacts(_Table):
    def add(self, parts: Sequence[Part]) -> None:
        columns = _columns(Part)
        self._db.write_each(_insert("parts", columns), columns, list(map(astuple, parts)))

    def read(self, run: str, artifact: str, from_number: int, limit: int) -> list[bytes]:
        sql = """SELECT data FROM parts WHERE run = :run AND artifact = :artifact
            AND number >= :number AND number < :number + :count ORDER BY number"""
        rows = self._db.select(sql, run=run, artifact=artifact, number=from_number, count=limit)
        return [data for (data,) in rows]

    def remove_some(self, runs: Collection[str], limit: int) -> set[str]:
        # Descriptions go first, so that a download is never short without an error.
        sql = (
            "SELECT run, artifact, number FROM parts WHERE run = :run ORDER BY number LIMIT :count"
        )
        parts = self._db.select_each(sql, "run, count", [(run, limit + 1) for run in runs])
        self._db.write_each(
            """DELETE FROM parts AS t {each}
            WHERE t.run = :run AND t.artifact = :artifact AND t.number = :number""",
            "run, artifact, number",
            parts[:limit],
        )
        return {run for run, _, _ in parts[limit:]}


class DeadLetters(_Table):
    _COLUMNS = f"number, {_columns(Refusal)}"
    # A deleted session's runs stay in the table until retention reaches them.
    _DEAD = f"""dead AND {_OF_WORKER}
        AND seq >= (SELECT first_seq FROM sessions AS s WHERE s.key = r.key)"""

    def note(self, refusals: Sequence[Refusal], keep: int) -> None:
        by_worker = attrgetter("worker")
        for worker, group in groupby(sorted(refusals, key=by_worker), by_worker):
            rows = list(map(astuple, group))
            [(total,)] = self._db.write(
                """INSERT INTO tallies AS t VALUES (:worker, :count) ON CONFLICT (worker)
                DO UPDATE SET refused = t.refused + :count RETURNING refused""",
                worker=worker,
                count=len(rows),
            )
            numbered = [(number, *row) for number, row in enumerate(rows, total - len(rows))]
            self._db.write_each(_insert("refusals", self._COLUMNS), self._COLUMNS, numbered)
            sql = "DELETE FROM refusals WHERE worker = :worker AND number < :number"
            self._db.write(sql, worker=worker, number=total - keep)

    def refusals(self, worker: str, limit: int) -> list[Refusal]:
        sql = f"""SELECT {_columns(Refusal)} FROM refusals WHERE worker = :worker
            ORDER BY number DESC LIMIT :count"""
        return list(starmap(Refusal, self._db.select(sql, worker=worker, count=limit)))

    def runs(self, worker: str, limit: int) -> list[Run]:
        sql = (
            f"SELECT {_RUN} FROM runs AS r WHERE {self._DEAD} ORDER BY submitted, seq LIMIT :count"
        )
        return list(starmap(Run, self._db.select(sql, worker=worker, count=limit)))

    def count(self, worker: str) -> tuple[int, int, int]:
        [(failed, kept, refused)] = self._db.select(
            f"""SELECT (SELECT count(*) FROM runs AS r WHERE {self._DEAD}),
                (SELECT count(*) FROM refusals WHERE worker = :worker),
                (SELECT refused FROM tallies WHERE worker = :worker)""",
            worker=worker,
        )
        return failed, kept, (refused or 0) - kept

    def purge(self, worker: str) -> None:
        with self._db.transaction():
            self._db.write(
                f"UPDATE runs SET dead = false WHERE dead AND {_OF_WORKER}", worker=worker
            )
            self._db.write("DELETE FROM tallies WHERE worker = :worker", worker=worker)
            self._db.write("DELETE FROM refusals WHERE worker = :worker", worker=worker)


class Nodes(_Table, ABC):
    """Each adapter has its own way with marks."""

    def announce(
        self, node: str, name: str, workers: str, serving: str, skew: float, lease: float
    ) -> None:
        # The end is reckoned on arrival, so a renewal that was held up can't shorten a later one.
        self._db.write(
            f"""INSERT INTO nodes ({_columns(Node)})
            VALUES (:id, :name, :workers, :serving, :skew, {{now}} + :lease)
            ON CONFLICT (id) DO UPDATE SET workers = :workers, serving = :serving, skew = :skew,
                expires_at = excluded.expires_at""",
            id=node,
            name=name,
            workers=workers,
            serving=serving,
            skew=skew,
            lease=lease,
        )
        # No sooner: a node that was only frozen needs its mark when it wakes.
        sql = f"DELETE FROM nodes WHERE expires_at < {{now}} - {_FORGET_NODES_AFTER} RETURNING id"
        self._forget_marks([node for (node,) in self._db.write(sql)])

    def all(self) -> list[Node]:
        sql = f"""SELECT {_columns(Node)} FROM nodes WHERE expires_at > {{now}}
            OR (name, expires_at) IN (SELECT name, max(expires_at) FROM nodes GROUP BY name)
            ORDER BY name, id"""
        return list(starmap(Node, self._db.select(sql)))

    @abstractmethod
    def _forget_marks(self, nodes: Sequence[str]) -> None: ...


class Repositories:
    def __init__(self, database: Database) -> None:
        self.sessions = Sessions(database)
        self.runs = Runs(database)
        self.log = Log(database)
        self.artifacts = Artifacts(database)
        self.dead_letters = DeadLetters(database)
