"""Reads the bodies of requests, and bounds the time and the memory that they take.

An upload has to keep a *pace*: it may fall only a set number of seconds behind a given rate. It
earns no credit for being ahead, so an upload that has sent 15 MB at once has no more time left than
one that has sent nothing.

There are two paces. An upload that misses the slow pace is dropped. An upload that misses the fast
pace is dropped only when another upload needs the memory that it holds.
"""

import asyncio
from typing import NamedTuple, Self

from starlette.requests import Request

from supervisord_lite.runtime.errors import Violation

from ..config import Limits
from ..core.errors import BadRequest, TooLarge, Unavailable
from ..core.outcomes import refusal_of
from .codings import Decoder, decoder_for
from .receiver import has_all_arrived

LONGEST_STALL = 30.0  # seconds
_BODIES_AT_ONCE = 16  # the memory budget, as a number of bodies of the largest size
_UNCOUNTED = 2**14  # bytes of each body that don't count, so that small ones always get through


class _Pace(NamedTuple):
    rate: int  # bytes a second
    slack: float  # seconds

    def extend(self, due: float, size: int, now: float) -> float:
        """Returns the deadline for more data, now that `size` bytes came. It may have passed."""
        return min(max(due, now - self.slack) + size / self.rate, now + self.slack)


_SLOW = _Pace(500, LONGEST_STALL)
_FAST = _Pace(2**18, 2.0)


class Bodies:
    """Bounds the memory that all bodies take, from their first byte until they are stored."""

    def __init__(self, limits: Limits) -> None:
        self.limit = limits.message
        self.codec = limits.codec
        self.arriving: set[Body] = set()  # unfinished uploads that hold some of the budget
        self.decoding = asyncio.Lock()  # one body at a time, as its decoded size is not counted yet
        self._budget = max(limits.message, 2**24) * _BODIES_AT_ONCE
        self._held = 0

    def of(self, request: Request) -> Body:
        """Returns the request's body. Use it in a `with` block, which releases its memory."""
        return Body(request, self)

    def check(self, size: int) -> None:
        if size > self.limit:
            raise TooLarge("too_large", f"the message is past the limit of {self.limit:,} bytes")

    def hold(self, size: int, asker: Body) -> None:
        self._held += size
        if size <= 0 or self._held <= self._budget:
            return
        laggards = [body for body in self.arriving if body.is_lagging and body is not asker]
        for body in sorted(laggards, key=lambda body: body.counted, reverse=True):
            body.displace()
            if self._held <= self._budget:
                return
        raise _overloaded()


class Body:
    def __init__(self, request: Request, bodies: Bodies) -> None:
        self.counted = 0
        self._request = request
        self._bodies = bodies
        self._now = asyncio.get_running_loop().time
        self._fast_until = self._now() + _FAST.slack
        self._timeout = asyncio.timeout(None if has_all_arrived(request.receive) else LONGEST_STALL)
        self._displaced = False
        self._is_kept = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_kept:
            self.release()

    def keep(self) -> Self:
        """Keeps the body counted after the `with` block. The caller must then call `release`."""
        self._is_kept = True
        return self

    async def message(self) -> bytes:
        """Reads the body as a message: one line of JSON that is within the limits."""
        try:
            return self._bodies.codec.message_from(await self.content())
        except Violation as error:
            raise refusal_of(error) from None

    async def content(self) -> bytes | bytearray:
        headers = self._request.headers
        self._bodies.check(declared := int(headers.get("content-length", 0)))
        decoder = decoder_for(headers.getlist("content-encoding"))
        data: bytes | bytearray = await self._receive()
        if not data and "upgrade" in headers and (declared or "transfer-encoding" in headers):
            # An application's own uvicorn drops the body of a request with an Upgrade header, and
            # an empty body would be taken for the message null.
            problem = "the Upgrade header made the server drop the body; send plain HTTP/1.1"
            raise BadRequest("bad_request", problem)
        if decoder and data:
            data = await self._decode(decoder, data)
        return data

    @property
    def is_lagging(self) -> bool:
        return self._fast_until < self._now() and not self._timeout.expired()

    def displace(self) -> None:
        self._displaced = True
        self._timeout.reschedule(0)
        self._bodies.arriving.discard(self)
        self.release()

    def release(self) -> None:
        if self.counted:
            self._count(0)

    async def _receive(self) -> bytearray:
        data, due = bytearray(), self._now() + _SLOW.slack
        try:
            async with self._timeout:
                async for chunk in self._request.stream():
                    if self._displaced:
                        raise TimeoutError
                    if not chunk:
                        continue
                    self._count(len(data) + len(chunk))
                    if self.counted:
                        self._bodies.arriving.add(self)
                    if data or self.counted:  # most bodies are one small chunk
                        now = self._now()
                        self._fast_until = _FAST.extend(self._fast_until, len(chunk), now)
                        self._timeout.reschedule(due := _SLOW.extend(due, len(chunk), now))
                    data += chunk
        except TimeoutError:
            data.clear()  # the error's traceback keeps this frame
            if self._displaced:
                raise _overloaded() from None
            problem = f"the request's body stopped, or came at under {_SLOW.rate} bytes a second"
            raise BadRequest("request_timeout", problem) from None
        finally:
            self._bodies.arriving.discard(self)
        return data

    async def _decode(self, decoder: Decoder, data: bytes | bytearray) -> bytes:
        async with self._bodies.decoding:
            decoded = await asyncio.to_thread(decoder, data, self._bodies.limit + 1)
        self._count(len(decoded))
        return decoded

    def _count(self, size: int) -> None:
        self._bodies.check(size)
        before, self.counted = self.counted, max(size - _UNCOUNTED, 0)
        self._bodies.hold(self.counted - before, self)


def _overloaded() -> Unavailable:
    return Unavailable("overloaded", "too many large messages are being uploaded; try again")
