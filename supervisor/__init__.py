"""The supervisor: run a node inside an application, or talk to one over HTTP."""

import importlib
from typing import TYPE_CHECKING, Any

from .core.errors import (
    BadRequest,
    ConfigError,
    Conflict,
    Error,
    Expired,
    Forbidden,
    MailboxFull,
    NotFound,
    RunCancelled,
    RunFailed,
    StartError,
    TooLarge,
    Unauthorized,
    Unavailable,
)

if TYPE_CHECKING:
    from .api.address import Address, LoggedEvent
    from .api.blocking import Client
    from .api.client import AsyncClient
    from .api.embedded import Supervisor

__all__ = [
    "Address",
    "AsyncClient",
    "BadRequest",
    "Client",
    "ConfigError",
    "Conflict",
    "Error",
    "Expired",
    "Forbidden",
    "LoggedEvent",
    "MailboxFull",
    "NotFound",
    "RunCancelled",
    "RunFailed",
    "StartError",
    "Supervisor",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
]

# Imported on first use: the command line must start fast, and a client needs no server.
_HOMES = {
    "Address": "address",
    "LoggedEvent": "address",
    "Client": "blocking",
    "AsyncClient": "client",
    "Supervisor": "embedded",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".api.{_HOMES[name]}", __name__), name)
