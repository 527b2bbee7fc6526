"""Makes one commit at a time, and finds out what became of one whose answer was lost."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...core.errors import stopping
from ...store.port import Store, StoreError
from ..rules.transaction import Transaction

_QUICK_FLUSH = 0.002


class Writer:
    def __init__(self, store: Store, name: str) -> None:
        """Its commits are numbered in the store, under `name`."""
        self.in_doubt: Transaction | None = None  # a failed one whose COMMIT may have been sent
        self._store = store
        self._name = name
        self._commits = 0
        self._is_closed = False
        self._flushes = deque([math.inf], maxlen=5)  # seconds that the last COMMITs took
        self._thread = ThreadPoolExecutor(1, "store-writer")

    @property
    def is_quick(self) -> bool:
        """If so, a small commit holds the loop up for less time than passing it to a thread would.

        A thread must win the GIL back from the loop after every row that SQLite reads or writes.
        """
        flushes = self._flushes
        return not self._store.shared and sorted(flushes)[len(flushes) // 2] < _QUICK_FLUSH

    def write(self, apply: Callable[[], Transaction], probing: bool) -> Transaction:
        self._commits += 1
        self.in_doubt = None
        try:
            with self._store.transaction():
                transaction = apply()
                if probing:
                    self._store.nodes.probe()
                if transaction.close() or probing:
                    self._store.nodes.number_commit(self._name, self._commits)
                    self.in_doubt = transaction
                written_at = time.monotonic()
        except StoreError as error:
            if error.was_rolled_back:
                self.in_doubt = None
            raise
        if self.in_doubt:
            self._flushes.append(time.monotonic() - written_at)
            self.in_doubt = None
        return transaction

    async def last_one_happened(self) -> bool:
        return await self.call(self._store.nodes.has_committed, self._name, self._commits)

    async def call[T](self, function: Callable[..., T], *args: Any) -> T:
        """Runs it on the writer's thread."""
        if self._is_closed:
            raise stopping()
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False)
