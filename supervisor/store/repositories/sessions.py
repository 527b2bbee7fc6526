"""Sessions, their states, and the tombstones of those that were deleted."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import starmap

from msgspec.structs import astuple

from ...core.clocks import StoreTime
from ...core.keys import worker_of
from ...core.records import BACKOFF, Backlog, Session, Tombstone
from ..schema import NODES, SESSIONS, STATES, TOMBSTONES
from ..sql import LIMIT, SKIP_LOCKED, Statement, singles
from .base import KEY, NO_LIMIT, TIME, WORKER, Repository

SELECT = t"SELECT {SESSIONS.fields} FROM {SESSIONS}"
_IN_LINE = "pending > 0 AND owner IS NULL AND waiting_for IS NULL"
# Each SELECT below is served by a partial index.
_UNDER_WAY = t"{SELECT} WHERE owner IS NOT NULL AND pending > 0 UNION ALL {SELECT} WHERE {_IN_LINE}"
_ARE_PARKED = t"{SELECT} WHERE waiting_for IS NOT NULL"
_HELD_UP = t"{SELECT} WHERE coalesce(waiting_for, '') <> '' AND pending > 1"


class Sessions(Repository):
    _GET = Statement(t"{SELECT} WHERE key = {KEY}", KEY)
    _SAVE = SESSIONS.upsert("key")
    _REMOVE, _REMOVE_STATE = SESSIONS.delete("key"), STATES.delete("key")
    _STATE = Statement(t"SELECT key, data FROM {STATES} WHERE key = {KEY}", KEY)
    _SAVE_STATE = STATES.upsert("key")
    _TOMBSTONE = Statement(
        t"SELECT {TOMBSTONES.fields} FROM {TOMBSTONES} WHERE digest = {TOMBSTONES['digest']}",
        TOMBSTONES["digest"],
    )
    _SAVE_TOMBSTONE = TOMBSTONES.upsert("digest")
    _CLAIMABLE = Statement(
        t"""{SELECT} WHERE worker = {WORKER} AND {_IN_LINE}
        ORDER BY priority DESC, runnable_at LIMIT {LIMIT} {SKIP_LOCKED}""",
        WORKER,
        LIMIT,
    )
    _PARKED = Statement(
        t"""{SELECT} WHERE waiting_for IS NOT NULL AND runnable_at <= {TIME}
        ORDER BY runnable_at LIMIT {LIMIT}""",
        TIME,
        LIMIT,
    )
    _BUSY_OF = Statement(
        t"""SELECT * FROM ({_UNDER_WAY} UNION ALL {_ARE_PARKED}) AS busy
        WHERE worker = {WORKER} LIMIT {LIMIT}""",
        WORKER,
        LIMIT,
    )
    _BACKLOGS = Statement(
        t"""SELECT worker, sum(pending), sum(pending_bytes)
        FROM ({_UNDER_WAY} UNION ALL {_HELD_UP}) AS busy GROUP BY worker"""
    )
    _COUNT_PARKED = Statement(
        t"""SELECT count(*) FROM (
            SELECT 1 FROM {SESSIONS}
            WHERE worker = {WORKER} AND waiting_for IS NOT NULL AND waiting_for <> '{BACKOFF}'
            ORDER BY waiting_for LIMIT {LIMIT}
        ) AS counted""",
        WORKER,
        LIMIT,
    )
    _NEXT_WITH_PARKED = Statement(
        t"""SELECT worker FROM {SESSIONS} WHERE worker > {WORKER} AND waiting_for IS NOT NULL
        ORDER BY worker LIMIT 1""",
        WORKER,
    )
    # A skip scan: it jumps from one owner to the next in the index, and so never reads the sessions
    # of live nodes.
    _ABANDONED = Statement(
        t"""WITH RECURSIVE each_owner (node) AS (
            SELECT min(owner) FROM {SESSIONS} WHERE owner IS NOT NULL
            UNION ALL SELECT (SELECT min(owner) FROM {SESSIONS} WHERE owner > node)
            FROM each_owner WHERE node IS NOT NULL
        ) SELECT {SESSIONS.fields} FROM each_owner CROSS JOIN {SESSIONS} WHERE owner = node
        AND node NOT IN (SELECT id FROM {NODES} WHERE expires_at > {TIME}) LIMIT {LIMIT}""",
        TIME,
        LIMIT,
    )
    _SWEEPABLE = Statement(
        t"SELECT key FROM {SESSIONS} WHERE worker = {WORKER} AND sweep_at <= {TIME} LIMIT {LIMIT}",
        WORKER,
        TIME,
        LIMIT,
    )
    _NEXT_WORKER = Statement(
        t"""SELECT worker FROM {SESSIONS} WHERE worker > {WORKER} AND sweep_at IS NOT NULL
        ORDER BY worker LIMIT 1""",
        WORKER,
    )

    def get(self, keys: Collection[str]) -> list[Session]:
        rows = starmap(Session, self._db.select_each(self._GET, singles(keys)))
        found = {session.key: session for session in rows}
        found |= self._deleted(key for key in keys if key not in found or not found[key].version)
        return [found[key] for key in keys if key in found]

    def lock(self, keys: Collection[str]) -> list[Session]:
        """Only reads the sessions, which is enough where a transaction locks the whole database."""
        found = {session.key: session for session in self.get(keys)}
        return [found.get(key) or Session(key, worker_of(key)) for key in keys]

    def assume(self, sessions: Collection[Session]) -> bool:
        return False

    def lock_claimable(self, worker: str, limit: int) -> list[Session]:
        return self._select(self._CLAIMABLE, worker, limit)

    def save(self, sessions: Sequence[Session]) -> None:
        self._db.write_each(self._SAVE, list(map(astuple, sessions)))

    def remove(self, sessions: Sequence[Session]) -> None:
        keys = singles(session.key for session in sessions)
        self._db.write_each(self._REMOVE, keys)
        self._db.write_each(self._REMOVE_STATE, keys)
        tombstones = [
            astuple(Tombstone(self._digest(s.key), s.version, s.next_id, s.next_seq, s.claim))
            for s in sessions
            if s.next_seq and not s.job
        ]
        self._db.write_each(self._SAVE_TOMBSTONE, tombstones)

    def states(self, keys: Collection[str]) -> dict[str, bytes]:
        return dict(self._db.select_each(self._STATE, singles(keys)))

    def save_states(self, states: Mapping[str, bytes]) -> None:
        self._db.write_each(self._SAVE_STATE, states.items())

    def parked(self, before: StoreTime, limit: int) -> list[Session]:
        return self._select(self._PARKED, before, limit)

    def count_parked(self, worker: str, most: int | None = None) -> int:
        return int(self._db.select(self._COUNT_PARKED, worker, most or NO_LIMIT)[0][0])

    def workers_with_parked(self) -> list[str]:
        return self._each_worker(self._NEXT_WITH_PARKED)

    def busy(self, worker: str, limit: int) -> list[Session]:
        return self._select(self._BUSY_OF, worker, limit)

    def abandoned(self, now: StoreTime, limit: int) -> list[Session]:
        return self._select(self._ABANDONED, now, limit)

    def sweepable(self, worker: str, before: StoreTime, limit: int) -> list[str]:
        return [key for (key,) in self._db.select(self._SWEEPABLE, worker, before, limit)]

    def backlogs(self) -> dict[str, Backlog]:
        return self._by_worker(self._BACKLOGS)

    def workers(self) -> list[str]:
        return self._each_worker(self._NEXT_WORKER)

    def _select(self, statement: Statement, *values: object) -> list[Session]:
        return list(starmap(Session, self._db.select(statement, *values)))

    def _deleted(self, keys: Iterable[str]) -> dict[str, Session]:
        """Returns an empty session for each key that has a tombstone, with the saved counters."""
        keys_by_digest = {self._digest(key): key for key in keys}
        found = {}
        for row in self._db.select_each(self._TOMBSTONE, singles(keys_by_digest)):
            last = Tombstone(*row)
            key = keys_by_digest[last.digest]
            found[key] = session = Session(key, worker_of(key), last.version, claim=last.claim)
            session.first_id = session.next_id = last.next_id
            session.first_seq = session.open_seq = session.next_seq = last.next_seq
        return found

    def _digest(self, key: str) -> bytes:
        return hashlib.blake2b(key.encode(), key=self._db.secret, digest_size=16).digest()
