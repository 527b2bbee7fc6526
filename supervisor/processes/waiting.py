"""Waits on descriptors and processes, without SIGCHLD, which uvloop keeps for itself."""

import asyncio
import os

import psutil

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
    """Returns once it has ended, whoever its parent is. It is not reaped."""
    if (watch := kernel.open_exit_watch(pid)) is not None:
        try:
            return await readable(watch)
        finally:
            os.close(watch)
    try:
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
