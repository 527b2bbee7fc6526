"""The changes to a stored run that all the rules share: parking, waking and ending it.

Cancels and timeouts are decided here. `stop` records a cancel, and `forced_ending` makes a
cancelled or overdue run end as cancelled or failed, whatever its attempt reports.
"""

from collections.abc import Collection, Sequence

from msgspec import json

from supervisord_lite.runtime import wire

from ...core.clocks import NodeTime, StoreTime
from ...core.lifecycles import RUN, step
from ...core.records import BACKOFF, RETRY, Ask, Notice, Run, Session
from . import commands as do
from . import priorities, timers
from .rewinds import rewind
from .unit_of_work import UnitOfWork

_PAST_DEADLINE = do.Ending("failed", "deadline", "the run's deadline has passed")
_TIMED_OUT = do.Ending("failed", "deadline", "the run took longer than its worker's run_timeout")


def end_run(
    unit: UnitOfWork, session: Session, run: Run, ending: do.Ending, at: NodeTime | None = None
) -> None:
    """Ends the run. This is the only place where a run gets its terminal event."""
    data = data_of(run.id, ending)
    if run.has_steps:
        _end_steps(unit, session, run, at)
    if run.asker:
        unit.notices.append(Notice(run.asker, run.id, ending.status, len(data), data))
    was_delayed = run.status == "delayed"
    if was_delayed:
        timers.clear_for(unit, session, run)
    else:
        unit.count(session, -1, -run.size)
    run.status = step(RUN, run.status, ending.status)
    run.last_id, run.finished, run.settled = session.next_id, at, unit.now
    if run.first_id is None:
        run.first_id = run.last_id
    if ending.status == "failed":
        run.dead, run.error = True, data
    unit.append_events(session, run.id, ending.status, 1, data, at)
    session.handled += 1
    session.used_at = unit.now
    if session.open_seq == run.seq:
        session.open_seq += 1
        if session.waiting_for:  # the run that ended was parked
            unit.set_waiting_for(session, None)
            unit.go_to_back_of_line(session)
    if not session.pending:
        session.open_seq = session.next_seq
    if session.cancelling == run.id:
        session.cancelling = None
    if session.sweep_at is None:
        session.sweep_at = unit.now
    unit.ended.append(run)
    unit.touch(session, run)
    if not was_delayed:
        priorities.remove(unit, session, run)


def data_of(run_id: str, ending: do.Ending) -> bytes:
    """Returns the data of the terminal event for that ending."""
    return ending.result or json.encode(
        {"run": run_id, "reason": ending.reason, "message": ending.message}
    )


def forced_ending(unit: UnitOfWork, session: Session, run: Run) -> do.Ending | None:
    """Returns the ending of a cancelled or overdue run, which overrides its attempt's result."""
    if session.cancelling == run.id:
        return do.CANCELLED
    if run.deadline is not None and run.deadline <= unit.now:
        return _PAST_DEADLINE
    if run.times_out_at is not None and run.times_out_at <= unit.now:
        return _TIMED_OUT
    return None


def stop(unit: UnitOfWork, session: Session, command: do.Stop) -> list[Run]:
    if command.run is None:
        runs = unit.open_runs(session, command.count)
    else:
        run = unit.open_run(command.run)
        runs = [run] if run and run.key == session.key else []
    for run in runs:
        if command.gentle and _is_claimed(session, run) and not session.revoked:
            session.cancelling = run.id  # its owner sees this, and interrupts the attempt
            unit.touch(session)
        else:
            _end_at_once(unit, session, run, forced_ending(unit, session, run) or command.ending)
    return runs


def expire(unit: UnitOfWork, session: Session, command: do.Expire) -> None:
    if (run := unit.open_run(command.run)) and (ending := forced_ending(unit, session, run)):
        _end_at_once(unit, session, run, ending)


def park(unit: UnitOfWork, session: Session, waiting_for: str, until: StoreTime | None) -> None:
    """Makes the session unclaimable until it is woken.

    The parked run stays first in its mailbox.
    """
    unit.set_waiting_for(session, waiting_for)
    session.runnable_at = until
    if until is not None:
        unit.set_timer(until)


def wake_if_due(unit: UnitOfWork, session: Session) -> None:
    if session.waiting_for and session.runnable_at is not None and session.runnable_at <= unit.now:
        session.restarts += session.waiting_for == BACKOFF
        unit.set_waiting_for(session, None)


def nudge(unit: UnitOfWork, session: Session, run_id: str, waits: Collection[str]) -> None:
    """Marks those waits as answered, and wakes the run if a wait has parked it.

    If the run is claimed, its owner sees `wakeups` change and polls the waits.
    """
    unit.store.steps.note_answered(run_id, waits)
    session.wakeups += 1
    unit.touch(session)
    if session.waiting_for not in (None, BACKOFF, RETRY):
        unit.set_waiting_for(session, None)
        unit.go_to_back_of_line(session)


def revoke(unit: UnitOfWork, session: Session) -> None:
    """Stops the owner from writing. The owner keeps the session until its attempt has ended."""
    session.revoked = True
    unit.touch(session)


def release(unit: UnitOfWork, session: Session) -> None:
    session.owner, session.revoked = None, False
    unit.touch(session)


def abandon(unit: UnitOfWork, asks: Sequence[Ask]) -> None:
    """Cancels the runs that were asked, as no one waits for them any more."""
    for ask in asks:
        ask.status = "abandoned"
        unit.notices.append(Notice(ask.key, ask.run))
    unit.store.asks.save(asks)


def _end_steps(unit: UnitOfWork, session: Session, run: Run, at: NodeTime | None) -> None:
    """Interrupts an ending run's unfinished steps, voids their events and cancels its asks."""
    if not (unfinished := unit.store.steps.unfinished(run.id)):
        return
    if logged := {one.name: one.first_id for one in unfinished if one.first_id is not None}:
        rewind(unit, session, run, wire.Void(0, min(logged.values()), list(logged), None), at)
    unit.store.steps.interrupt(run.id)
    abandon(unit, unit.store.asks.open([session.key]))


def _end_at_once(unit: UnitOfWork, session: Session, run: Run, ending: do.Ending) -> None:
    if _is_claimed(session, run):
        revoke(unit, session)
    end_run(unit, session, run, ending)


def _is_claimed(session: Session, run: Run) -> bool:
    return run.status == "running" and session.owner is not None
