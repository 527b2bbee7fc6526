"""The sessions' events. A row is a batch, or several that are packed (packing.py)."""

from collections.abc import Collection, Mapping, Sequence
from itertools import starmap
from operator import attrgetter

from msgspec.structs import astuple

from supervisord_lite.runtime.events import REWIND

from ...core.records import Batch, Extent, Session
from ..packing import unpack
from ..schema import BATCHES, RUNS, SESSIONS
from ..sql import LIMIT, USING_ROWS, Parameter, Statement, looked_up
from .base import KEY, Repository

_ID, _END, _SIZE = BATCHES["last_id"], Parameter("end_id", int), Parameter("size", int)
_ROW_COST = "200"  # bytes that a batch counts for in a page, besides its data
_PIECE_COST = "10"  # times the length of `pieces`, about _ROW_COST for each packed batch
_SELECT = t"SELECT {BATCHES.fields}, pieces FROM {BATCHES}"
_COUNTERS = "key", "version", "next_id", "position"
_counters_of = attrgetter(*_COUNTERS)
_NO_END = str(2**63 - 1)


class Log(Repository):
    APPEND = BATCHES.insert()
    # The running total is read only as far as the batch that fills the page.
    _READ = Statement(
        t"""{_SELECT} WHERE key = {KEY} AND last_id BETWEEN {_ID} AND coalesce((
            SELECT last_id FROM (
                SELECT last_id,
                    sum(length(data) + coalesce(length(pieces) * {_PIECE_COST}, {_ROW_COST}))
                    OVER (ORDER BY last_id ROWS UNBOUNDED PRECEDING) AS total
                FROM {BATCHES} WHERE key = {KEY} AND last_id >= {_ID}
            ) AS totals WHERE total >= {_SIZE} LIMIT 1
        ), {_NO_END}) ORDER BY last_id""",
        KEY,
        _ID,
        _SIZE,
    )
    # This sets only the log's counters, because SQLite rewrites the index entries of every column
    # that an UPDATE names.
    ADVANCE = SESSIONS.update(*_COUNTERS)
    _AT = Statement(
        t"SELECT {BATCHES.fields} FROM {BATCHES} WHERE key = {KEY} AND last_id = {_ID}", KEY, _ID
    )
    _REWINDS = Statement(
        t"""{_SELECT} WHERE key = {KEY}
        AND last_id >= {_ID} AND last_id < {_END} AND name = '{REWIND}' ORDER BY last_id""",
        KEY,
        _ID,
        _END,
    )
    _OLDEST = Statement(
        t"""SELECT b.key, b.last_id,
            length(b.data) + CASE WHEN r.last_id = b.last_id THEN r.size ELSE 0 END,
            b.run, b.name, r.settled, r.error IS NOT NULL
        FROM {BATCHES} AS b LEFT JOIN {RUNS} AS r ON r.id = {looked_up("b.run")}
        WHERE b.key = {KEY} ORDER BY b.last_id LIMIT {LIMIT}""",
        KEY,
        LIMIT,
    )
    _TRIM = Statement(
        t"""DELETE FROM {BATCHES} AS t {USING_ROWS}
        WHERE t.key = {looked_up(KEY)} AND t.last_id <= {_ID}""",
        KEY,
        _ID,
    )

    def append(self, batches: Sequence[Batch]) -> None:
        self._db.write_each(self.APPEND, [(*astuple(batch), None) for batch in batches])

    def extend(self, sessions: Sequence[Session], batches: Mapping[str, Sequence[Batch]]) -> None:
        self._db.write_each(self.ADVANCE, list(map(_counters_of, sessions)))
        self.append([batch for session in sessions for batch in batches[session.key]])

    def read(self, cursors: Mapping[str, int], size: int) -> list[Batch]:
        rows = [(key, cursor, size) for key, cursor in cursors.items()]
        found = unpack(self._db.select_each(self._READ, rows))
        return [batch for batch in found if batch.last_id >= cursors[batch.key]]

    def at(self, places: Collection[tuple[str, int]]) -> list[Batch]:
        return list(starmap(Batch, self._db.select_each(self._AT, places)))

    def rewinds(self, key: str, first_id: int, end_id: int) -> list[Batch]:
        return list(unpack(self._db.select(self._REWINDS, key, first_id, end_id)))

    def oldest(self, keys: Collection[str], limit: int) -> list[Extent]:
        rows = [(key, limit) for key in keys]
        return list(starmap(Extent, self._db.select_each(self._OLDEST, rows)))

    def trim(self, through_ids: Mapping[str, int]) -> None:
        self._db.write_each(self._TRIM, list(through_ids.items()))
