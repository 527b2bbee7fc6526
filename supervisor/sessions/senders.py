"""A caller's message that is waiting to be accepted, with the future that the caller awaits."""

import asyncio
from collections.abc import Callable
from typing import Any

from ..core.errors import Error
from ..core.records import Run
from .commit.queue import resolve
from .rules.messages import Message
from .streams.feeds import Feed
from .streams.reader import Reader


class Sender:
    """A caller who only sends. The future resolves to the run, once the run is on disk."""

    __slots__ = ("future", "may_be_a_repeat", "message", "timer", "waits_for_room")

    def __init__(self, message: Message) -> None:
        self.message = message
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.waits_for_room = False
        self.may_be_a_repeat = message.idempotency is not None  # until the store has been asked
        self.timer: asyncio.TimerHandle | None = None

    def reply(self, outcome: Run | Error) -> None:
        """Answers the caller, in the same step of the event loop that publishes the commit."""
        if isinstance(outcome, Error):
            resolve(self.future, outcome)
        elif not self.future.done():
            self._accepted(outcome)

    def _accepted(self, run: Run) -> None:
        self.future.set_result(run)

    def _feed_will_see_all_of(self, run: Run, feed: Feed) -> bool:
        """Whether all of the run's events are still to come, so that the feed will see each.

        That is false for a repeated request, and if the feed has already heard of a later commit by
        another node.
        """
        return run.id == self.message.run and run.last_id is None and not feed.ahead


class Asker(Sender):
    """A caller who waits for the result.

    The future resolves to the run's terminal event. If the feed may have missed that event, it
    resolves to the run or None instead, and the caller reads the store.
    """

    __slots__ = ("feed", "on_accepted")

    def __init__(
        self, message: Message, feed: Feed, on_accepted: Callable[[], None] | None
    ) -> None:
        Sender.__init__(self, message)
        self.feed = feed
        self.on_accepted = on_accepted

    def _accepted(self, run: Run) -> None:
        self.message.body = b""  # frees memory: the body is stored, and the wait may be long
        if self.on_accepted:
            self.on_accepted()
        if self._feed_will_see_all_of(run, self.feed):
            self.feed.expect_ending(run.id, self.future)
        else:
            self.future.set_result(run)


class Streamer(Sender):
    """A caller who streams the run. The reader is attached before the run can log anything."""

    __slots__ = ("reader",)

    def __init__(self, message: Message, reader: Reader) -> None:
        Sender.__init__(self, message)
        self.reader = reader

    def _accepted(self, run: Run) -> None:
        if self._feed_will_see_all_of(run, self.reader.feed):
            self.reader.follow_run(run)
        self.future.set_result(run)
