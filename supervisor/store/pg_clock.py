"""Predicts the server's time, so that a transaction need not wait a round trip to be told it."""

import time
from collections import deque

# The server refuses a forecast that is further than this from its time on arrival, in seconds.
MOST_AHEAD, MOST_BEHIND = 0.001, 1.0
_READINGS_LAST = 2.0  # seconds for which readings are trusted; the clocks drift little in that time


class ServerClock:
    def __init__(self) -> None:
        self._offsets: deque[float] = deque(maxlen=16)  # each includes one trip to the server
        self._last_reading_at = -_READINGS_LAST

    def note(self, asked_at: float, answer: float) -> None:
        """Records the server's time from a query that was sent at the monotonic time `asked_at`."""
        if asked_at - self._last_reading_at > _READINGS_LAST:
            self._offsets.clear()
        self._offsets.append(answer - asked_at)
        self._last_reading_at = asked_at

    def forecast(self) -> float | None:
        """Returns the earliest server time at which a statement sent now is likely to arrive.

        Returns None if there are too few recent readings.
        """
        now, offsets = time.monotonic(), self._offsets.copy()
        is_known = len(offsets) > 2 and now - self._last_reading_at < _READINGS_LAST
        return now + min(offsets) if is_known else None
