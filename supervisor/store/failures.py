"""Reports a failure of the store: in the log for operators, and as an error for callers."""

import logging
from functools import lru_cache

from ..core.errors import StoreFault, Unavailable
from .port import StoreDamaged, StoreError, StoreRefused

log = logging.getLogger("supervisord_lite")

RESTORE = "restore it from a backup"


def damaged(what: str, remedy: str = RESTORE) -> StoreDamaged:
    """Makes a StoreDamaged error and logs it, since a background read has no caller to tell."""
    message = f"the store is damaged: {what}; {remedy}"
    log_once(message)
    return StoreDamaged(message)


@lru_cache(maxsize=1000)
def log_once(message: str) -> None:
    log.error("%s", message)


def for_callers(error: StoreError, outcome: str = "") -> Unavailable:
    """Converts a store's error to a public one. `outcome` says what happened to the request."""
    message = f"{error}; {outcome}" if outcome else str(error)
    if isinstance(error, StoreDamaged):
        return StoreFault("store_damaged", message)
    if isinstance(error, StoreRefused):
        return StoreFault("store_refused", message)
    return Unavailable("store_unavailable", message)
