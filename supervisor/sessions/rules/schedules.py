"""Sends a schedule's message once for each tick, however many nodes ask."""

from ...core.recurrence import skipped
from . import commands as do
from .deliveries import Deliveries
from .messages import Outgoing
from .unit_of_work import UnitOfWork


def fire_tick(unit: UnitOfWork, deliveries: Deliveries, command: do.FireTick) -> bool:
    table, seen, tick, message = unit.store.ticks, command.seen, command.tick, command.message
    if seen and table.lock(seen.schedule) != seen:
        return False  # another node has advanced the schedule, or is doing so
    unit.has_written = True
    if seen and tick:
        if message and _still_runs(unit, seen.last_run):
            tick = skipped(seen, tick)
        elif message and message.accepted:
            outgoing = Outgoing(message.key, message.body, message.run, message.job)
            deliveries.add([outgoing], message.accepted)
        table.save(tick)
    elif tick:
        table.add(tick)
    elif seen:
        table.remove(seen.schedule)
    return True


def _still_runs(unit: UnitOfWork, run_id: str | None) -> bool:
    """Whether the run is still a delivery, or is open.

    Deliveries are read first, since one may become a run between the two reads.
    """
    ids = [run_id] if run_id else []
    unit.flush_runs()
    return bool(unit.store.deliveries.of_runs(ids)) or any(
        not run.ended for run in unit.store.runs.get(ids)
    )
