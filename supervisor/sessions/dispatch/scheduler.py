"""Schedules one worker on this node: how many sessions to claim, and which process gets each run.

The scheduler claims as many sessions as its processes have room for. When runs are not much longer
than a commit it claims further sessions ahead, so that a process need not wait for the store
between two runs. A session's next run is never among those: it is claimed only by the commit that
ends the one before it. A claim that finds no process soon is given back, for any node to take. The
quickest runs wait in the processes' own queues (line.py).
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from supervisord_lite.runtime import wire

from ...config import Limits, Worker
from ...core.records import Session
from ...core.urls import UrlSigner
from ...store.read_pool import ReadPool
from ..commit.queue import CommitQueue
from ..lease import Lease
from ..rules.claims import Grant
from ..streams.feeds import Feeds
from .channel import Channel
from .claimed_run import ClaimedRun
from .machine import Event
from .process import Process
from .tail import TailCopy

MOST_AHEAD = 256  # the most sessions to claim ahead for each process
_COMMITS_AHEAD = 3
_NEGLIGIBLE = 20  # a run that lasts this many commits gains too little from a claim ahead
# The rest are seconds.
_LEAST_AHEAD, _LONGEST_AHEAD = 0.005, 0.05
_QUICK_RUN, _SLOW_RUN = 0.01, 0.2
_TICK = 0.05
_GIVE_BACK_AFTER = 0.1
_LINGER = 0.5  # how long a waiting run keeps its process, unless another run needs it
# With a shorter `run_timeout`, waiting for a process could use up much of it, so nothing is claimed
# ahead.
_SHORT_TIMEOUT = 10

_RECENT = 200  # sessions

type _Rank = tuple[bool, tuple[int, ...], int]


class Scheduler:
    def __init__(
        self,
        name: str,
        config: Worker,
        *,
        commits: CommitQueue,
        lease: Lease,
        feeds: Feeds,
        read: ReadPool,
        urls: UrlSigner,
        limits: Limits,
        spool: Path,
    ) -> None:
        """`spool` is a folder for files on their way to a process."""
        self.name = name
        self.config = config
        self.is_open = True
        self.failure: str | None = None  # why its processes have been given up on
        self.runs: dict[str, ClaimedRun] = {}  # by session
        self.recent: OrderedDict[str, None] = OrderedDict()  # other sessions that changed lately
        self._commits = commits
        self._lease = lease
        self._feeds = feeds
        self._read = read
        self._urls = urls
        self._limits = limits
        self._spool = spool
        self._processes: list[Process] = []
        # One queue for each rank. Runs of one rank are admitted by the same processes, so only the
        # first of each queue needs to be checked.
        self._queues: dict[_Rank, OrderedDict[ClaimedRun, None]] = {}
        self._run_seconds = _SLOW_RUN  # a moving average of how long a run takes
        self._released_at = 0.0  # when it last gave back claims that had found no process
        self._timer: asyncio.TimerHandle | None = None
        self._checked_at = time.monotonic()

    @property
    def may_run(self) -> bool:
        return self._lease.held

    def wanted(self) -> int:
        """How many more sessions the scheduler would claim now."""
        room, ahead = 0, self._claims_ahead()
        for process in self._processes:
            if places := process.places:
                room += places + ahead
        return max(room - len(self.runs), 0)

    def add(self, channel: Channel, ready: wire.Ready) -> Process:
        """Adds a process that has loaded its handler.

        It gets work once `Process.open` is called.
        """
        process = Process(channel, ready, self, self._commits, self._urls, self._limits)
        self._processes.append(process)
        self._keep_ticking()
        return process

    def remove(self, process: Process) -> None:
        self._processes.remove(process)

    def take(self, grants: Sequence[Grant], age: float, *, is_safe: bool) -> None:
        """Takes the claims of a commit that began `age` seconds ago.

        Claims are not safe if the lease may have lapsed since they were made.
        """
        would_overtake = time.monotonic() - age < self._released_at
        for grant in grants:
            has_a_past = grant.work.run.first_id is not None or grant.work.run.has_steps
            tail = TailCopy(grant, self._read, self._spool) if has_a_past else None
            if earlier := self.runs.get(grant.session.key):
                earlier.handle("claim_lost")
            run = self.runs[grant.session.key] = ClaimedRun(grant, tail, self, self._commits)
            if is_safe and self.is_open and not would_overtake:
                run.load()
            else:
                run.handle("unwanted")
        self.dispatch()

    def observe(self, session: Session) -> None:
        """Handles a committed change to one of the worker's sessions."""
        if run := self.runs.get(session.key):
            run.observe(session)
            self.pace(run)
        else:
            self._note_recent(session.key)

    def pace(self, run: ClaimedRun) -> None:
        """With `slow_readers = "pace"`, lets the handler go a window ahead of its readers."""
        if run.state != "running" or (attempt := run.attempt).credit is None:
            return
        if (credit := self._credit(run)) > attempt.credit:
            attempt.credit = credit
            attempt.channel.control(wire.Credit(attempt.slot, credit))

    def enqueue(self, run: ClaimedRun) -> None:
        self._queues.setdefault(_rank(run), OrderedDict())[run] = None

    def give_back(self, runs: Sequence[ClaimedRun]) -> None:
        """Puts runs from a broken-up line back at the front of their queues."""
        for run in reversed(runs):
            self.enqueue(run)
            self._queues[_rank(run)].move_to_end(run, last=False)
        asyncio.get_running_loop().call_soon(self.dispatch)

    def forget(self, run: ClaimedRun) -> None:
        if not run.has_started:
            self._dequeue(run)
        if self.runs.get(run.claim.key) is run:
            del self.runs[run.claim.key]
            self._note_recent(run.claim.key)

    def dispatch(self) -> None:
        free = [process for process in self._processes if process.room > 0]
        if self.may_run:
            self._break_up_lines_in_the_way(has_room=bool(free))
            if free and self._queues:
                self._start_runs(free)
            if self._queues and self._is_quick:
                self._line_up_runs()
        self._keep_ticking()
        if self.name in self._commits.search and self.wanted():
            self._commits.look_for_work()

    def make_room(self) -> None:
        """If runs are waiting and no process has room, asks the runs that are idle to park."""
        is_wanted = self._queues or self.name in self._commits.search
        if is_wanted and not any(process.room for process in self._processes):
            for process in self._processes:
                process.park_idle_runs(0)

    def note_durations(self, seconds: float, runs: int) -> None:
        """Updates the moving average of run time. The average rises faster than it falls."""
        change = min(max(seconds, 1e-6), _SLOW_RUN) / self._run_seconds
        self._run_seconds *= change ** (1 - (0.5 if change > 1 else 0.8) ** runs)

    def close(self) -> None:
        """Claims nothing more, and gives back every run that has not started."""
        self.is_open = False
        self._tell_all("unwanted")

    def fence(self) -> None:
        """Stops every run because the lease has lapsed, and another node may now start them."""
        self._tell_all("lease_lost", "this node lost its lease")

    def _note_recent(self, key: str) -> None:
        self.recent[key] = None
        self.recent.move_to_end(key)
        if len(self.recent) > _RECENT:
            self.recent.popitem(last=False)

    def _tell_all(self, event: Event, detail: object = None) -> None:
        for run in list(self.runs.values()):
            run.handle(event, detail)

    @property
    def _is_quick(self) -> bool:
        return self._run_seconds < _QUICK_RUN and self._claims_ahead() > 0

    def _claims_ahead(self) -> int:
        """How many sessions to claim beyond a process's room, to keep it busy for a few commits."""
        config, commit_seconds = self.config, self._commits.commit_seconds
        has_short_timeout = config.run_timeout is not None and config.run_timeout < _SHORT_TIMEOUT
        if config.slow_readers == "pace" or config.max_runs is not None or has_short_timeout:
            return 0
        span = min(max(commit_seconds * _COMMITS_AHEAD, _LEAST_AHEAD), _LONGEST_AHEAD)
        is_short = self._run_seconds < min(commit_seconds * _NEGLIGIBLE, _SLOW_RUN * 0.9)
        return min(max(int(span / self._run_seconds) - 1, is_short), MOST_AHEAD)

    def _break_up_lines_in_the_way(self, *, has_room: bool) -> None:
        """Breaks up a line if a process is idle, or if a queued run outranks a run in the line."""
        if lines := [process.line for process in self._processes if process.line.places]:
            if has_room and not self._queues:
                max(lines, key=lambda line: len(line.places)).break_up()
            elif self._queues:
                top = max(self._queues)
                for line in lines:
                    if _rank(line.places[-1].run) < top:
                        line.break_up()

    def _start_runs(self, free: list[Process]) -> None:
        now, is_paced, used = time.monotonic(), self.config.slow_readers == "pace", free.copy()
        for rank in sorted(self._queues, reverse=True):
            while free and (queue := self._queues.get(rank)):
                run = next(iter(queue))
                if not (fit := [process for process in free if process.admits(run, now)]):
                    break
                self._dequeue(run)
                process = min(fit, key=_load)
                credit = max(self._credit(run), 0) if is_paced else None
                process.start(run, credit, is_quick=self._is_quick)
                if not process.room:
                    free.remove(process)
        for process in used:
            process.send()

    def _line_up_runs(self) -> None:
        """Shares the runs of the highest rank evenly among the processes' lines."""
        queue = self._queues[rank := max(self._queues)]
        busy = [process for process in self._processes if process.takes_a_line and process.runs]
        for dealt, process in enumerate(busy):
            share = math.ceil(len(queue) / (len(busy) - dealt))
            room = max(self._claims_ahead() - len(process.line.places), 0)
            for run in process.line.extend(islice(queue, min(share, room))):
                del queue[run]
        if not queue:
            del self._queues[rank]

    def _credit(self, run: ClaimedRun) -> int:
        return run.session.position + self.config.window - self._feeds.backlog(run.session)

    def _dequeue(self, run: ClaimedRun) -> None:
        if (queue := self._queues.get(rank := _rank(run))) is not None:
            queue.pop(run, None)
            if not queue:
                del self._queues[rank]

    def _keep_ticking(self) -> None:
        if not self._timer and (self.runs or (self.config.watchdog and self._processes)):
            interval = _TICK if self.runs else min((self.config.watchdog or 0) / 4, 1)
            self._timer = asyncio.get_running_loop().call_later(interval, self._tick)

    def _tick(self) -> None:
        self._timer, now = None, time.monotonic()
        for process in self._processes:
            for run in process.runs.values():
                run.attempt.recorder.announce()
                run.attempt.steps.announce()
                self.pace(run)  # a reader may have stalled
            process.park_idle_runs(_LINGER)
            if process.is_stalled(now, _TICK):
                process.end_line()
        if watchdog := self.config.watchdog:
            # If the event loop was blocked, the processes' reports may still be unread.
            late = now - self._checked_at > watchdog / 2 + _TICK
            for process in self._processes:
                process.check_watchdog(watchdog, excused=late)
        self._checked_at = now
        self.dispatch()
        self.make_room()
        if not any(process.room for process in self._processes):
            self._release_overdue_claims(now)

    def _release_overdue_claims(self, now: float) -> None:
        """Releases the claims that have waited too long for a process.

        The claims queued behind them are released too, since they would otherwise overtake them.
        """
        longest = _GIVE_BACK_AFTER + (2 * self._run_seconds if self._claims_ahead() else 0)
        queued = [run for queue in self._queues.values() for run in queue]
        if overdue := [_rank(run) for run in queued if now - run.claimed_at > longest]:
            highest, self._run_seconds, self._released_at = max(overdue), _SLOW_RUN, now
            for run in queued:
                if _rank(run) <= highest:
                    run.handle("unwanted")


def _rank(run: ClaimedRun) -> _Rank:
    """A higher rank starts first: retries, the most suspect first, and then by priority."""
    return run.work.run.attempts > 1, run.work.crashes.cohort or (), run.priority


def _load(process: Process) -> int:
    return len(process.runs)
