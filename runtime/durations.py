"""Parses durations, such as 5, "250ms" or a timedelta, into seconds."""

import math
import re
from datetime import timedelta

#: Seconds, a timedelta, or text like "250ms", "20s", "4h" or "7d".
type Duration = float | str | timedelta

SECONDS = frozendict({"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400})
LONGEST = 100 * 365 * 86400
# The possessive `*+` prevents backtracking, which would take minutes on a long run of spaces.
QUANTITY = re.compile(r"\s*+([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*+([A-Za-z]*)\s*+")


def duration(value: object) -> float:
    """Parses a duration from a configuration file or a request, and returns its seconds."""
    if isinstance(value, float) and 0 <= value < 1:
        return value  # str() could give "1e-05", which the pattern does not match
    found = QUANTITY.fullmatch(str(value))
    if not found or found[2] not in SECONDS:
        raise ValueError(
            f'{value!r} is not a duration; write seconds, or like "250ms", "5s", "2m", "1h" or "7d"'
        )
    return float(found[1]) * SECONDS[found[2]]


def seconds_in(value: Duration) -> float:
    """Returns the seconds in a duration from Python code.

    A negative duration counts as zero, since it may have been computed from a time that has passed.
    """
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
        seconds = max(value, 0)  # not float() yet, since a huge int would overflow
    else:
        seconds = duration(value)
    if seconds > LONGEST:
        raise ValueError(f"{value!r} is past the limit of 100 years")
    return float(seconds)
