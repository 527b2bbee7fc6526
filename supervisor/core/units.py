"""Durations and sizes, as people write them and as they are shown."""

import re

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for infix, base in (("", 1000), ("i", 1024))
}
_QUANTITY = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+)\s*([A-Za-z]*)\s*")


def duration(value: object) -> float:
    """In seconds."""
    found = _QUANTITY.fullmatch(str(value))
    if not found or found[2] not in _SECONDS:
        raise ValueError(
            f'{value!r} is not a duration; write seconds, or like "250ms", "5s", "2m", "1h" or "7d"'
        )
    return float(found[1]) * _SECONDS[found[2]]


def positive_duration(value: object) -> float:
    if not (seconds := duration(value)):
        raise ValueError("it must be more than zero")
    return seconds


def size(value: object) -> int:
    """In bytes."""
    found = _QUANTITY.fullmatch(str(value))
    if not found or found[2].lower() not in _BYTES:
        raise ValueError(f'{value!r} is not a size; write bytes, or like "512MB" or "2GiB"')
    count = int(float(found[1]) * _BYTES[found[2].lower()])
    if count < 1:
        raise ValueError("it must be a byte at least")
    return count


def show_duration(seconds: float) -> str:
    for unit in ("d", "h", "m", "s"):
        if seconds >= _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.1f}".removesuffix(".0") + unit
    return f"{seconds * 1000:.0f}ms"


def show_size(count: float) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if count >= _BYTES[unit.lower()]:
            return f"{count / _BYTES[unit.lower()]:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"
