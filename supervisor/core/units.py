"""Durations, times and sizes, as people write them and as they are shown."""

from datetime import datetime, timedelta

from supervisord_lite.runtime.durations import QUANTITY, SECONDS
from supervisord_lite.runtime.durations import duration as duration

_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for infix, base in (("", 1000), ("i", 1024))
}
_MOST_DIGITS = 60


def positive_duration(value: object) -> float:
    if not (seconds := duration(value)):
        raise ValueError("the duration must be more than zero")
    return seconds


def moment(text: str) -> datetime:
    """Parses an RFC 3339 time, which must have an offset."""
    try:
        found = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError(f"{text!r} is not a time; write like 2030-01-31T09:00:00Z") from None
    if found.tzinfo is None:
        raise ValueError(f"{text!r} has no offset; end it with Z or an offset such as +02:00")
    return found


def size(value: object) -> int:
    """Parses a size such as "512MB" or "2GiB", and returns it in bytes."""
    found = QUANTITY.fullmatch(str(value))
    if not found or found[2].lower() not in _BYTES:
        raise ValueError(f'{value!r} is not a size; write bytes, or like "512MB" or "2GiB"')
    # Parsed as integers, because a float could be off by a byte.
    whole, _, decimals = found[1][:_MOST_DIGITS].partition(".")
    count: int = int(whole + decimals) * _BYTES[found[2].lower()] // 10 ** len(decimals)
    if count < 1:
        raise ValueError("the size must be at least 1 byte")
    return count


def show_duration(seconds: float) -> str:
    for unit in ("d", "h", "m", "s"):
        if seconds >= SECONDS[unit]:
            return f"{seconds / SECONDS[unit]:.1f}".removesuffix(".0") + unit
    return f"{seconds * 1000:.0f}ms"


def show_size(count: float) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if count >= _BYTES[unit.lower()]:
            return f"{count / _BYTES[unit.lower()]:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"


def moment_or_age(text: str, now: datetime) -> datetime:
    """Parses an RFC 3339 time, or a duration that says how long before `now` the time was."""
    if ":" in text or "-" in text:
        return moment(text)
    try:
        return now - timedelta(seconds=duration(text))
    except OverflowError:
        raise ValueError(f"{text!r} ago is before the year 1; use a shorter age") from None
