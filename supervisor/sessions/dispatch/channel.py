"""The way to one worker process, and the backpressure on what it reports."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

from supervisord_lite.runtime import wire

from ...core.exits import Cause, Exit
from ..commit.queue import CommitQueue, Entry, Reply
from ..rules.commands import OwnerCommand

_UNCOMMITTED = 2**20  # bytes from one process, past which its pipe is left to hold it back
_COMMAND_OVERHEAD = 500
_REST = 0.001  # seconds


class Channel(Protocol):
    """The port that supervisor/workers provides for each of its processes."""

    @property
    def pid(self) -> int: ...

    def submit(self, frames: Sequence[wire.Start]) -> None: ...

    def line_up(self, frames: Iterable[wire.Start]) -> int:
        """Submits the first of them, as many as it could take back. Returns their number."""

    def take_back(self, most: int) -> int:
        """Of those that were lined up last, the number that the process will now never see."""

    def control(self, frame: wire.Control) -> None: ...

    def listen(self, listening: bool) -> None:
        """Pauses or resumes the reading of its reports."""

    def read_logs(self) -> None:
        """Gives its process all that its runs have logged by now."""

    def look(self) -> asyncio.Future[list[wire.Stack]]:
        """Where its threads and tasks are, before it gets whatever is sent to it next."""

    def kill(self, cause: Cause, message: str, traceback: str | None = None) -> None:
        """It gets no more runs from now on."""

    def may_recycle(self) -> bool:
        """Whether the worker's other processes are in place, so that this one can be spared."""

    def dismiss(self, why: str) -> None:
        """It gets no more runs, and a fresh process takes its place."""

    def terminated(self) -> None:
        """Someone has sent it TERM. It ends once its runs have."""

    def end_strays(self, cut_short_from: float | None, running_from: float | None) -> None:
        """Ends the processes that attempts have left running when they were cut short.

        It is called when any attempts have ended, with the monotonic time at which the first of
        those that were cut short had started, and the first of those that go on.
        """

    def note_exception(self, exit: Exit) -> None:
        """Adds to its history that a run raised, and that the process was kept."""


class Backpressure:
    """Submits a process's reports, and stops reading them while too many wait for their commit."""

    def __init__(self, channel: Channel, commits: CommitQueue) -> None:
        self._channel = channel
        self._commits = commits
        self.gather_events = commits.gather_events
        self._uncommitted = 0
        self.is_holding = False
        self._is_resting = False

    def rest(self) -> None:
        """Lets a flood of events pile up in the pipe, which spares both ends most wake-ups."""
        if not self._is_resting:
            self._is_resting = True
            self._channel.listen(False)
            asyncio.get_running_loop().call_later(_REST, self._end_rest)

    def _end_rest(self) -> None:
        self._is_resting = False
        self._channel.listen(not self.is_holding)

    def submit(self, command: OwnerCommand, reply: Reply | None = None) -> None:
        size = command.size()
        committed = partial(self._committed, size + _COMMAND_OVERHEAD, reply)
        self._commits.put(Entry(command, size, committed, False))
        self._uncommitted += size + _COMMAND_OVERHEAD
        if self._uncommitted > _UNCOMMITTED and not self.is_holding:
            self.is_holding = True
            self._channel.listen(False)

    def _committed(self, size: int, reply: Reply | None, outcome: object) -> None:
        self._uncommitted -= size
        if self.is_holding and self._uncommitted <= _UNCOMMITTED:
            self.is_holding = False
            self._channel.listen(not self._is_resting)
        if reply:
            reply(outcome)
