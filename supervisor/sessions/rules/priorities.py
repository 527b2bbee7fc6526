"""Keeps each session's priority at the highest of its open runs.

A session's runs never change places. So an urgent message raises its whole session's priority, and
the messages ahead of it run early too. The session counts its open runs that have a lower priority
than its own. When only those runs are left, the store is queried for their highest priority. A
session whose runs all have the same priority never needs that query.
"""

from ...core.records import Run, Session
from .unit_of_work import UnitOfWork


def add(session: Session, run: Run) -> None:
    """Updates the priority for a new run. Call it before the run is counted as open."""
    if not session.pending or run.priority > session.priority:
        session.priority, session.outranked = run.priority, session.pending
    elif run.priority < session.priority:
        session.outranked += 1


def remove(unit: UnitOfWork, session: Session, run: Run) -> None:
    """Updates the session's priority after one of its runs has ended."""
    if session.owner is None:
        unit.demoted.add(session.key)
    if run.priority < session.priority:
        session.outranked -= 1
    elif session.pending and session.pending == session.outranked:
        unit.flush_runs()
        session.priority, count = unit.store.runs.top_priority(session)
        session.outranked -= count
