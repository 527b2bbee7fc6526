"""Carries W3C trace context, which needs no library, and starts spans if OpenTelemetry is in use.

OpenTelemetry is used only if the application has imported it. spans.py has all that touches it.
"""

import re
import sys
from typing import Any, Protocol

from . import wire
from .serving import Serving
lazy from . import spans

_API = "opentelemetry.trace"
# A later version of the header may have more fields, which are ignored.
_TRACEPARENT = re.compile(
    r"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})([0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?"
)


class Span(Protocol):
    """A span that is the current span until it ends."""

    def end(self, outcome: wire.Ending | wire.Step | BaseException) -> None: ...


def parsed(traceparent: Any) -> str | None:
    """Returns the traceparent as version 00, or None if malformed, so that it is ignored."""
    found = isinstance(traceparent, str) and _TRACEPARENT.fullmatch(traceparent.strip(" \t"))
    return f"00-{found[1]}" if found else None


def current(otherwise: str | None = None) -> str | None:
    """Returns the traceparent for a message sent now: the current span's, or else `otherwise`."""
    return (_API in sys.modules and spans.traceparent()) or otherwise


def span_of_pass(serving: Serving, attempt: int) -> Span | None:
    return spans.of_pass(serving, attempt) if _API in sys.modules else None


def span_of_step(name: str) -> Span | None:
    return spans.of_step(name) if _API in sys.modules else None
