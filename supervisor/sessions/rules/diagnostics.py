"""Stores what operators need to see why a run failed: its logs, and its stack at a timeout.

Neither needs a current claim, since both matter most after a timeout has ended the claim.
"""

from collections.abc import Sequence

from msgspec import json
from msgspec.structs import replace

from ...core.run_logs import RunLog
from . import commands as do
from .unit_of_work import UnitOfWork


def keep_logs(unit: UnitOfWork, commands: Sequence[do.KeepLog]) -> None:
    """Applies all of a transaction's `KeepLog` commands together."""
    later = [(run.id, one.log) for one in commands if (run := unit.runs.get(one.run or ""))]
    logs = unit.store.runs.logs({run for run, _ in later})
    for run_id, log in later:
        logs.setdefault(run_id, RunLog()).extend(log)
    unit.store.runs.save_logs(logs)
    unit.has_written |= bool(logs)


def keep_stack(unit: UnitOfWork, command: do.KeepStack) -> None:
    """Stores the stack as the run's last traceback, if a deadline or timeout failed the run."""
    run = unit.runs.get(command.run or "")
    if run and run.error and (error := json.decode(run.error))["reason"] == "deadline":
        earlier = unit.store.runs.crashes(run.id)
        unit.crashes[run.id] = replace(earlier, summary=error["message"], traceback=command.stack)
        unit.has_written = True
