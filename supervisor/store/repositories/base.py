"""What the repositories share."""

from collections.abc import Collection

from ...core.records import Backlog
from ..database import Database
from ..schema import SESSIONS
from ..sql import ByDialect, Parameter, Statement

KEY, WORKER = SESSIONS["key"], SESSIONS["worker"]
NO_LIMIT = 2**62
TIME = Parameter("moment", float)
WORKER_OF_KEY = ByDialect(t"substr(key, 1, instr(key, '/') - 1)", t"split_part(key, '/', 1)")


class Repository:
    def __init__(self, database: Database) -> None:
        self._db = database

    def _each_worker(self, next_worker: Statement) -> list[str]:
        """Lists workers by a skip scan. `next_worker` selects the first worker after a name."""
        found = [""]
        while following := self._db.select(next_worker, found[-1]):
            found += following[0]
        return found[1:]

    def _remove_some(
        self, find: Statement, remove: Statement, runs: Collection[str], limit: int
    ) -> set[str]:
        """Removes up to `limit` rows of these runs, and returns the runs that have more.

        `find` takes a run and a limit, and selects the values that `remove` takes, the run first.
        """
        rows = self._db.select_each(find, [(run, limit + 1) for run in runs])
        self._db.write_each(remove, rows[:limit])
        return {row[0] for row in rows[limit:]}

    def _by_worker(self, totals: Statement) -> dict[str, Backlog]:
        rows = self._db.select(totals)
        return {worker: Backlog(int(count), int(size)) for worker, count, size in rows}
