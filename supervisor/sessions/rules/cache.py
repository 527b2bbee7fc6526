"""An LRU cache of sessions as this node last committed them, which saves reading them back."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from ...core.records import Run, Session, Work

_SESSIONS = 3000
_DOUBTED_FOR = 500  # commits for which the cache is distrusted after a stale entry is found
_BYTES = 2**24  # the cache's size, plus room for one state of the largest size
_LONGEST_MESSAGE = 2**12  # bytes; runs with longer messages are not cached
_RUN_BYTES = _LONGEST_MESSAGE + 1000  # the size that is assumed for each cached run


class Cached(Struct, gc=False):
    session: Session
    state: bytes | None  # None if the state is not cached
    work: dict[str, Work]  # some of its open runs, by id, oldest first
    size: int = 0


class Cache:
    """Transactions work on copies of the entries, which are updated only after a commit."""

    def __init__(self, largest_state: int) -> None:
        self._room = _BYTES + largest_state
        self._entries: OrderedDict[str, Cached] = OrderedDict()
        self._size = 0
        self._doubted_for = 0
        self.get = self._entries.get

    @property
    def is_trusted(self) -> bool:
        """Whether to assume that no other node has changed the cached sessions."""
        return self._doubted_for <= 0

    def doubt(self) -> None:
        """Distrusts the cache for a while. Call it when an entry turns out to be stale."""
        self._doubted_for = _DOUBTED_FOR

    def clear(self) -> None:
        self._entries.clear()
        self._size = 0

    def forget(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= entry.size

    def keep(
        self,
        sessions: Mapping[str, Session],
        current: Mapping[str, Cached],
        states: Mapping[str, bytes],
        work: Mapping[str, Mapping[str, Work]],
        runs: Iterable[Run],
    ) -> None:
        """Updates the cache after a commit.

        `current` has the entries that were valid at its start.
        """
        self._doubted_for -= 1
        entries = self._entries
        for key, session in sessions.items():
            old, state = entries.pop(key, None), states.get(key)
            if old:
                self._size -= old.size
                if state is None and old.session.state_version == session.state_version:
                    state = old.state
            if session.job and not session.pending:  # a finished job is not used again
                continue
            open_runs = current[key].work if key in current else {}
            for run_id, one in work[key].items() if key in work else ():
                if one.run.size <= _LONGEST_MESSAGE:
                    open_runs[run_id] = one
            size = len(state or b"") + len(open_runs) * _RUN_BYTES
            entries[key] = Cached(session, state, open_runs, size)
            self._size += size
        for run in runs:
            entry = entries.get(run.key) if run.key in sessions else None
            if entry and (known := entry.work.get(run.id)):
                if run.last_id is not None:
                    del entry.work[run.id]
                    entry.size -= _RUN_BYTES
                    self._size -= _RUN_BYTES
                elif known.run is not run:
                    entry.work[run.id] = Work(run, known.message, known.checkpoint)
        while self._size > self._room or len(entries) > _SESSIONS:
            self._size -= entries.popitem(last=False)[1].size
