"""Asks a program's port or URL whether it is up."""

import asyncio
import contextlib
from collections.abc import Iterable
lazy import http.client  # few configurations need these two
lazy import urllib.request

lazy import psutil

from ..config import Ready


async def probe(ready: Ready, timeout: float) -> bool:
    try:
        async with asyncio.timeout(timeout):
            if ready.http is not None:
                return await asyncio.to_thread(_answers, ready.http, timeout)
            _, writer = await asyncio.open_connection("localhost", ready.port)
            writer.close()
            return True
    except OSError:
        return False


def listens(pids: Iterable[int], port: int | None) -> bool:
    """Whether any of these processes holds that port."""
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for found in psutil.Process(pid).net_connections("tcp"):
                if found.status == psutil.CONN_LISTEN and found.laddr and found.laddr.port == port:
                    return True
    return False


def _answers(url: str, timeout: float) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=timeout):
            return True
    except http.client.HTTPException, ValueError:
        return False
