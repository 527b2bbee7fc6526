"""The environment that a child is given."""

import os

# What a service manager or a launcher has said to this process, which is not true of a child.
_OURS_ALONE = (
    "NOTIFY_SOCKET",
    "WATCHDOG_USEC",
    "WATCHDOG_PID",
    "LISTEN_PID",
    "LISTEN_FDS",
    "LISTEN_FDNAMES",
    "SUPERVISORD_LITE_LAUNCHER",
)


def inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _OURS_ALONE}


def identity(service: str, index: int | None = None) -> dict[str, str]:
    """The variables that tell a process who it is. With no index, those that all replicas have."""
    numbered = {} if index is None else {"SUPERVISORD_LITE_INDEX": str(index)}
    return {"SUPERVISORD_LITE_NAME": service} | numbered
