"""Parses a request's parameters and headers. An error names the parameter that is wrong."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from difflib import get_close_matches
from itertools import islice
from typing import cast

import msgspec
from starlette.requests import Request

from supervisord_lite.runtime import tracing

from ..core.errors import BadRequest
from ..core.sending import IfBusy, Terms
from ..core.units import duration, moment, moment_or_age

_PARAMETERS = (
    "block",
    "deadline",
    "delay",
    "follow",
    "format",
    "from",
    "if_busy",
    "limit",
    "priority",
    "run",
    "timeout",
    "wait",
)
# Too many other names resemble these short ones, so misspellings of them are not detected.
_SHORT_PARAMETERS = "at", "last", "sig"
_SPELLINGS_CHECKED = 20
_USUAL_PAGE, _LARGEST_PAGE = 100, 1000


def read_fields[T](message: bytes, kind: type[T]) -> T:
    """Decodes the fields of a message that the supervisor itself needs, or raises BadRequest."""
    try:
        return msgspec.json.decode(message, type=kind)
    except msgspec.ValidationError as error:
        raise BadRequest("bad_request", f"the message does not fit: {error}") from None


def check_spelling(request: Request) -> None:
    """Refuses a query parameter that looks like a misspelling of a known one.

    Other unknown names are allowed, as the application that mounts the routes may have its own.
    """
    for name in islice(request.query_params, _SPELLINGS_CHECKED):
        if name in _PARAMETERS or name in _SHORT_PARAMETERS:
            continue
        if close := get_close_matches(name.lower(), _PARAMETERS, 1, 0.75):
            raise BadRequest("bad_parameter", f"{name}: unknown; the nearest is {close[0]!r}")


def parameter[T](request: Request, name: str, parse: Callable[[str], T]) -> T | None:
    text = request.query_params.get(name)
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise BadRequest("bad_parameter", f"{name}: {error}") from None


def page_size(request: Request) -> int:
    limit = parameter(request, "limit", whole_number)
    if limit is not None and not 1 <= limit <= _LARGEST_PAGE:
        raise BadRequest("bad_parameter", f"limit: it must be 1 to {_LARGEST_PAGE}")
    return limit or _USUAL_PAGE


def flag(text: str) -> bool:
    if text.lower() not in ("", "1", "true", "yes", "0", "false", "no"):
        raise ValueError(f"{text!r} is not 1 or 0")
    return text.lower() in ("", "1", "true", "yes")


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def integer(text: str) -> int:
    if not re.fullmatch(r"[-+ ]?[0-9]{1,18}", text):  # a "+" that was not escaped is a space
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def timestamp(text: str) -> float:
    return moment(_with_plus(text)).timestamp()


def timestamp_or_age(text: str) -> float | None:
    return moment_or_age(_with_plus(text), datetime.now(UTC)).timestamp() if text else None


def _with_plus(text: str) -> str:
    """Restores the "+" of a time zone, which arrives as a space if it was not escaped."""
    return re.sub(r"(?<=:\d\d)(\.\d+)? (?=\d\d:?\d\d$)", r"\1+", text)


def terms(request: Request, if_busy: IfBusy = "wait") -> Terms:
    """Parses a message's options. They are checked further when the message is made."""
    return Terms(
        idempotency=request.headers.get("idempotency-key"),
        timeout=parameter(request, "timeout", duration),
        deadline=parameter(request, "deadline", timestamp),
        delay=parameter(request, "delay", duration),
        at=parameter(request, "at", timestamp),
        priority=parameter(request, "priority", integer) or 0,
        if_busy=cast("IfBusy", request.query_params.get("if_busy", if_busy)),
        traceparent=tracing.parsed(",".join(request.headers.getlist("traceparent"))),
    )


def block(request: Request) -> float:
    """Returns the seconds for which the message may wait for room in its mailbox."""
    return parameter(request, "block", duration) or 0


def cursor(request: Request) -> int | None:
    """Returns the id of the first event to send, from Last-Event-ID or else from `?from=`."""
    last, first = request.headers.get("last-event-id"), request.query_params.get("from")
    try:
        if last:
            return whole_number(last) + 1
        return None if first is None else whole_number(first)
    except ValueError as error:
        raise BadRequest("bad_cursor", f"{'Last-Event-ID' if last else 'from'}: {error}") from None
