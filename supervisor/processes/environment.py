"""The environment that a child is given."""

import os

# Variables that a service manager or the launcher set for the supervisor itself. They would be
# wrong for a child, so they are not inherited.
_NOT_INHERITED = (
    "NOTIFY_SOCKET",
    "WATCHDOG_USEC",
    "WATCHDOG_PID",
    "LISTEN_PID",
    "LISTEN_FDS",
    "LISTEN_FDNAMES",
    "SUPERVISORD_LITE_LAUNCHER",
)


def inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}


def identity(service: str, index: int | None = None) -> dict[str, str]:
    """Returns the variables that give a process its service's name and its replica's index."""
    numbered = {} if index is None else {"SUPERVISORD_LITE_INDEX": str(index)}
    return {"SUPERVISORD_LITE_NAME": service} | numbered
