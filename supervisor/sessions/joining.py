"""Accepts messages inside an application's own PostgreSQL transaction."""

import asyncio
import time

from ..core.errors import Error, Unavailable
from ..core.records import Run
from ..store.port import StoreError
from .commands import Accept
from .engine import Engine
from .ledger import DEFERRED, Ledger

_PATIENCE = 5.0


class _Locked(Exception):
    """Rolls the savepoint back, which frees the sessions that it did get."""


async def accept_within(engine: Engine, connection: object, command: Accept) -> list[Run | Error]:
    """The same ledger as the node's own commits. Nodes hear of it when the application commits."""
    store, loan = engine.store, engine.store.adopt(connection)

    def accept() -> list[Run | Error]:
        with store.transaction(loan):
            ledger = Ledger(store, "application", engine.committer.capacity, [command])
            if ledger.outcomes[0] is DEFERRED:
                raise _Locked
            ledger.close()
        outcomes: list[Run | Error] = ledger.outcomes[0]
        return outcomes

    give_up_at = time.monotonic() + _PATIENCE
    while time.monotonic() < give_up_at:
        attempt = asyncio.ensure_future(asyncio.to_thread(accept))
        try:
            return await asyncio.shield(attempt)
        except asyncio.CancelledError:
            await asyncio.wait([attempt])  # the connection must be idle before it is handed back
            raise
        except _Locked:
            await asyncio.sleep(0.002)
        except StoreError as error:
            raise Unavailable("store_unavailable", str(error)) from None
    raise Unavailable("session_locked", "another transaction is holding one of these sessions")
