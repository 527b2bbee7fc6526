"""The interface to one worker process, and the backpressure on its reports."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

from supervisord_lite.runtime import wire

from ...core.exits import Cause, Exit
from ..commit.queue import CommitQueue, Reply
from ..rules.commands import OwnerCommand

_UNCOMMITTED = 2**20  # bytes of uncommitted reports past which a process's pipe is not read
_COMMAND_OVERHEAD = 500
_PAUSE = 0.001  # seconds


class Channel(Protocol):
    """The port that supervisor/workers provides for each of its processes."""

    @property
    def pid(self) -> int: ...

    def submit(self, frames: Sequence[wire.Start]) -> None: ...

    def line_up(self, frames: Iterable[wire.Start]) -> int:
        """Submits as many frames as can later be taken back. Returns how many that was."""

    def take_back(self, most: int) -> int:
        """Removes up to `most` unread frames from the end of the queue. Returns how many."""

    def control(self, frame: wire.Control) -> None: ...

    def listen(self, listening: bool) -> None:
        """Pauses or resumes reading the process's reports."""

    def read_logs(self) -> None:
        """Reads the log pipe now, and passes what it holds to `Process.receive_logs`."""

    def sample_stacks(self) -> asyncio.Future[list[wire.Stack]]:
        """Requests the stacks of the process's threads and tasks.

        The request reaches the process before anything that is sent to it afterwards.
        """

    def kill(self, cause: Cause, message: str, traceback: str | None = None) -> None:
        """Kills the process, and gives it no more runs in the meantime."""

    def may_recycle(self) -> bool:
        """Whether the worker's other processes are in place, so that this one can be spared."""

    def dismiss(self, why: str) -> None:
        """Retires the process: it gets no more runs, and a fresh process takes its place."""

    def terminated(self) -> None:
        """Notes that the process was sent SIGTERM. It exits once its runs have ended."""

    def end_strays(self, cut_short_from: float | None, running_from: float | None) -> None:
        """Ends the subprocesses that attempts left running when they were cut short.

        It is called whenever attempts have ended. `cut_short_from` is when the earliest attempt
        that was cut short started, and `running_from` is when the earliest attempt that is still
        running started. Both are monotonic times, or None if there is no such attempt.
        """

    def note_exception(self, exit: Exit) -> None:
        """Records in the process's history that a run raised, and that the process was kept."""


class Backpressure:
    """Submits a process's reports, and stops reading them while too many wait for their commit."""

    def __init__(self, channel: Channel, commits: CommitQueue) -> None:
        self._channel = channel
        self._commits = commits
        self.gather_events = commits.gather_events
        self._uncommitted = 0
        self.is_holding = False
        self._is_paused = False

    def pause_briefly(self) -> None:
        """Stops reading for a moment, so that a flood of events is read in larger batches."""
        if not self._is_paused:
            self._is_paused = True
            self._channel.listen(False)
            asyncio.get_running_loop().call_later(_PAUSE, self._end_pause)

    def _end_pause(self) -> None:
        self._is_paused = False
        self._channel.listen(not self.is_holding)

    def submit(self, command: OwnerCommand, reply: Reply | None = None) -> None:
        size = command.size() + _COMMAND_OVERHEAD
        self._commits.submit(command, partial(self._committed, size, reply))
        self._uncommitted += size
        if self._uncommitted > _UNCOMMITTED and not self.is_holding:
            self.is_holding = True
            self._channel.listen(False)

    def _committed(self, size: int, reply: Reply | None, outcome: object) -> None:
        self._uncommitted -= size
        if self.is_holding and self._uncommitted <= _UNCOMMITTED:
            self.is_holding = False
            self._channel.listen(not self._is_paused)
        if reply:
            reply(outcome)
