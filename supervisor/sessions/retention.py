"""Removes the expired start of sessions' logs, a little at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from supervisord_lite.runtime.events import TERMINAL

from ..core.clocks import StoreTime
from ..core.records import Extent, Session
from .books import Books

# One step, over all its sessions, is small enough that the streams sharing its commit don't notice.
SESSIONS_AT_ONCE = 100
_ROWS = 400
_BYTES = 2**21
_PARTS = 8
_AGAIN = StoreTime(0)


def sweep(books: Books, cutoffs: Mapping[str, StoreTime]) -> None:
    """Takes one step. Runs that ended by their session's cutoff have expired."""
    store = books.store
    books.flush_runs()
    rows, room = max(_ROWS // len(cutoffs), 1), _BYTES
    oldest: dict[str, list[Extent]] = defaultdict(list)
    for extent in store.log.oldest(cutoffs, rows):
        oldest[extent.key].append(extent)
    doomed: list[Extent] = []
    for key, cutoff in cutoffs.items():
        if room < 0:
            break
        session = books.sessions[key]
        session.sweep_at = _AGAIN if len(oldest[key]) == rows else None
        expired = _expire(session, oldest[key], cutoff, room)
        if session.sweep_at is None and key in books.batches:
            session.sweep_at = books.now  # this very commit adds to the log
        books.touch(session)
        doomed += expired
        room -= sum(extent.size for extent in expired)
    _remove(books, doomed)


def _expire(
    session: Session, oldest: Sequence[Extent], cutoff: StoreTime, room: int
) -> list[Extent]:
    """Hides those that can go now. `sweep_at` becomes the end of the run that must expire next."""
    expired = []
    for extent in oldest:
        forgotten = extent.last_id < session.first_id
        if not forgotten and (extent.settled is None or cutoff < extent.settled):
            session.sweep_at = extent.settled
            break
        if room < 0:
            session.sweep_at = _AGAIN
            break
        expired.append(extent)
        room -= extent.size
        session.first_id = max(session.first_id, extent.last_id + 1)
    return expired


def _remove(books: Books, doomed: Sequence[Extent]) -> None:
    """A session's rows stay for as long as its artifacts do, since they are what leads to them."""
    store = books.store
    keys_by_run = {extent.run: extent.key for extent in doomed if extent.name in TERMINAL}
    held = {keys_by_run[run] for run in store.artifacts.remove_some(keys_by_run, _PARTS)}
    for key in held:
        books.sessions[key].sweep_at = _AGAIN
    store.runs.remove([run for run, key in keys_by_run.items() if key not in held])
    store.log.trim({extent.key: extent.last_id for extent in doomed if extent.key not in held})
