"""Schedules as rows of `status`."""

from typing import Any

from ..config import Schedule
from ..core.clocks import NodeTime, rfc3339
from ..core.records import Tick


def fields_of(name: str, schedule: Schedule, tick: Tick | None) -> dict[str, Any]:
    """Returns the fields of a schedule's row.

    `tick` is None if the schedule has only just been added, or if the store can't be read.
    """
    fields = {
        "name": name,
        "cron": schedule.cron,
        "every_s": schedule.every,
        "timezone": schedule.timezone,
        "last_at": rfc3339(NodeTime(tick.last_at)) if tick and tick.last_at else None,
        "next_at": rfc3339(NodeTime(tick.next_at)) if tick else None,
        "last_run": tick and tick.last_run,
        "skipped": tick.skipped if tick else 0,
        "note": None,
    }
    if tick and tick.rule != str(schedule.rule):
        fields["note"] = f"an earlier rule, {tick.rule}, applies until no live node has it"
    return fields
