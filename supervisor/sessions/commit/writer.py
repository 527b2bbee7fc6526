"""Makes one commit at a time, and finds out whether a commit happened if its reply was lost."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...core.errors import StartError, stopping
from ...store.port import Store, StoreError
from ..rules.transaction import Transaction

_QUICK_FLUSH = 0.002
# If the store loses commits, the node's memory is ahead of it, and the store still has claims that
# the node has released. Nothing would release those again, so their sessions would be stuck for as
# long as the node ran. The node therefore stops, with this message.
_LOST_COMMITS = (
    "the store has lost commits that this node had made, as after a failover to an asynchronous "
    'standby, or a database crash with sync = "os". Start the node again to go on with what is left'
)


class Writer:
    def __init__(self, store: Store, name: str) -> None:
        """`name` is the name under which the store records this writer's commit numbers."""
        self.in_doubt: Transaction | None = None  # a failed transaction that may have committed
        self._store = store
        self._name = name
        self._commits = 0
        self._last_stored = 0  # the number of the last commit that is known to have happened
        self._is_closed = False
        self._flushes = deque([math.inf], maxlen=5)  # seconds that the last COMMITs waited
        self._thread = ThreadPoolExecutor(1, "store-writer")

    @property
    def is_quick(self) -> bool:
        """Whether commits are fast enough to run on the event loop.

        A small commit then blocks the loop for less time than handing it to a thread would cost,
        since a thread must win the GIL back from the loop after every row that SQLite reads or
        writes.

        Only the wait for the disk counts, and the least of the recent ones. Otherwise a busy loop
        would send commits to the thread, where they wait for the GIL and so never seem quick again.
        """
        return not self._store.shared and min(self._flushes) < _QUICK_FLUSH

    def write(self, apply: Callable[[], Transaction], probing: bool) -> Transaction:
        self._commits += 1
        self.in_doubt = None
        try:
            with self._store.transaction():
                transaction = apply()
                if probing:
                    self._store.nodes.probe()
                    if self._store.nodes.has_lost(self._name, self._last_stored):
                        raise StartError(_LOST_COMMITS)
                if transaction.close() or probing:
                    self._store.nodes.number_commit(self._name, self._commits, self._last_stored)
                    self.in_doubt = transaction
                written_at = _time_spent_waiting()
        except StoreError as error:
            if error.was_rolled_back:
                self.in_doubt = None
            raise
        if self.in_doubt:
            self._flushes.append(_time_spent_waiting() - written_at)
            self.in_doubt, self._last_stored = None, self._commits
        return transaction

    async def last_one_happened(self) -> bool:
        return await self.call(self._store.nodes.has_committed, self._name, self._commits)

    async def call[T](self, function: Callable[..., T], *args: Any) -> T:
        """Runs the function on the writer's thread."""
        if self._is_closed:
            raise stopping()
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False)


def _time_spent_waiting() -> float:
    """A clock that runs only while this thread is not using the CPU."""
    return time.monotonic() - time.thread_time()
