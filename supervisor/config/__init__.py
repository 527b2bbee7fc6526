"""The configuration file: its shape, and how it is read."""

from .reader import find_state_dir, load
from .schema import Config, Group, Limits, Program, Ready, Settings, Worker

__all__ = [
    "Config",
    "Group",
    "Limits",
    "Program",
    "Ready",
    "Settings",
    "Worker",
    "find_state_dir",
    "load",
]
