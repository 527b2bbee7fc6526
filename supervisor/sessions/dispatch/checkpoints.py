"""Whether an attempt's checkpoints show that it got further than the one before it.

A checkpoint's value is the handler's own, and one that is new each time, such as a request's id,
must not pass for progress. So it counts only if the attempt went through several values, or if it
counts up from the last. `restart.max_attempts` ends a run that slips through this.
"""

from typing import Any

from supervisord_lite.runtime.values import unpack_state

_LARGEST_COMPARED = 2**16  # bytes; of larger values, the longer is taken to be further on


def moved_on(first: bytes | None, last: bytes | None, changes: int) -> bool:
    """From the value that the attempt started with, its last one, and how often it changed."""
    if last is None or last == first:
        return False
    if first is None or changes > 1:
        return True
    if max(len(first), len(last)) > _LARGEST_COMPARED:
        return len(last) > len(first)
    return _counts_up(unpack_state(first), unpack_state(last))


def _counts_up(old: Any, new: Any) -> bool:
    """Whether a whole number somewhere in it has grown, or a container has."""
    match old, new:
        case int(), int():
            return bool(new > old)
        case dict(), dict():
            return len(new) > len(old) or any(_counts_up(old[k], new.get(k)) for k in old)
        case [*_], [*_]:
            return len(new) > len(old) or any(map(_counts_up, old, new, strict=False))
    return False
