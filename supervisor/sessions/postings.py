"""A letter on its way in, and what its sender waits for."""

import asyncio
from collections.abc import Callable
from typing import Any

from ..core.errors import Error
from ..core.records import Run
from .commands import Letter
from .committer import resolve
from .feeds import Feed
from .reader import Reader


class Posting:
    """Its future comes to the run, once that is on disk."""

    __slots__ = ("future", "letter", "patient", "timer")

    def __init__(self, letter: Letter) -> None:
        self.letter = letter
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.patient = False
        self.timer: asyncio.TimerHandle | None = None

    def reply(self, outcome: Run | Error) -> None:
        """It is called in the same step of the event loop as the commit's news."""
        if isinstance(outcome, Error):
            resolve(self.future, outcome)
        elif not self.future.done():
            self._accepted(outcome)

    def _accepted(self, run: Run) -> None:
        self.future.set_result(run)

    def _is_news(self, run: Run, feed: Feed) -> bool:
        """Whether the feed has yet to see all of the run.

        Not so for a repeated request, or if another node's later commit was heard of first.
        """
        return run.id == self.letter.run and run.last_id is None and not feed.ahead


class Asking(Posting):
    """Its future comes to the terminal event, or else to the run or None, to look that up."""

    __slots__ = ("feed", "on_accepted")

    def __init__(self, letter: Letter, feed: Feed, on_accepted: Callable[[], None] | None) -> None:
        Posting.__init__(self, letter)
        self.feed = feed
        self.on_accepted = on_accepted

    def _accepted(self, run: Run) -> None:
        self.letter.message = b""  # the store has it now, and the wait may be long
        if self.on_accepted:
            self.on_accepted()
        if self._is_news(run, self.feed):
            self.feed.expect_ending(run.id, self.future)
        else:
            self.future.set_result(run)


class Streaming(Posting):
    """Points a reader at the run before that can log anything."""

    __slots__ = ("reader",)

    def __init__(self, letter: Letter, reader: Reader) -> None:
        Posting.__init__(self, letter)
        self.reader = reader

    def _accepted(self, run: Run) -> None:
        if self._is_news(run, self.reader.feed):
            self.reader.follow_run(run)
        self.future.set_result(run)
