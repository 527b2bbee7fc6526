"""Durations, as people write them."""

import math
import re
from datetime import timedelta

#: Seconds, a timedelta, or text like "250ms", "20s", "4h" or "7d".
type Duration = float | str | timedelta

SECONDS = frozendict({"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400})
LONGEST = 100 * 365 * 86400
# `*+` never gives spaces back. Trying each way to split a long row of them would take minutes.
QUANTITY = re.compile(r"\s*+([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*+([A-Za-z]*)\s*+")


def duration(value: object) -> float:
    """The seconds in a number or a text from a file or a request."""
    if isinstance(value, float) and 0 <= value < 1:
        return value  # its text may be like "1e-05"
    found = QUANTITY.fullmatch(str(value))
    if not found or found[2] not in SECONDS:
        raise ValueError(
            f'{value!r} is not a duration; write seconds, or like "250ms", "5s", "2m", "1h" or "7d"'
        )
    return float(found[1]) * SECONDS[found[2]]


def seconds_in(value: Duration) -> float:
    """The same for a value from Python. One that was computed may have passed, and so is zero."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
        seconds = max(value, 0)  # an int can be too large for a float
    else:
        seconds = duration(value)
    if seconds > LONGEST:
        raise ValueError(f"{value!r} is past the limit of 100 years")
    return float(seconds)
