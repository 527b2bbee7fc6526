"""Lists sessions and runs for a client or an embedded node, a page at a time."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from datetime import datetime
from typing import Any

from .address import checked_time, one_by_one

type Row = dict[str, Any]
type RowPages = AsyncGenerator[list[Row]]

PAGE = 500


class Finder(ABC):
    def sessions(self, worker: str, prefix: str = "") -> AsyncGenerator[Row]:
        """Yields the worker's sessions whose names start with `prefix`, ordered by name."""
        return one_by_one(self._session_pages(worker, prefix))

    def runs(
        self, worker: str | None = None, status: str | None = None, since: datetime | None = None
    ) -> AsyncGenerator[Row]:
        """Yields the matching runs, newest first, without their messages and results."""
        return one_by_one(self._run_pages(worker, status, checked_time("since", since)))

    @abstractmethod
    def _session_pages(self, worker: str, prefix: str) -> RowPages: ...

    @abstractmethod
    def _run_pages(
        self, worker: str | None, status: str | None, since: datetime | None
    ) -> RowPages: ...
