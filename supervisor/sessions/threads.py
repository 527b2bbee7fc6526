"""Runs a blocking call in a thread of its own."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def in_own_thread[T](function: Callable[[], T]) -> asyncio.Future[T]:
    """The loop's default threads are the application's too, and it may be keeping them all busy."""
    executor = ThreadPoolExecutor(1, "store-call")
    try:
        return asyncio.get_running_loop().run_in_executor(executor, function)
    finally:
        executor.shutdown(wait=False)
