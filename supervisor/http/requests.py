"""Reads what a request says, refusing early and by name."""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from difflib import get_close_matches
from itertools import islice

import msgspec
from starlette.requests import Request

from supervisord_lite.runtime.errors import Violation

from ..config import Limits
from ..core.errors import BadRequest, TooLarge, Unavailable
from ..core.outcomes import refusal_of
from ..core.units import duration

LONGEST_STALL = 30.0  # seconds that a client may stall in the middle of a request
_BODIES_AT_ONCE = 16  # of the largest size
_OWN_SHARE = 2**14  # bytes of each body that don't count, so that small ones always get through
_PARAMETERS = "block", "deadline", "follow", "format", "from", "limit", "run", "timeout", "wait"
_SPELLINGS_CHECKED = 20


class Bodies:
    """Bounds the memory that all bodies take, from their first byte until they are stored."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.codec = limits.codec
        self._held = 0

    @contextmanager
    def of(self, request: Request) -> Iterator[Body]:
        body = Body(request, self)
        try:
            yield body
        finally:
            body.release()

    def check(self, size: int) -> None:
        if size > (limit := self._limits.message):
            raise TooLarge("too_large", f"the message is past the limit of {limit:,} bytes")

    def hold(self, size: int) -> None:
        self._held += size
        if size > 0 and self._held > max(self._limits.message, 2**24) * _BODIES_AT_ONCE:
            raise Unavailable("overloaded", "too many large messages are on their way in")


class Body:
    def __init__(self, request: Request, bodies: Bodies) -> None:
        self._request = request
        self._bodies = bodies
        self._counted = 0

    async def message(self) -> bytes:
        """As one line of JSON that is within the limits."""
        headers = self._request.headers
        self._bodies.check(declared := int(headers.get("content-length", 0)))
        data = bytearray()
        try:
            async with asyncio.timeout(LONGEST_STALL) as timeout:
                async for chunk in self._request.stream():
                    if data and chunk:
                        timeout.reschedule(asyncio.get_running_loop().time() + LONGEST_STALL)
                    self._bodies.check(len(data) + len(chunk))
                    self._count(max(len(data) + len(chunk) - _OWN_SHARE, 0))
                    data += chunk
        except TimeoutError:
            raise BadRequest("request_timeout", "the request's body stopped coming") from None
        if not data and "upgrade" in headers and (declared or "transfer-encoding" in headers):
            # An application's own uvicorn does that, and no body at all would pass for null.
            problem = "the Upgrade header made the server drop the body; send plain HTTP/1.1"
            raise BadRequest("bad_request", problem)
        try:
            return self._bodies.codec.message_from(data)
        except Violation as error:
            raise refusal_of(error) from None

    def release(self) -> None:
        self._count(0)

    def _count(self, size: int) -> None:
        more, self._counted = size - self._counted, size
        self._bodies.hold(more)


def read_fields[T](message: bytes, kind: type[T]) -> T:
    """The fields of a message that the supervisor itself needs."""
    try:
        return msgspec.json.decode(message, type=kind)
    except msgspec.ValidationError as error:
        raise BadRequest("bad_request", f"the message does not fit: {error}") from None


def check_spelling(request: Request) -> None:
    """Other names are let through, as the application that mounts the routes may have its own."""
    for name in islice(request.query_params, _SPELLINGS_CHECKED):
        if name in _PARAMETERS:
            continue
        if close := get_close_matches(name.lower(), _PARAMETERS, 1, 0.75):
            raise BadRequest("bad_parameter", f"{name}: unknown; the nearest is {close[0]!r}")


def parameter[T](request: Request, name: str, parse: Callable[[str], T]) -> T | None:
    text = request.query_params.get(name)
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise BadRequest("bad_parameter", f"{name}: {error}") from None


def flag(text: str) -> bool:
    if text.lower() not in ("", "1", "true", "yes", "0", "false", "no"):
        raise ValueError(f"{text!r} is not 1 or 0")
    return text.lower() in ("", "1", "true", "yes")


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def timestamp(text: str) -> float:
    # A "+" that was not escaped arrives as a space.
    moment = datetime.fromisoformat(
        re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:?\d\d$)", r"\1+", text.upper())
    )
    if moment.tzinfo is None:
        raise ValueError(f"{text!r} has no offset; end it with Z or like +02:00")
    return moment.timestamp()


def time_limits(request: Request) -> tuple[float | None, float | None]:
    """The run's timeout and its deadline."""
    return parameter(request, "timeout", duration), parameter(request, "deadline", timestamp)


def block(request: Request) -> float:
    """Seconds for which the message may wait for room."""
    return parameter(request, "block", duration) or 0


def cursor(request: Request) -> int | None:
    """The first id to send."""
    last, first = request.headers.get("last-event-id"), request.query_params.get("from")
    try:
        if last:
            return whole_number(last) + 1
        return None if first is None else whole_number(first)
    except ValueError as error:
        raise BadRequest("bad_cursor", f"{'Last-Event-ID' if last else 'from'}: {error}") from None
