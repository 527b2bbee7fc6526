"""Predicts the server's time, so that a transaction need not wait a round trip to be told it."""

import time
from collections import deque

# The server refuses a forecast that is further than this from its time on arrival, in seconds.
MOST_AHEAD, MOST_BEHIND = 0.001, 1.0
_GOOD_FOR = 2.0  # seconds, in which the two clocks can't drift far apart


class ServerClock:
    def __init__(self) -> None:
        self._offsets: deque[float] = deque(maxlen=16)  # each includes one trip to the server
        self._told_at = -_GOOD_FOR

    def note(self, asked_at: float, answer: float) -> None:
        """`asked_at` is monotonic."""
        if asked_at - self._told_at > _GOOD_FOR:
            self._offsets.clear()
        self._offsets.append(answer - asked_at)
        self._told_at = asked_at

    def forecast(self) -> float | None:
        """The earliest that a statement sent now is likely to arrive, if that is known."""
        now, offsets = time.monotonic(), self._offsets.copy()
        is_known = len(offsets) > 2 and now - self._told_at < _GOOD_FOR
        return now + min(offsets) if is_known else None
