"""Removes what has expired or was deleted, a little at a time.

A session's log loses its oldest rows first, so the events that are kept never have a gap. A run is
removed with its terminal event, unless it failed: then it stays, without its events, until it is
discarded. Deleting a session only moves its `first_id` and `first_seq` past all of its events and
runs, which hides them at once. Sweeps then remove the rows, and finally the session's own row.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from supervisord_lite.runtime.events import TERMINAL
from supervisord_lite.runtime.values import EMPTY_STATE

from ...core.clocks import StoreTime
from ...core.records import Extent, Session
from . import commands as do
from . import timers
from .batching import BYTES_AT_ONCE, limit_by_size
from .deliveries import Deliveries
from .runs import end_run, stop
from .unit_of_work import UnitOfWork

# Limits on one step, over all of its sessions. They keep the step too small to delay the streams in
# the same commit.
SESSIONS_AT_ONCE = 100
_ROWS = 400
_PARTS = 8
_STEPS = 1000
_STOPS = 1000
AGAIN = StoreTime(0)  # a value of `sweep_at` which means that there is more to remove now


def delete(
    unit: UnitOfWork, deliveries: Deliveries, session: Session, command: do.Delete
) -> do.Deletion:
    unit.flush_runs()
    delayed = list(map(unit.track, unit.store.runs.delayed(session.key, _STOPS)))
    for run in delayed:
        if run.status == "delayed":
            end_run(unit, session, run, do.DELETED)
    if deliveries.discard_some(session) or delayed:
        return do.Deletion(False)
    if session.pending:
        stop(unit, session, do.Stop(session.key, None, do.DELETED, _STOPS, command.gentle))
    if session.pending:
        return do.Deletion(False, session.cancelling)
    timers.remove(unit, session, unit.store.timers.empty_those_for(session.key))
    _forget(unit, session)
    return do.Deletion(True)


def is_idle_since(session: Session, since: StoreTime) -> bool:
    """Whether the session has been unused since `since`.

    This is never true of a job's session, which is removed when its events expire.
    """
    is_in_use = session.pending or session.timers or session.owner is not None
    is_old = session.used_at is not None and session.used_at <= since
    return session.exists and is_old and not (is_in_use or session.job)


def retire(unit: UnitOfWork, deliveries: Deliveries, session: Session, since: StoreTime) -> None:
    """Deletes the session if it is idle and has no dead letters, and no message waits to enter it.

    Unlike `delete`, this keeps any delayed message that another session has for this one's name.
    """
    unit.flush_runs()
    if is_idle_since(session, since) and not (
        unit.store.dead_letters.has_any(session) or deliveries.are_waiting_for(session)
    ):
        _forget(unit, session)


def discard(unit: UnitOfWork, session: Session, command: do.Discard) -> None:
    if not ((run := unit.runs.get(command.run or "")) and run.error):
        return
    run.dead, run.error = False, None
    unit.touch(session, run)
    # A sweep finds runs through their events. So the run stays while its terminal event is stored,
    # even if that is already hidden.
    if not session.has_events_of(run) and not unit.store.log.at([(run.key, run.last_id or 0)]):
        unit.store.runs.remove([run.id])
        if session.job:
            session.sweep_at = AGAIN  # this may have been the job's last run


def sweep(unit: UnitOfWork, cutoffs: Mapping[str, StoreTime]) -> None:
    """Removes one batch of expired rows. A run has expired if it ended by its session's cutoff."""
    unit.flush_runs()
    rows, room = max(_ROWS // len(cutoffs), 1), BYTES_AT_ONCE
    oldest: dict[str, list[Extent]] = defaultdict(list)
    for extent in unit.store.log.oldest(cutoffs, rows):
        oldest[extent.key].append(extent)
    doomed: list[Extent] = []
    swept: list[Session] = []
    for key, cutoff in cutoffs.items():
        if room < 0:
            break
        swept.append(session := unit.sessions[key])
        session.sweep_at = AGAIN if len(oldest[key]) == rows else None
        expired = _hide_expired(unit, session, oldest[key], cutoff, room)
        if session.sweep_at is None and key in unit.batches:
            session.sweep_at = unit.now  # this transaction adds events, which the read missed
        unit.touch(session)
        doomed += expired
        room -= sum(extent.size for extent in expired)
    _remove_events(unit, doomed)
    _remove_rest(unit, [s for s in swept if s.sweep_at != AGAIN and (s.job or s.first_seq)], rows)


def _hide_expired(
    unit: UnitOfWork, session: Session, oldest: Sequence[Extent], cutoff: StoreTime, room: int
) -> list[Extent]:
    """Hides the log rows that can be removed now, and returns them.

    Sets `sweep_at` to the end time of the next run to expire.
    """
    expired = []
    for extent in oldest:
        is_hidden = extent.last_id < session.first_id
        if not is_hidden and (extent.settled is None or cutoff < extent.settled):
            session.sweep_at = extent.settled
            break
        if room < 0:
            session.sweep_at = AGAIN
            break
        expired.append(extent)
        room -= extent.size
        unit.erased |= is_hidden
        session.first_id = max(session.first_id, extent.last_id + 1)
    return expired


def _remove_events(unit: UnitOfWork, doomed: Sequence[Extent]) -> None:
    """Removes expired log rows, with their runs' artifacts and steps.

    Sweeps find artifacts and steps through the log rows, so a session's rows stay until those are
    all gone.
    """
    store = unit.store
    ends = {extent.run: extent for extent in doomed if extent.name in TERMINAL}
    doomed_runs = [run for run, end in ends.items() if not end.failed]
    left = store.artifacts.remove_some(ends, _PARTS) | store.steps.remove_some(doomed_runs, _STEPS)
    held = {ends[run].key for run in left}
    for key in held:
        unit.sessions[key].sweep_at = AGAIN
    store.runs.remove([run for run in doomed_runs if ends[run].key not in held])
    store.log.trim({extent.key: extent.last_id for extent in doomed if extent.key not in held})


def _remove_rest(unit: UnitOfWork, sessions: Sequence[Session], rows: int) -> None:
    """Removes the failed runs of deleted sessions, and ends the jobs that have no run left."""
    if not sessions:
        return
    left = unit.store.runs.page([session.key for session in sessions], 0, rows)
    deleted = [run for run in left if not unit.sessions[run.key].has(run)]
    for run in deleted:
        unit.sessions[run.key].sweep_at = AGAIN
    unit.store.runs.remove([run.id for run in limit_by_size(deleted)])
    unit.erased |= bool(deleted)
    with_runs = {run.key for run in left}
    for session in sessions:
        if session.job and session.key not in with_runs:
            _hide_all(session)


def _forget(unit: UnitOfWork, session: Session) -> None:
    _hide_all(session)
    session.sweep_at = AGAIN
    unit.set_state(session, EMPTY_STATE)
    unit.store.dead_letters.forget_refusals(session.key)


def _hide_all(session: Session) -> None:
    session.first_id, session.first_seq = session.next_id, session.next_seq
    session.handled = session.restarts = 0
