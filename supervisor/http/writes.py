"""Writes large answers in slices, and bounds the memory that their slow readers hold."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable

from starlette.types import Send

from ..sessions.service import STALLED_AFTER

SLICE = 2**16
_HELD_BYTES = 2**27  # past this, readers that have stalled are dropped; they can resume
_STALLED = 2.0  # seconds


class _Writes:
    """The large writes that are under way in this process."""

    def __init__(self) -> None:
        self._moved_at: dict[asyncio.Timeout, float] = {}
        self._writers: Counter[int] = Counter()  # the number of writers of each body, by `id(body)`
        self._held = 0
        self._timer: asyncio.TimerHandle | None = None

    async def write(self, send: Send, body: bytes, paced: bool) -> None:
        """Sends the body in slices. Raises TimeoutError if the reader is dropped."""
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(None) as scope:
            self._count(body, 1)
            try:
                # In slices, or the server would buffer a copy of it all.
                for start in range(0, len(body), SLICE):
                    self._moved_at[scope] = time.monotonic()
                    if paced:
                        scope.reschedule(loop.time() + STALLED_AFTER)
                    await send(_message(body[start : start + SLICE]))
            finally:
                self._moved_at.pop(scope, None)
                self._count(body, -1)

    def _count(self, body: bytes, change: int) -> None:
        writers = self._writers.pop(id(body), 0)
        if writers + change:
            self._writers[id(body)] = writers + change
        self._held += len(body) * (bool(writers + change) - bool(writers))
        if self._held > _HELD_BYTES and self._timer is None:
            self._drop_stalled()
        elif self._held <= _HELD_BYTES and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _drop_stalled(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_STALLED / 4, self._drop_stalled)
        for scope, moved_at in self._moved_at.items():
            if moved_at < time.monotonic() - _STALLED and not scope.expired():
                scope.reschedule(0)


_writes = _Writes()


def write(send: Send, body: bytes, paced: bool = False) -> Awaitable[None]:
    """Sends more of an answer. Raises TimeoutError if its reader is dropped."""
    return _writes.write(send, body, paced) if paced or len(body) > SLICE else send(_message(body))


def _message(body: bytes) -> dict[str, object]:
    return {"type": "http.response.body", "body": body, "more_body": True}
