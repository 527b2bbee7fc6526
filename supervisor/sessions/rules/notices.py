"""Carries answers from asked runs to their askers, and cancels from askers to the asked runs.

A run ends under its own session's lock, and a transaction never waits for another session's lock.
So the effect of a run's end on another session is recorded as a *notice*. The transaction applies
the notices whose sessions it can lock, and stores the rest. Maintenance finds the stored notices,
and submits a `Notify` for their session.
"""

from collections import defaultdict
from collections.abc import Sequence

from ...core.records import Ask, Notice, Session
from . import commands as do
from . import runs
from .batching import limit_by_size
from .deliveries import Deliveries
from .messages import MOST_LOCKED
from .unit_of_work import UnitOfWork

_AT_ONCE = 1000


def apply_new(unit: UnitOfWork, deliveries: Deliveries) -> None:
    """Applies the notices that this transaction has created.

    Notices whose sessions can't be locked stay in `unit.notices`, as do any new ones that applying
    the others creates.
    """
    by_session: dict[str, list[Notice]] = defaultdict(list)
    notices, unit.notices = unit.notices, []
    for notice in notices:
        by_session[notice.key].append(notice)
    unit.lock(list(by_session)[:MOST_LOCKED])
    for key, some in by_session.items():
        if key in unit.sessions:
            _apply(unit, deliveries, unit.sessions[key], some)
        else:
            unit.notices += some


def apply_stored(unit: UnitOfWork, deliveries: Deliveries, session: Session) -> None:
    table = unit.store.notices
    _apply(unit, deliveries, session, table.take(limit_by_size(table.first(session.key, _AT_ONCE))))


def _apply(
    unit: UnitOfWork, deliveries: Deliveries, session: Session, notices: Sequence[Notice]
) -> None:
    unit.has_written = True
    if answers := {notice.run: notice for notice in notices if notice.status}:
        _take_answers(unit, session, answers)
    if cancelled := [notice.run for notice in notices if not notice.status]:
        deliveries.withdraw(cancelled)
        unit.look_up(dict.fromkeys(cancelled, session.key))
        for run in cancelled:
            runs.stop(unit, session, do.Stop(session.key, run, do.CANCELLED, gentle=True))


def _take_answers(unit: UnitOfWork, session: Session, answers: dict[str, Notice]) -> None:
    table = unit.store.asks
    asks = [ask for ask in table.get(answers) if ask.status == "open"]
    for ask in asks:
        ask.status, ask.answer = answers[ask.run].status or "", answers[ask.run].answer
    table.save(asks)
    if failed := [ask for ask in asks if ask.status != "done"]:
        _abandon_the_rest(unit, session, failed)
    names = {ask.name for ask in asks}
    if answered := names - table.still_open(session.key, names):
        runs.nudge(unit, session, asks[0].asker, answered)


def _abandon_the_rest(unit: UnitOfWork, session: Session, failed: list[Ask]) -> None:
    """Cancels the other runs of a map in which one has failed.

    A map that returns its exceptions is left to finish.
    """
    waits = unit.store.steps.get(failed[0].asker, {ask.name for ask in failed})
    if decided := {wait.name for wait in waits if wait.kind == "map"}:
        runs.abandon(
            unit, [ask for ask in unit.store.asks.open([session.key]) if ask.name in decided]
        )
