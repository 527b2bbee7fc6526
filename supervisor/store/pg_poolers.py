"""Finds out whether a connection has its server process to itself, and leaves no trace.

A pooler in transaction mode lends a server process for one transaction at a time. Settings,
prepared statements and LISTEN would stay with that process, and reach the pool's other clients.

PostgreSQL tells a client its process id as it connects. A pooler has to invent that number, so a
mismatch with `pg_backend_pid()` reveals a pooler. To learn the pooler's mode, two clients take
turns asking which process serves them. In session mode each always has the same one, and never the
other's.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import psycopg

from ..core.errors import StartError

type Fetch = Callable[[str], list[Any]]

_PID = "SELECT pg_catalog.pg_backend_pid()"
# The order is irregular, so that a round-robin pool can't happen to match it.
_TURNS = (0, 1, 1, 0, 0, 0, 1, 0) * 4


def pooler_keeps_sessions(dial: Callable[[], AbstractContextManager[tuple[Fetch, int]]]) -> bool:
    """Returns True if the URL leads to a pooler in session mode, and False if there is no pooler.

    It also returns False for transaction mode. `dial` opens a connection, and yields its `fetch`
    and the process id that was reported when it connected.
    """
    with dial() as (first, told):
        if first(_PID) == [(told,)]:
            return False
        _check_transactions(first)
        with dial() as (second, _):
            owners: dict[int, int] = {}
            for turn in _TURNS:
                [(pid,)] = (first, second)[turn](_PID)
                if owners.setdefault(pid, turn) != turn or len(owners) > 2:
                    return False
    return True


def _check_transactions(fetch: Fetch) -> None:
    try:
        fetch("BEGIN")
        fetch("ROLLBACK")
    except psycopg.OperationalError as error:
        summary = str(error).partition("\n")[0]
        raise StartError(
            f"the store's URL leads to a pooler that did not allow a transaction ({summary}). "
            "Set its pool_mode to session or transaction, or connect to PostgreSQL directly."
        ) from None
