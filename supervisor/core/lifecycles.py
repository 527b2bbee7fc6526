"""The states of a process and of a run, and the legal transitions between them."""

from typing import Literal, get_args

ProcessState = Literal["starting", "running", "backoff", "stopping", "stopped", "failed"]
RunStatus = Literal["delayed", "waiting", "running", "done", "failed", "cancelled"]
#: A parked run is stored as waiting.
LISTED_STATUSES: tuple[str, ...] = (*get_args(RunStatus), "parked")

PROCESS: dict[ProcessState, set[ProcessState]] = {
    "stopped": {"starting", "backoff", "failed"},
    "starting": {"running", "backoff", "stopping", "stopped", "failed"},
    "running": {"starting", "backoff", "stopping", "stopped", "failed"},
    "backoff": {"starting", "stopping", "stopped", "failed"},
    "stopping": {"stopped"},
    "failed": {"starting", "backoff", "stopping", "stopped"},
}

RUN: dict[RunStatus, set[RunStatus]] = {
    "delayed": {"waiting", "failed", "cancelled"},
    "waiting": {"running", "failed", "cancelled"},
    "running": {"waiting", "done", "failed", "cancelled"},
    "done": set(),
    "failed": set(),
    "cancelled": set(),
}


def step[State: (ProcessState, RunStatus)](
    table: dict[State, set[State]], old: State, new: State
) -> State:
    if new != old and new not in table[old]:
        raise RuntimeError(f"illegal state transition from {old} to {new}")
    return new
