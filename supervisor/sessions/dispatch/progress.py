"""Whether an attempt made progress, which ends its run's streak of crashes.

An attempt has made progress if the next one will start further on. That is plain when it logged
events that stand. A checkpoint's value is the handler's own, and one that is new each time, such as
a request's id, must not pass for progress. So a checkpoint counts only if the attempt went through
several, or if its value counts up from the last. `restart.max_attempts` ends what slips through.
"""

from typing import Any

from supervisord_lite.runtime.events import REWIND
from supervisord_lite.runtime.values import unpack_state

_LARGEST_COMPARED = 2**16  # bytes; of larger values, the longer is taken to be further on


class ProgressWatch:
    def __init__(self, progress: bytes | None) -> None:
        """`progress` is that of the checkpoint that the attempt starts from."""
        self._first = self._last = progress
        self._changes = 0
        self._events_stand = False
        # A handler that has rewound will do so again. Its events stand once a checkpoint follows.
        self._rewinds = self._events_wait = False

    @property
    def progressed(self) -> bool:
        first, last = self._first, self._last
        if self._events_stand:
            return True
        if last is None or last == first:
            return False
        if first is None or self._changes > 1:
            return True
        if max(len(first), len(last)) > _LARGEST_COMPARED:
            return len(last) > len(first)
        return _counts_up(unpack_state(first), unpack_state(last))

    def logged(self, name: str) -> None:
        if name == REWIND:
            self._rewinds = True
        elif self._rewinds:
            self._events_wait = True
        else:
            self._events_stand = True

    def checkpointed(self, progress: bytes) -> None:
        self._events_stand |= self._events_wait
        self._changes += progress != self._last
        self._last = progress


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
