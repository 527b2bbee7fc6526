"""Submits callers' messages for commit, and queues the callers who wait for mailbox room.

Each session with waiting callers has a first-in, first-out line. When a commit makes room in the
mailbox, as many messages as fit are offered from the front of the line. Those that are refused go
back to the front. A caller whose time runs out gets one last try.

Messages that need no room must not be stuck in a line. So delayed ones skip it, and repeats of
accepted messages are picked out of it whenever its front is refused.
"""

import asyncio
import math
from collections.abc import Callable, Iterable
from itertools import islice

from ..core.errors import Error, MailboxFull
from ..core.keys import worker_of
from ..core.records import Run, Session
from .commit.queue import CommitQueue
from .rules.commands import Accept
from .rules.policy import Policy
from .senders import Sender
from .streams.feeds import Feed, Feeds

# Seconds between retries, since room under a worker's overall limits can appear without any change
# to this session.
_RETRY_AFTER = 0.25
_REPEATS_AT_ONCE = 100
_MORE_ROOM = 0.005  # seconds that a long line waits for more room, so as to offer more at once


class WaitingRoom:
    def __init__(self, commits: CommitQueue, feeds: Feeds, policy: Policy) -> None:
        self._commits = commits
        self._feeds = feeds
        self._policy = policy
        self._lines: dict[str, _Line] = {}

    def enter(self, sender: Sender, block: float) -> None:
        """Offers the message, which may wait up to `block` seconds for room.

        Always call `leave` afterwards, whatever the outcome.
        """
        sender.waits_for_room = block > 0
        message = sender.message
        if block and message.if_busy == "wait" and not message.delay and message.at is None:
            self._join_line(sender, block)
        else:  # skips the line: a message with if_busy="cancel" must not wait for the runs to end
            self._offer_once(sender, block)

    def leave(self, sender: Sender) -> bool:
        """Removes the sender from its line.

        Returns False if it is not there or is being committed.
        """
        sender.waits_for_room = False
        if sender.timer:
            sender.timer.cancel()
        line = self._lines.get(sender.message.key)
        return line is not None and line.leave(sender)

    def sessions_changed(self, sessions: Iterable[Session]) -> None:
        for session in sessions if self._lines else ():
            if line := self._lines.get(session.key):
                line.offer_if_room()

    def refuse_all(self, error: Error) -> None:
        for line in list(self._lines.values()):
            for sender in list(line.senders):
                if self.leave(sender):
                    sender.reply(error)

    def _join_line(self, sender: Sender, block: float) -> None:
        key = sender.message.key
        if key not in self._lines:
            feed = self._feeds.hold(key)  # so that the line is told of the session's changes
            self._lines[key] = _Line(feed, self._commits, self._policy, self._close_line)
        if block < math.inf:
            sender.timer = asyncio.get_running_loop().call_later(block, self._give_up, sender)
        self._lines[key].join(sender)

    def _close_line(self, feed: Feed) -> None:
        del self._lines[feed.key]
        self._feeds.let_go(feed)

    def _give_up(self, sender: Sender) -> None:
        if self.leave(sender):
            self._offer_once(sender)

    def _offer_once(self, sender: Sender, block: float = 0) -> None:
        def answer(outcomes: list[Run | Error] | Error) -> None:
            outcome = outcomes if isinstance(outcomes, Error) else outcomes[0]
            if sender.waits_for_room and isinstance(outcome, MailboxFull):
                self._join_line(sender, block)
            else:
                sender.reply(outcome)

        self._commits.offer(Accept([sender.message], note_refusals=not block), answer)


class _Line:
    """One session's waiting senders. Only those at the front are offered, so none overtakes."""

    def __init__(
        self, feed: Feed, commits: CommitQueue, policy: Policy, on_empty: Callable[[Feed], None]
    ) -> None:
        self.senders: dict[Sender, None] = {}
        self._feed = feed
        self._commits = commits
        self._policy = policy
        self._on_empty = on_empty
        self._offered: list[Sender] = []
        self._timer: asyncio.Handle | None = None
        self._gathering = False  # whether `_timer` is the `_MORE_ROOM` wait
        self._loop = asyncio.get_running_loop()

    def join(self, sender: Sender) -> None:
        self.senders[sender] = None
        if not self._offered and not self._timer:
            self._timer = self._loop.call_soon(self._offer)  # lets more senders join first

    def leave(self, sender: Sender) -> bool:
        found = sender in self.senders
        self.senders.pop(sender, None)
        return found

    def offer_if_room(self) -> None:
        if self._offered or not self.senders or (room := self._room()) <= 0:
            return
        if room >= min(len(self.senders), self._mailbox / 2):
            self._offer()
        elif not self._gathering:
            self._offer_after(_MORE_ROOM)
            self._gathering = True

    @property
    def _mailbox(self) -> int:
        return self._policy.worker(worker_of(self._feed.key)).mailbox

    def _room(self) -> int:
        head = self._feed.head
        return head.room(self._mailbox) if head else self._mailbox

    def _offer_after(self, seconds: float) -> None:
        self._clear_timer()
        self._timer = self._loop.call_later(seconds, self._offer)

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._gathering = None, False

    def _offer(self) -> None:
        self._clear_timer()
        if not self.senders:
            self._on_empty(self._feed)
            return
        self._offered = list(islice(self.senders, max(self._room(), 1)))
        for sender in self._offered:
            del self.senders[sender]
        messages = [sender.message for sender in self._offered]
        self._commits.offer(Accept(messages, note_refusals=False), self._answer)

    def _answer(self, outcomes: list[Run | Error] | Error) -> None:
        offered, self._offered = self._offered, []
        if isinstance(outcomes, Error):
            outcomes = [outcomes] * len(offered)
        refused: dict[Sender, None] = {}
        for sender, outcome in zip(offered, outcomes, strict=True):
            if sender.waits_for_room and isinstance(outcome, MailboxFull):
                refused[sender] = None
            else:
                sender.reply(outcome)
        if refused:
            self.senders = refused | self.senders
            self._pick_out_repeats(behind=len(refused))
        if not self.senders:
            self._offer()
            return
        self._offer_after(_RETRY_AFTER)
        if not refused:
            self.offer_if_room()

    def _pick_out_repeats(self, behind: int) -> None:
        """Answers those behind the first few senders whose idempotency key already has a run."""

        def answer(outcomes: list[Run | Error] | Error) -> None:
            if isinstance(outcomes, Error):
                for sender in some:
                    sender.may_be_a_repeat = True
                return
            for sender, outcome in zip(some, outcomes, strict=True):
                if not isinstance(outcome, MailboxFull) and self.leave(sender):
                    sender.reply(outcome)

        unchecked = (one for one in islice(self.senders, behind, None) if one.may_be_a_repeat)
        if some := list(islice(unchecked, _REPEATS_AT_ONCE)):
            for sender in some:
                sender.may_be_a_repeat = False
            messages = [sender.message for sender in some]
            self._commits.offer(Accept(messages, note_refusals=False, only_repeats=True), answer)
