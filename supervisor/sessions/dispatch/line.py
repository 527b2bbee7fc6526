"""Quick runs that wait in a process's queue, behind the one that it is executing.

Waking a process for each run costs more than a quick run does. So a process that takes one run at a
time is sent many at once. These runs are its *line*. They belong to different sessions, and each
one's claim is already on disk.

A run in line is still `queued` to machine.py, and has no attempt. It *begins* when the one before
it ends. If anything else happens to it, such as a cancel, the whole line is first *broken up*: the
process's queue is emptied, the runs that the process had already read begin, and the rest go back
to the scheduler. So a run that is stopped in line never executes, and is never blamed for a crash.

After an attempt that was cut short, the process reads nothing until the line has been broken up, as
the process may have to be replaced.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from .channel import Channel
from .claimed_run import ClaimedRun

_LARGEST = 2**13  # bytes of message and state; a larger run gains little


class Place(NamedTuple):
    run: ClaimedRun
    slot: int
    sent_at: float


class Line:
    def __init__(
        self,
        channel: Channel,
        slots: Iterator[int],
        begin: Callable[[Place], None],
        give_back: Callable[[Sequence[ClaimedRun]], None],
    ) -> None:
        self.places: deque[Place] = deque()
        self._channel = channel
        self._slots = slots
        self._begin = begin
        self._give_back = give_back

    def extend(self, runs: Iterable[ClaimedRun]) -> list[ClaimedRun]:
        """Lines up as many of the runs as fit, from the first on, and returns those."""
        now = time.monotonic()
        offered = [Place(run, next(self._slots), now) for run in takewhile(_may_line_up, runs)]
        count = self._channel.line_up(
            run.start_frame(slot, 0, with_state=True, has_line=True) for run, slot, _ in offered
        )
        del offered[count:]
        self.places += offered
        for place in offered:
            place.run.leave_line = self.break_up
        return [place.run for place in offered]

    def run_in(self, slot: int) -> ClaimedRun | None:
        return next((place.run for place in self.places if place.slot == slot), None)

    def advance(self) -> None:
        """Records that the first run in line has begun."""
        place = self.places.popleft()
        place.run.leave_line = None
        self._begin(place)

    def break_up(self) -> None:
        if not self.places:
            return
        unread = self._channel.take_back(len(self.places))
        while len(self.places) > unread:
            self.advance()
        runs = [place.run for place in self.places]
        self.places.clear()
        for run in runs:
            run.leave_line = None
        self._give_back(runs)


def _may_line_up(run: ClaimedRun) -> bool:
    return run.is_fresh and len(run.work.message) + len(run.session_state) <= _LARGEST
