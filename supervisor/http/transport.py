"""A transport that writes an answer's head with its body, and closes in two steps.

uvicorn writes the head by itself, which costs a system call and wakes the client for nothing. So a
head is held until the next write, or else until the loop's next turn.

The two steps let a client that is still sending get its answer. The kernel answers data for a
closed socket with a reset, which fails the client's write and can erase an answer that it has not
read yet. So the node closes only its own direction at first, and discards what arrives until the
client closes too (RFC 9112, section 9.6).
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

from .bodies import LONGEST_STALL

_SHORTEST_LINGER = 2.0  # seconds for which a half-closed connection is kept, at least
_BYTES_FOR_A_SECOND = 2**14  # discarding this many adds a second, up to LONGEST_STALL


class AnswerTransport:
    """Wraps an asyncio transport. Its owner must abort it once `is_overdue` returns True."""

    def __init__(self, transport: asyncio.Transport, is_receiving: Callable[[], bool]) -> None:
        """`is_receiving` is a method of the owner. At the close it says if more data may come."""
        self.is_lingering = False
        self._transport = transport
        self._is_receiving = WeakMethod(is_receiving)  # avoids a reference cycle with the owner
        self._closed_at = 0.0
        self._discarded = 0
        self._call_soon = asyncio.get_running_loop().call_soon
        self._is_head_next = False
        self._held = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def hold_next_write(self) -> None:
        self._is_head_next = True

    def write(self, data: bytes) -> None:
        if self._held:
            data, self._held = self._held + data, b""
        if self._is_head_next:
            self._is_head_next, self._held = False, data
            self._call_soon(self._flush)
        else:
            self._transport.write(data)

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)

    def is_closing(self) -> bool:
        return self.is_lingering or self._transport.is_closing()

    def close(self) -> None:
        if self.is_closing():
            return
        self._flush()
        is_receiving = self._is_receiving()
        if not (is_receiving and is_receiving()):
            self._transport.close()
            return
        self.is_lingering, self._closed_at = True, time.monotonic()
        try:
            self._transport.write_eof()
        except OSError:  # the client has gone
            self._transport.abort()

    def discard(self, size: int) -> None:
        self._discarded += size

    def is_overdue(self, now: float) -> bool:
        allowed = min(_SHORTEST_LINGER + self._discarded / _BYTES_FOR_A_SECOND, LONGEST_STALL)
        return self.is_lingering and now - self._closed_at > allowed
