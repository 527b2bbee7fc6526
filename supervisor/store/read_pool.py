"""Runs reads of the store on threads, so that they don't block the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..core.errors import Expired, stopping
from ..core.records import Batch
from .failures import for_callers
from .port import Store, StoreError

PAGE = 2**18  # bytes of events that are read, or given to a reader, at a time


class ReadPool:
    """`await pool(function, *args)` runs a read. A StoreError is raised as Unavailable."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._threads = ThreadPoolExecutor(2, "store-reader")
        self._closed = False

    async def __call__[T](self, function: Callable[..., T], *args: Any) -> T:
        if self._closed:
            raise stopping()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)
        except StoreError as error:
            raise for_callers(error) from None

    async def page(self, key: str, cursor: int) -> list[Batch]:
        """Reads a page of events from `cursor`, an id that is known to have been logged.

        Raises Expired if retention has removed that event.
        """
        batches = await self(self.store.log.read, {key: cursor}, PAGE)
        if not batches or batches[0].first_id > cursor:
            raise expired(cursor)
        batches[0] = batches[0].since(cursor)
        return batches

    async def between(self, key: str, cursor: int, end: int) -> AsyncIterator[Batch]:
        while cursor < end:
            for batch in await self.page(key, cursor):
                yield batch
                cursor = batch.last_id + 1

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=not self.store.shared)


def in_own_thread[T](function: Callable[[], T]) -> asyncio.Future[T]:
    """Runs a function on a new thread.

    The loop's default executor is shared with the application, which may be keeping it busy.
    """
    executor = ThreadPoolExecutor(1, "store-call")
    try:
        return asyncio.get_running_loop().run_in_executor(executor, function)
    finally:
        executor.shutdown(wait=False)


def expired(cursor: int) -> Expired:
    return Expired("expired", f"event {cursor} is no longer kept")
