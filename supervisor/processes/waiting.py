"""Waits on descriptors and processes, without SIGCHLD, which uvloop keeps for itself."""

import asyncio
import contextlib
import os

from supervisord_lite.runtime import kernel


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


async def process_end(pid: int) -> None:
    """Waits for a process to end, without reaping it. It need not be a child of this one."""
    if (watch := kernel.open_exit_watch(pid)) is not None:
        try:
            return await readable(watch)
        finally:
            os.close(watch)
    started = None
    while True:
        with contextlib.suppress(OSError):  # we may have run out of descriptors for now
            process = kernel.describe(pid)
            if not process or process.is_zombie or started not in (None, process.started):
                return None
            started = process.started
        await asyncio.sleep(0.05)
