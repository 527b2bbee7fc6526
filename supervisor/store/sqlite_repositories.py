"""Repositories that combine their tables with the newer events in `sqlite_journal.py`."""

from collections.abc import Collection, Mapping, Sequence

from ..core.records import Batch, Session
from .database import Database
from .repositories.lists import Lists
from .repositories.log import Log
from .repositories.sessions import Sessions
from .sql import Statement
from .sqlite_journal import Journal


class JournalledLog(Log):
    def __init__(self, database: Database, journal: Journal) -> None:
        super().__init__(database)
        self._journal = journal

    def extend(self, sessions: Sequence[Session], batches: Mapping[str, Sequence[Batch]]) -> None:
        super().extend(self._journal.add(sessions, batches), batches)

    def read(self, cursors: Mapping[str, int], size: int) -> list[Batch]:
        stretches, found = self._journal.stretches, []
        for key, cursor in cursors.items():
            page = super().read({key: cursor}, size)
            if stretch := stretches.get(key):
                following = page[-1].last_id + 1 if page else cursor
                if not page or following >= stretch.batches[0].first_id:
                    page += [batch for batch in stretch.batches if batch.last_id >= following]
            found += page
        return found


class JournalledSessions(Sessions):
    def __init__(self, database: Database, journal: Journal) -> None:
        super().__init__(database)
        self._journal = journal

    def get(self, keys: Collection[str]) -> list[Session]:
        return self._journal.up_to_date(lambda: Sessions.get(self, keys))

    def save(self, sessions: Sequence[Session]) -> None:
        self._journal.fold([session.key for session in sessions])
        super().save(sessions)

    def _select(self, statement: Statement, *values: object) -> list[Session]:
        return self._journal.up_to_date(lambda: Sessions._select(self, statement, *values))


class JournalledLists(Lists):
    def __init__(self, database: Database, journal: Journal) -> None:
        super().__init__(database)
        self._journal = journal

    def sessions(self, first_key: str, end_key: str, limit: int) -> list[Session]:
        return self._journal.up_to_date(lambda: Lists.sessions(self, first_key, end_key, limit))
