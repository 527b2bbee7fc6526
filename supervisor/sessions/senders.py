"""A message on its way in, and what its sender waits for."""

import asyncio
from collections.abc import Callable
from typing import Any

from ..core.errors import Error
from ..core.records import Run
from .commit.queue import resolve
from .rules.letters import Message
from .streams.feeds import Feed
from .streams.reader import Reader


class Sender:
    """Its future gets the run, once that is on disk."""

    __slots__ = ("future", "message", "timer", "waits_for_room")

    def __init__(self, message: Message) -> None:
        self.message = message
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.waits_for_room = False
        self.timer: asyncio.TimerHandle | None = None

    def reply(self, outcome: Run | Error) -> None:
        """It is called in the same step of the event loop in which the commit is published."""
        if isinstance(outcome, Error):
            resolve(self.future, outcome)
        elif not self.future.done():
            self._accepted(outcome)

    def _accepted(self, run: Run) -> None:
        self.future.set_result(run)

    def _feed_will_see_all_of(self, run: Run, feed: Feed) -> bool:
        """Whether the feed has yet to see all of the run.

        Not so for a repeated request, or if another node's later commit was heard of first.
        """
        return run.id == self.message.run and run.last_id is None and not feed.ahead


class Asker(Sender):
    """Its future gets the terminal event. If that may have been missed, it gets the run or None."""

    __slots__ = ("feed", "on_accepted")

    def __init__(
        self, message: Message, feed: Feed, on_accepted: Callable[[], None] | None
    ) -> None:
        Sender.__init__(self, message)
        self.feed = feed
        self.on_accepted = on_accepted

    def _accepted(self, run: Run) -> None:
        self.message.body = b""  # the store has it now, and the wait may be long
        if self.on_accepted:
            self.on_accepted()
        if self._feed_will_see_all_of(run, self.feed):
            self.feed.expect_ending(run.id, self.future)
        else:
            self.future.set_result(run)


class Streamer(Sender):
    """Points a reader at the run before that can log anything."""

    __slots__ = ("reader",)

    def __init__(self, message: Message, reader: Reader) -> None:
        Sender.__init__(self, message)
        self.reader = reader

    def _accepted(self, run: Run) -> None:
        if self._feed_will_see_all_of(run, self.reader.feed):
            self.reader.follow_run(run)
        self.future.set_result(run)
