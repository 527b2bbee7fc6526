"""Takes messages in, and keeps the senders who will wait for room in the order they came."""

import asyncio
import math
from itertools import islice

from ..core.errors import Error, MailboxFull
from ..core.records import Run, worker_of
from .commands import Accept
from .committer import Committer
from .feeds import Feed, Feeds
from .postings import Posting

_LOOK_AGAIN = 0.25  # a worker's own limits ease without any change to this session
_MORE_ROOM = 0.005  # seconds that a long line waits for more than a little room


class Intake:
    def __init__(self, committer: Committer, feeds: Feeds) -> None:
        self._committer = committer
        self._feeds = feeds
        self._lines: dict[str, _Line] = {}

    def post(self, posting: Posting, patience: float) -> None:
        """Waits up to `patience` seconds for room. Withdraw it afterwards, whatever came of it."""
        if not patience:
            self._offer_once(posting)
            return
        key = posting.letter.key
        if key not in self._lines:
            self._lines[key] = _Line(self._feeds.hold(key), self._committer, self)
        posting.patient = True
        if patience < math.inf:
            posting.timer = asyncio.get_running_loop().call_later(patience, self._give_up, posting)
        self._lines[key].join(posting)

    def withdraw(self, posting: Posting) -> bool:
        """Takes it out of its line. False if it is not there, or is being committed."""
        posting.patient = False
        if posting.timer:
            posting.timer.cancel()
        line = self._lines.get(posting.letter.key)
        return line is not None and line.leave(posting)

    def expect_room(self, run: Run) -> None:
        """The next commit ends this run and those before it, so it can accept as many more."""
        if line := self._lines.get(run.key):
            line.offer_if_room(run.seq)

    def refuse_all(self, error: Error) -> None:
        for line in list(self._lines.values()):
            for posting in list(line.postings):
                if self.withdraw(posting):
                    posting.reply(error)

    def close_line(self, feed: Feed) -> None:
        del self._lines[feed.key]
        self._feeds.let_go(feed)

    def _give_up(self, posting: Posting) -> None:
        if self.withdraw(posting):
            self._offer_once(posting)

    def _offer_once(self, posting: Posting) -> None:
        self._committer.offer(
            Accept([posting.letter]),
            lambda outcome: posting.reply(outcome if isinstance(outcome, Error) else outcome[0]),
        )


class _Line:
    """One session's patient senders. Only its front is offered, so nobody overtakes."""

    def __init__(self, feed: Feed, committer: Committer, intake: Intake) -> None:
        self.postings: dict[Posting, None] = {}
        self._feed = feed
        self._committer = committer
        self._intake = intake
        self._offered: list[Posting] = []
        self._timer: asyncio.Handle | None = None
        self._gathering = False  # the timer is the short one
        self._loop = asyncio.get_running_loop()
        feed.on_change = self.offer_if_room

    def join(self, posting: Posting) -> None:
        self.postings[posting] = None
        if not self._offered and not self._timer:
            self._timer = self._loop.call_soon(self._offer)  # others may join in this step

    def leave(self, posting: Posting) -> bool:
        found = posting in self.postings
        self.postings.pop(posting, None)
        return found

    def offer_if_room(self, ending: int | None = None) -> None:
        if self._offered or not self.postings or (room := self._room(ending)) <= 0:
            return
        if room >= min(len(self.postings), self._mailbox / 2):
            self._offer(ending)
        elif not self._gathering:
            self._offer_after(_MORE_ROOM)
            self._gathering = True

    @property
    def _mailbox(self) -> int:
        return self._committer.capacity.mailboxes.get(worker_of(self._feed.key), 1)

    def _room(self, ending: int | None = None) -> int:
        """`ending` is the number of a run that will have ended by the time of the offer."""
        if not (head := self._feed.head):
            return self._mailbox
        return self._mailbox - (head.waiting if ending is None else head.next_seq - 1 - ending)

    def _offer_after(self, seconds: float) -> None:
        self._clear_timer()
        self._timer = self._loop.call_later(seconds, self._offer)

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._gathering = None, False

    def _offer(self, ending: int | None = None) -> None:
        self._clear_timer()
        self._offered = list(islice(self.postings, max(self._room(ending), 1)))
        if not self._offered:
            self._feed.on_change = None
            self._intake.close_line(self._feed)
            return
        for posting in self._offered:
            del self.postings[posting]
        letters = [posting.letter for posting in self._offered]
        self._committer.offer(Accept(letters, note_refusals=False), self._answer)

    def _answer(self, outcomes: list[Run | Error] | Error) -> None:
        offered, self._offered = self._offered, []
        if isinstance(outcomes, Error):
            outcomes = [outcomes] * len(offered)
        refused: dict[Posting, None] = {}
        for posting, outcome in zip(offered, outcomes, strict=True):
            if posting.patient and isinstance(outcome, MailboxFull):
                refused[posting] = None
            else:
                posting.reply(outcome)
        if refused:
            self.postings = refused | self.postings
        if not self.postings:
            self._offer()
            return
        self._offer_after(_LOOK_AGAIN)
        if not refused:
            self.offer_if_room()
