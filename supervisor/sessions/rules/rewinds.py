"""Logs a rewind, which voids a run's events from some id on.

Some events in that range must survive, such as those of finished steps. They are logged again after
the rewind, in the same commit.
"""

from msgspec import json

from supervisord_lite.runtime import wire
from supervisord_lite.runtime.events import REWIND
from supervisord_lite.runtime.recovery.rewind import plan_rewind

from ...core.clocks import NodeTime
from ...core.records import Run, Session
from .unit_of_work import UnitOfWork


def rewind(
    unit: UnitOfWork, session: Session, run: Run, void: wire.Void, at: NodeTime | None
) -> None:
    first = void.outside_from
    again: list[wire.Logged] = []
    if run.has_steps:  # with no steps, no event survives, so the log need not be read
        unit.flush_runs()
        checkpoint = unit.store.runs.checkpoint(run.id)
        log = [batch.logged for batch in unit.log_of(session, run.id, void.since)]
        first, again = plan_rewind(log, void, checkpoint.tail_from if checkpoint else 0)
        unit.store.steps.note_voided(run.id, void.steps)
        unit.has_written = True
    if first is not None:
        data = json.encode({"run": run.id, "from": first})
        unit.append_events(session, run.id, REWIND, 1, data, at)
    for _, name, lines, step in again:
        unit.append_events(session, run.id, name, lines.count(b"\n") + 1, lines, at, step)
