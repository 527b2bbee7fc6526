"""Accepts messages inside an application's own PostgreSQL transaction."""

import asyncio
import time

from ..core.errors import Error, Unavailable
from ..core.records import Run
from ..store.port import StoreError
from .cache import Cache
from .commands import Accept
from .engine import Engine
from .ledger import DEFERRED, Ledger
from .threads import in_own_thread

_PATIENCE = 5.0


class _Locked(Exception):
    """Rolls the savepoint back, which frees the sessions that it did get."""


async def accept_within(engine: Engine, connection: object, command: Accept) -> list[Run | Error]:
    """The same ledger as the node's own commits. Nodes hear of it when the application commits."""
    store, loan = engine.store, engine.store.adopt(connection)

    def accept() -> list[Run | Error]:
        # New sessions' rows are committed first, empty. Making one takes a lock that other new
        # sessions share, and the application may keep its transaction open for long.
        keys = set(command.keys())
        if new := keys.difference(session.key for session in store.sessions.get(keys)):
            with store.transaction():
                if len(store.sessions.lock(new)) < len(new):
                    raise _Locked
        with store.transaction(loan):
            ledger = Ledger(store, "application", engine.committer.capacity, [command], Cache(0))
            if ledger.outcomes[0] is DEFERRED:
                raise _Locked
            ledger.close()
        outcomes: list[Run | Error] = ledger.outcomes[0]
        return outcomes

    give_up_at, pause = time.monotonic() + _PATIENCE, 0.001
    while time.monotonic() < give_up_at:
        attempt = in_own_thread(accept)
        try:
            return await asyncio.shield(attempt)
        except asyncio.CancelledError:
            await asyncio.wait([attempt])  # the connection must be idle before it is handed back
            attempt.exception()
            raise
        except _Locked:
            await asyncio.sleep(pause := min(pause * 1.2, 0.05))
        except StoreError as error:
            raise Unavailable("store_unavailable", str(error)) from None
    raise Unavailable("session_locked", "another transaction is holding one of these sessions")
