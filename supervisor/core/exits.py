"""How a process ended: one vocabulary for logs, status and metrics."""

import signal
from typing import Literal

from msgspec import Struct

Cause = Literal[
    "exit",  # the process exited by itself
    "signal",  # a signal from outside, or a fault such as SIGSEGV
    "exception",  # a handler raised
    "start_failed",
    "start_timeout",
    "watchdog",
    "max_memory",
    "recycled",  # it reached max_runs, or max_memory while idle
    "interrupted",  # a run ignored a cancel, or the node lost its lease
    "stopped",  # the supervisor was asked to stop it
]


class Exit(Struct, kw_only=True):
    cause: Cause
    message: str
    at: str | None = None  # RFC 3339, by the node's clock
    pid: int | None = None
    code: int | None = None
    signal: str | None = None
    uptime_s: float = 0
    run: str | None = None  # the run that was charged for this exit
    traceback: str | None = None
    output: str = ""  # the last lines of the process's output

    @property
    def is_clean(self) -> bool:
        """Whether the process exited by itself with status 0."""
        return (self.cause, self.code) == ("exit", 0)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
