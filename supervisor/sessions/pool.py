"""One worker's share of this node: how much work to claim, and which process gets it."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..config import Limits, Worker
from ..core.exits import Exit
from ..core.records import Session
from .committer import Committer
from .feeds import Feeds
from .intake import Intake
from .lease import Lease
from .ledger import Grant, Want
from .links import Links
from .reading import Reading
from .runner import Process, Runner
from .turn import Turn

# When runs are shorter than a commit, enough are claimed at once to last for a few commits.
_COMMITS_AHEAD = 3
_LEAST_AHEAD = 0.005  # seconds
_SLOW_RUN = 0.05
_MOST_AHEAD = 256
_TICK = 0.05
_HOARDING = 0.1  # seconds after which a session that has found no process is given back
_RECENT = 200


@dataclass
class Services:
    committer: Committer
    reading: Reading
    feeds: Feeds
    intake: Intake
    lease: Lease
    links: Links
    limits: Limits
    spool: Path  # a folder for files on their way to a process


class Pool:
    def __init__(self, config: Worker, services: Services) -> None:
        self.config = config
        self.services = services
        self.open = True
        self.failure: str | None = None  # why its processes have been given up on
        self.runners: list[Runner] = []
        self.turns: dict[str, Turn] = {}  # by session
        self.recent: OrderedDict[str, None] = OrderedDict()
        self.note_exception: Callable[[Exit], None] = lambda exit: None
        self._queue: dict[Turn, None] = {}
        self._resting: set[Turn] = set()
        self._duration = _SLOW_RUN  # of a run, lately
        self._timer: asyncio.TimerHandle | None = None
        self._checked_at = time.monotonic()

    @property
    def want(self) -> Want | None:
        if not self.open:
            return None
        config = self.config
        one_by_one = config.slow_readers == "pace" or config.max_runs is not None
        span = min(max(self.services.committer.duration * _COMMITS_AHEAD, _LEAST_AHEAD), _SLOW_RUN)
        ahead = 1 if one_by_one else min(max(int(span / self._duration), 1), _MOST_AHEAD)
        room = sum(max(runner.room, 0) + len(runner.turns) for runner in self.runners)
        if room:
            room += (ahead - 1) * len(self.runners)
        sessions = room - len(self.turns) + len(self._resting)
        return Want(sessions, ahead) if sessions > 0 else None

    @property
    def is_hurried(self) -> bool:
        """Whether it has quick runs lined up, each of which needs the event loop to start it."""
        return bool(self._queue) and self._duration < _LEAST_AHEAD

    def add(self, process: Process, concurrency: int) -> Runner:
        """Takes on a process that has loaded. It gets work once it is opened."""
        self.runners.append(runner := Runner(self, process, concurrency))
        self._keep_ticking()
        return runner

    def remove(self, runner: Runner) -> None:
        self.runners.remove(runner)

    def take(self, grant: Grant) -> None:
        earlier = self.turns.get(grant.session.key)
        turn = self.turns[grant.session.key] = Turn(
            self, grant, earlier.record if earlier else None
        )
        if earlier:
            earlier.abandon()
        if self.open and self.services.lease.held:
            turn.prepare()
        else:
            turn.abandon()

    def observe(self, session: Session) -> None:
        self.recent[session.key] = None
        self.recent.move_to_end(session.key)
        if len(self.recent) > _RECENT:
            self.recent.popitem(last=False)
        if turn := self.turns.get(session.key):
            turn.observe(session)

    def enqueue(self, turn: Turn) -> None:
        self._queue[turn] = None
        if turn.retried:
            self._queue = dict.fromkeys(sorted(self._queue, key=_urgency, reverse=True))
        self.dispatch()

    def dispatch(self) -> None:
        now, started = time.monotonic(), []
        free = [runner for runner in self.runners if runner.room > 0]
        for turn in self._queue if self.services.lease.held else ():
            if not free:
                break
            if fit := [runner for runner in free if runner.admits(turn, now)]:
                runner = min(fit, key=lambda runner: len(runner.turns))
                runner.start(turn)
                started.append(turn)
                if not runner.room:
                    free.remove(runner)
        for turn in started:
            del self._queue[turn]
        self._keep_ticking()
        if free:
            self.services.committer.look_for_work()

    def rest(self, turn: Turn) -> None:
        """A turn that is backing off needs no process."""
        self._resting.add(turn)

    def rouse(self, turn: Turn) -> None:
        self._resting.discard(turn)

    def forget(self, turn: Turn) -> None:
        self._queue.pop(turn, None)
        self._resting.discard(turn)
        if self.turns.get(turn.claim.key) is turn:
            del self.turns[turn.claim.key]

    def note_duration(self, seconds: float) -> None:
        """Quick to see that runs have become slow, and slow to believe that they are quick."""
        change = min(max(seconds, 1e-6), _SLOW_RUN) / self._duration
        self._duration *= change ** (0.5 if change > 1 else 0.2)

    def close(self) -> None:
        """Claims nothing more, and gives back every session that is not running."""
        self.open = False
        for turn in list(self.turns.values()):
            if not turn.runner:
                turn.abandon()

    def fence(self) -> None:
        """The lease has lapsed, so another node may start these runs at any moment."""
        for turn in list(self.turns.values()):
            if turn.runner:
                turn.runner.process.kill("interrupted", "this node lost its lease")
            turn.abandon()

    def _keep_ticking(self) -> None:
        if not self._timer and (self.turns or (self.config.watchdog and self.runners)):
            interval = _TICK if self.turns else min((self.config.watchdog or 0) / 4, 1)
            self._timer = asyncio.get_running_loop().call_later(interval, self._tick)

    def _tick(self) -> None:
        self._timer, now = None, time.monotonic()
        for runner in list(self.runners):
            for turn in list(runner.turns.values()):
                turn.tick()
        if watchdog := self.config.watchdog:
            # If this loop was held up, what the processes said has yet to be read.
            late = now - self._checked_at > watchdog / 2 + _TICK
            for runner in self.runners:
                runner.check_pulse(watchdog, excused=late)
        self._checked_at = now
        self.dispatch()
        if any(runner.room for runner in self.runners):
            return
        for turn in list(self._queue):
            if not turn.retried and now - turn.since > _HOARDING:
                turn.abandon()
                self._duration = _SLOW_RUN


def _urgency(turn: Turn) -> tuple[bool, tuple[int, ...]]:
    return turn.retried, turn.record.cohort or ()
