"""Checks that a mailbox has room for a message, and adds the message's run to it."""

from collections.abc import Iterable

from ...core.errors import Conflict, Error, MailboxFull, NotFound
from ...core.records import Run, Session, Work
from ...core.sending import IfBusy
from . import priorities, timers
from .runs import end_run, forced_ending
from .unit_of_work import UnitOfWork


def refusal(
    unit: UnitOfWork, session: Session, size: int, if_busy: IfBusy = "wait"
) -> Error | None:
    """Returns the error with which to refuse a message of that size, or None if it fits."""
    if (worker := unit.policy.workers.get(session.worker)) is None:
        return unknown_worker(session.worker, unit.policy.workers)
    if if_busy == "refuse" and session.pending:
        return Conflict("session_busy", f"{session.key!r} has a run that has not ended")
    if if_busy != "cancel" and session.room(worker.mailbox) <= 0:
        limit = f"{worker.mailbox} waiting messages"
        return at_limit(f"the mailbox of {session.key!r}", limit)
    return worker_refusal(unit, session.worker, size)


def worker_refusal(unit: UnitOfWork, worker: str, size: int) -> MailboxFull | None:
    """Like `refusal`, but checks only the limits on all of a worker's mailboxes together."""
    limits, before, more = unit.policy.limits, unit.policy.open_runs[worker], unit.more_runs[worker]
    if before.count + more.count >= limits.waiting_messages:
        return at_limit(worker, f"{limits.waiting_messages:,} waiting messages")
    if before.size + more.size + size > limits.waiting_bytes:
        return at_limit(worker, f"{limits.waiting_bytes:,} bytes of messages")
    return None


def enqueue(unit: UnitOfWork, session: Session, work: Work) -> Run:
    """Puts a run at the end of the mailbox. A delayed run is enqueued again when it is due."""
    run = work.run
    if run.status != "delayed" and not session.pending:
        unit.go_to_back_of_line(session)
    run.seq = session.next_seq
    run.submitted = session.used_at = unit.now
    session.next_seq += 1
    if run.status == "delayed":
        timers.set_for(unit, session, run)
    else:
        priorities.add(session, run)
        unit.count(session, 1, run.size)
    unit.add_run(session, work)
    if run.deadline is not None:
        unit.set_timer(run.deadline)
        if ending := forced_ending(unit, session, run):
            end_run(unit, session, run, ending)
    return run


def at_limit(what: str, limit: str) -> MailboxFull:
    return MailboxFull("mailbox_full", f"{what} is at its limit of {limit}")


def unknown_worker(name: str, known: Iterable[str]) -> NotFound:
    there_are = ", ".join(known) or "none"
    return NotFound("unknown_worker", f"no worker is named {name!r}; there are: {there_are}")
