"""The files that runs attach, in parts."""

from collections.abc import Collection, Sequence

from msgspec.structs import astuple

from ...core.records import Part
from ..schema import PARTS
from ..sql import LIMIT, Statement
from .base import Repository

_RUN, _ARTIFACT, _NUMBER = PARTS["run"], PARTS["artifact"], PARTS["number"]


class Artifacts(Repository):
    _ADD = PARTS.insert()
    _REMOVE = PARTS.delete("run", "artifact", "number")
    _READ = Statement(
        t"""SELECT data FROM {PARTS} WHERE run = {_RUN} AND artifact = {_ARTIFACT}
        AND number >= {_NUMBER} AND number < {_NUMBER} + {LIMIT} ORDER BY number""",
        _RUN,
        _ARTIFACT,
        _NUMBER,
        LIMIT,
    )
    # An artifact's description is part 0, so it is removed first. A download of a partly removed
    # artifact then fails, and does not just come out short.
    _FIRST = Statement(
        t"""SELECT run, artifact, number FROM {PARTS} WHERE run = {_RUN}
        ORDER BY number LIMIT {LIMIT}""",
        _RUN,
        LIMIT,
    )

    def add(self, parts: Sequence[Part]) -> None:
        self._db.write_each(self._ADD, list(map(astuple, parts)))

    def read(self, run: str, artifact: str, from_number: int, limit: int) -> list[bytes]:
        return [data for (data,) in self._db.select(self._READ, run, artifact, from_number, limit)]

    def remove_some(self, runs: Collection[str], limit: int) -> set[str]:
        return self._remove_some(self._FIRST, self._REMOVE, runs, limit)
