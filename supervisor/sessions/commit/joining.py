"""Accepts messages inside an application's own PostgreSQL transaction."""

import asyncio
import time

from msgspec.structs import replace

from ...core.errors import Error, Unavailable
from ...core.records import Run
from ...store.failures import for_callers
from ...store.port import Store, StoreError
from ...store.read_pool import in_own_thread
from ..rules.cache import Cache
from ..rules.commands import Accept
from ..rules.policy import Policy
from ..rules.transaction import DEFERRED, Transaction

_LONGEST_WAIT = 5.0  # seconds, for a session that another transaction has locked


class _Locked(Exception):
    """Another transaction has locked a session. Raising this releases the locks already taken."""


async def accept_within(
    store: Store, policy: Policy, connection: object, command: Accept
) -> list[Run | Error]:
    """Applies the command in the connection's transaction, by the same rules as a group commit.

    Nodes are notified of the messages when the application commits.
    """
    loan = store.adopt(connection)

    def accept() -> list[Run | Error]:
        # Empty rows for new sessions are committed first, in a transaction of their own. Creating a
        # row takes a lock that other new sessions need too, and the application may keep its
        # transaction open for a long time.
        keys = set(command.keys())
        if new := keys.difference(found.key for found in store.sessions.get(keys) if found.exists):
            with store.transaction():
                if len(rows := store.sessions.lock(new)) < len(new):
                    raise _Locked
                if unswept := [row for row in rows if row.sweep_at is None]:
                    now = store.now()  # so that retention removes them, should it roll back
                    store.sessions.save([replace(row, sweep_at=now) for row in unswept])
        with store.transaction(loan):
            transaction = Transaction(store, "application", policy, Cache(0), [command])
            if transaction.outcomes[0] is DEFERRED:
                raise _Locked
            transaction.close()
            store.nodes.check_format()
        outcomes: list[Run | Error] = transaction.outcomes[0]
        return outcomes

    give_up_at, pause = time.monotonic() + _LONGEST_WAIT, 0.001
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
            raise for_callers(error) from None
    raise Unavailable(
        "session_locked", "another transaction has locked one of these sessions; try again"
    )
