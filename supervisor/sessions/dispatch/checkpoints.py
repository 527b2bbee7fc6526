"""Decides from its checkpoints whether an attempt got further than the previous attempt.

The handler chooses a checkpoint's value, and a value that is new each time, such as a request's id,
must not pass for progress. So a new value counts only if it is the run's first, if the attempt went
through several values, or if it has grown from the previous value. `restart.max_attempts` ends a
run that slips through this.
"""

from typing import Any

from supervisord_lite.runtime.values import unpack_state

_LARGEST_COMPARED = 2**16  # bytes; larger values are compared only by their length


def moved_on(first: bytes | None, last: bytes | None, changes: int) -> bool:
    """Whether the attempt made progress.

    `first` is the checkpoint value that it started from, `last` is its latest, and `changes` is how
    often the value changed.
    """
    if last is None or last == first:
        return False
    if first is None or changes > 1:
        return True
    if max(len(first), len(last)) > _LARGEST_COMPARED:
        return len(last) > len(first)
    return _counts_up(unpack_state(first), unpack_state(last))


def _counts_up(old: Any, new: Any) -> bool:
    """Whether an integer anywhere in the value has increased, or a container has grown."""
    match old, new:
        case int(), int():
            return bool(new > old)
        case dict(), dict():
            return len(new) > len(old) or any(_counts_up(old[k], new.get(k)) for k in old)
        case [*_], [*_]:
            return len(new) > len(old) or any(map(_counts_up, old, new, strict=False))
    return False
