"""The configuration file: its shape, and how it is read."""

from .reader import DEFAULT_FILE, find_state_dir, load
lazy from .schema import Config, Group, Limits, Program, Ready, Schedule, Settings, Worker
lazy from .spelling import no_such_name

__all__ = [
    "DEFAULT_FILE",
    "Config",
    "Group",
    "Limits",
    "Program",
    "Ready",
    "Schedule",
    "Settings",
    "Worker",
    "find_state_dir",
    "load",
    "no_such_name",
]
