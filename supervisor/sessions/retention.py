"""Removes the expired start of a session's log, a little at a time."""

from supervisord_lite.runtime.signals import TERMINAL

from ..core.clocks import StoreTime
from ..core.records import Extent, Session
from .books import Books

# One step is small enough that the streams sharing its commit don't notice.
_ROWS = 200
_BYTES = 2**21
_PARTS = 8


def sweep(books: Books, session: Session, before: StoreTime) -> None:
    """Leaves `sweep_at` at when the run ended that the next step has to wait for."""
    store = books.store
    books.flush_runs()
    oldest = store.log.oldest(session.key, _ROWS)
    doomed: list[Extent] = []
    size, again = 0, StoreTime(0)
    session.sweep_at = again if len(oldest) == _ROWS else None
    for extent in oldest:
        forgotten = extent.last_id < session.first_id
        if not forgotten and (extent.settled is None or before < extent.settled):
            session.sweep_at = extent.settled
            break
        if size > _BYTES:
            session.sweep_at = again
            break
        doomed.append(extent)
        size += extent.size
    if session.sweep_at is None and session.key in books.batches:
        session.sweep_at = books.now  # this very commit adds to the log
    books.touch(session)
    if not doomed:
        return
    session.first_id = max(session.first_id, doomed[-1].last_id + 1)
    runs = [extent.run for extent in doomed if extent.name in TERMINAL]
    if store.artifacts.remove_some(runs, _PARTS) == _PARTS:
        session.sweep_at = again
        return
    store.runs.remove(runs)
    store.log.trim(session.key, doomed[-1].last_id)
