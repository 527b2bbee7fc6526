"""Decides what follows a crash: another attempt at once, a backoff, or the run's failure.

Everything that the decision depends on is stored with the run, so a restart of the node, or a move
to another node, neither refills a budget nor shortens a backoff.
"""

import random

from msgspec.structs import replace

from ...core.records import BACKOFF, Crashes, Run, Session
from ...core.restarts import Budget, WorkerRestart
from . import commands as do
from .runs import end_run, forced_ending, park
from .unit_of_work import UnitOfWork


def after_crash(
    unit: UnitOfWork, session: Session, run: Run, command: do.Retry
) -> do.Ending | None:
    """Retries, backs off or fails the run. Returns its ending, if it has ended."""
    policy = unit.policy.worker(session.worker).restart
    crashes, delay = _charge(command, policy, float(unit.now))
    if crashes != command.earlier:
        unit.crashes[run.id] = crashes
    ending = forced_ending(unit, session, run)
    if ending is None and delay is None:
        ending = _given_up(run, command, crashes, policy)
    if ending:
        end_run(unit, session, run, ending, command.at)
        unit.go_to_back_of_line(session)
    elif delay:
        park(unit, session, BACKOFF, unit.now + delay)
    else:
        session.restarts += 1
    return ending


def _charge(command: do.Retry, policy: WorkerRestart, now: float) -> tuple[Crashes, float | None]:
    """Charges the crash to the run's restart budget, if the run is to blame.

    Returns the run's new crash record, and the seconds until its next attempt, or None if there is
    to be no other.
    """
    crash, record = command.crash, command.earlier
    budget = Budget(0 if command.got_further else record.streak, record.recent)
    delay: float | None = 0
    if crash.blame:
        delay = budget.charge(policy, now, random.random())
        total = record.total + 1
        record = replace(record, total=total, summary=crash.summary, traceback=crash.traceback)
        if total >= policy.most_attempts or not policy.should_restart(failed=True):
            delay = None
    return replace(
        record,
        streak=budget.streak,
        recent=tuple(budget.recent),
        raised=record.raised or crash.raised,
        cohort=crash.cohort or record.cohort,
        suspected_at=now + (delay or 0) if crash.cohort else record.suspected_at,
    ), delay


def _given_up(run: Run, command: do.Retry, crashes: Crashes, policy: WorkerRestart) -> do.Ending:
    attempts = f"{run.attempts} attempt{'s' * (run.attempts > 1)}"
    if crashes.total >= policy.most_attempts:
        attempts += ", the limit of restart.max_attempts"
    return do.Ending("failed", "max_restarts", f"gave up after {attempts}: {command.crash.blame}")
