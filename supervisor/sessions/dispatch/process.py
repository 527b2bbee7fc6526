"""One worker process, as its scheduler sees it: its runs, its watchdog, and who is to blame.

When a process dies with one run in it, the crash is charged to that run's restart budget. With
several runs, none is charged: they become suspects, and are retried in ever smaller cohorts
(core/suspicion.py) until one dies alone.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Protocol

from supervisord_lite.runtime import wire

from ...config import Limits, Worker
from ...core import suspicion
from ...core.exits import Cause, Exit
from ...core.units import show_duration
from ...core.urls import UrlSigner
from ..commit.queue import CommitQueue
from ..rules.commands import Crash
from .channel import Backpressure, Channel
from .claimed_run import Attempt, ClaimedRun
from .line import Line, Place
from .logs import LogRecorder
from .recorder import Recorder
from .steps import StepRecorder

log = logging.getLogger("supervisord_lite")

_FLOOD, _LONG_STREAM = 16, 100  # a flood is this many events of one run: in one read, and in total
_SMALL_EVENT = 2**8  # bytes; larger events would fill the pipe during a pause in reading
_BLAMELESS: set[Cause] = {"exception", "interrupted", "stopped", "recycled"}


class Pool(Protocol):
    """The scheduler, as its processes see it."""

    @property
    def config(self) -> Worker: ...

    @property
    def may_run(self) -> bool:
        """Whether this node holds its lease."""

    @property
    def is_open(self) -> bool:
        """False once the node is stopping."""

    def dispatch(self) -> None: ...

    def give_back(self, runs: Sequence[ClaimedRun]) -> None: ...

    def make_room(self) -> None: ...

    def note_durations(self, seconds: float, runs: int) -> None: ...

    def remove(self, process: Process) -> None: ...


class Process:
    def __init__(
        self,
        channel: Channel,
        ready: wire.Ready,
        pool: Pool,
        commits: CommitQueue,
        urls: UrlSigner,
        limits: Limits,
    ) -> None:
        self.channel = channel
        self.concurrency = ready.concurrency
        self.runs: dict[int, ClaimedRun] = {}  # by slot
        self._slots = count(1)
        self.line = Line(channel, self._slots, self._begin_in_turn, pool.give_back)
        self.takes_a_line = False  # whether runs may be lined up behind its current one
        self.has_served = False
        self.handled = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self._pool = pool
        self._out = Backpressure(channel, commits)
        self._logs = LogRecorder(commits)
        self._urls = urls
        self._limits = limits
        self._open = self._closed = False
        self._takes_turns = ready.takes_turns
        self._awaits_proceed = False  # whether it waits for a Proceed after a run is cut short
        self._unsent: list[wire.Start] = []
        self._turn_began_at = 0.0  # when its latest run was seen to begin
        self._free_lanes: list[int] = []
        self._passes = 0  # passes that have ended, counted towards `max_runs`
        self._use = wire.Use(0, "")
        self._state: bytes | None = None  # the session state kept from the process's last run
        self._cohort: suspicion.Cohort | None = None
        self._probation_ends = 0.0
        self._heard_at = time.monotonic()
        self._suspects: list[ClaimedRun] | None = None  # set by the watchdog: the silent runs
        self._culprit: str | None = None

    @property
    def room(self) -> int:
        if not self._open:
            return 0
        room, max_runs = max(self.concurrency - len(self.runs), 0), self._pool.config.max_runs
        if max_runs is None or self._passes >= max_runs:  # it keeps working until it is recycled
            return room
        return min(room, max_runs - self._passes - len(self.runs))

    @property
    def places(self) -> int:
        """How many runs the process can hold at once, including those that it has now."""
        return max(self.room, 0) + len(self.runs)

    def open(self) -> None:
        if not self._open and not self._closed:
            self._open = True
            self._pool.dispatch()

    def close(self) -> None:
        """Stops giving the process new runs."""
        self._open, self._closed = False, True
        self.end_line()

    def end_line(self) -> None:
        """Breaks up the process's line. No more runs are lined up until it has been idle."""
        self.takes_a_line = False
        self.line.break_up()

    def is_stalled(self, now: float, seconds: float) -> bool:
        return self.takes_a_line and now - self._turn_began_at > seconds

    def recycle_if_due(self) -> None:
        """Replaces the process if it has reached `max_runs`.

        A worker's processes take turns to be replaced, except with `max_runs = 1`, where each run
        must have a fresh process.
        """
        most = self._pool.config.max_runs
        is_due = self._open and most is not None and self._passes >= most
        if is_due and (most == 1 or self.channel.may_recycle()):
            self.channel.dismiss(f"it has handled {self._passes} runs")

    def admits(self, run: ClaimedRun, now: float) -> bool:
        """Whether the run may start in this process now.

        Runs suspected of causing crashes are kept apart from other runs during their cohort's
        probation, if a process comes free for them.
        """
        cohort = run.work.crashes.cohort
        if not self.runs or (cohort is not None and cohort == self._cohort):
            return True
        if self._cohort is not None and now < self._probation_ends:
            return False
        return cohort is None or cohort.deaths < 2 or now > run.suspected_at + cohort.probation

    def start(self, run: ClaimedRun, credit: int | None, *, is_quick: bool) -> None:
        """Assigns the run to this process. Call `send` afterwards to write it to the queue."""
        now = time.monotonic()
        if not self.runs:
            cohort = run.work.crashes.cohort
            self._cohort = cohort if cohort and cohort.deaths > 1 else None
            self._probation_ends = now + (cohort.probation if cohort else 0)
        has_line = is_quick and self._takes_turns and run.is_fresh
        self.takes_a_line = self._awaits_proceed = has_line
        slot, with_state = next(self._slots), run.session_state is not self._state
        lane = self._free_lanes.pop() if self._free_lanes else len(self.runs)
        self._unsent.append(
            run.start_frame(slot, lane, with_state=with_state, has_line=has_line, credit=credit)
        )
        self._begin(run, slot, lane, now, credit)

    def send(self) -> None:
        """Sends the runs that were started, in one write."""
        if self._unsent:
            frames, self._unsent = self._unsent, []
            self.channel.submit(frames)

    def receive(self, frames: Sequence[wire.Frame | list[bytes]]) -> None:
        """Handles the frames from one read of the pipe. A list holds consecutive events."""
        self._heard_at, heard = time.monotonic(), set()
        ended: list[float] = []  # how long those attempts took
        cut_short: list[float] = []  # when the attempts that were cut short had been sent
        has_gone_idle = False
        for frame in frames:
            if isinstance(frame, list):
                heard.add(self._use.slot)
                if run := self.runs.get(self._use.slot):
                    if self._use.step:
                        run.attempt.steps.before_events(self._use.step)
                    run.attempt.recorder.add(self._use.name, frame, self._use.step)
            elif isinstance(frame, wire.Use):
                self._use = frame
            elif isinstance(frame, wire.Terminated):
                self.channel.terminated()
            elif isinstance(frame, wire.Report) and (run := self.runs.get(frame.slot)):
                heard.add(frame.slot)
                if isinstance(frame, wire.Ending):
                    # A Done carries its own duration, as this loop may be slow to read it.
                    ended.append(
                        frame.seconds
                        if type(frame) is wire.Done
                        else self._heard_at - run.attempt.began_at
                    )
                    if self._is_cut_short(frame):
                        cut_short.append(run.attempt.sent_at)
                    self._end(run, frame)
                else:
                    has_gone_idle |= type(frame) is wire.Idle
                    self._take(run, frame)
        for slot in heard:
            if run := self.runs.get(slot):
                self._flush(run)
        if ended:
            self._pool.note_durations(sum(ended) / len(ended), len(ended))
            oldest = next((run.attempt.sent_at for run in self.runs.values()), None)
            self.channel.end_strays(min(cut_short, default=None), oldest)
        if frames and type(frames[-1]) is list and self._is_a_flood(frames[-1]):
            self._out.pause_briefly()
        if has_gone_idle:
            self.end_line()
        if self._open and (len(self.runs) < self.concurrency or (ended and self.takes_a_line)):
            self._pool.dispatch()
        elif has_gone_idle:
            self._pool.make_room()

    def receive_logs(self, pieces: Iterable[wire.LogPiece]) -> None:
        """Passes log output to its runs, including runs in line.

        Logs have a pipe of their own, so a run's logs may arrive before the run is seen to begin.
        """
        for piece in pieces:
            if run := self.runs.get(piece.slot) or self.line.run_in(piece.slot):
                self._logs.take(run, piece)

    def park_idle_runs(self, idle_for: float) -> None:
        """Asks the runs that have only been waiting for `idle_for` seconds to park.

        If the process takes no more runs, they are asked at once.
        """
        for run in self.runs.values():
            run.attempt.steps.offer_to_park(idle_for if self._open else 0)

    def check_watchdog(self, watchdog: float, *, excused: bool) -> None:
        now, runs = time.monotonic(), self.runs.values()
        excused = excused or self._out.is_holding
        for run in runs:
            if excused or run.attempt.waits_for_a_reader or run.attempt.steps.is_idle:
                run.attempt.heard_at = now
        if excused or runs:
            self._heard_at = now
        else:
            self.channel.control(wire.Ping())
        quietest = min((run.attempt.heard_at for run in runs), default=self._heard_at)
        if now - quietest > watchdog and self._suspects is None:
            self._suspects = [run for run in runs if now - run.attempt.heard_at > watchdog / 2]
            self.channel.kill("watchdog", f"it was silent for {show_duration(watchdog)}")

    def died(self, exit: Exit) -> bool:
        """Ends the attempts of a dead process, and decides which runs are to blame.

        Returns True if the process's own restart policy does not apply to this exit.
        """
        self.close()
        self._pool.remove(self)
        self._logs.flush()
        blameless = exit.cause in _BLAMELESS or not (self._pool.may_run and self._pool.is_open)
        runs = list(self.runs.values())
        suspects = [] if blameless else [r for r in self._suspects or runs if r.state != "released"]
        cohorts = suspicion.regroup([run.work.crashes.cohort for run in suspects])
        crashes = {run: Crash(cohort=cohort) for run, cohort in zip(suspects, cohorts, strict=True)}
        exit.run = self._culprit
        if len(suspects) == 1:
            exit.run, blame = suspects[0].id, f"its process ended: {exit.message}"
            traceback = exit.traceback or exit.output or None
            crashes[suspects[0]] = Crash(blame, exit.message, traceback, cohort=cohorts[0])
        for run in runs:
            self._vacate(run)
            run.handle("broke_off", crashes.get(run) or Crash())
        return blameless or bool(runs)

    def _begin_in_turn(self, place: Place) -> None:
        self._begin(place.run, place.slot, 0, place.sent_at, None)

    def _begin(
        self, run: ClaimedRun, slot: int, lane: int, sent_at: float, credit: int | None
    ) -> None:
        self._turn_began_at = now = time.monotonic()
        self.runs[slot], self.has_served = run, True
        self.idle.clear()
        self._keep_state(run.session_state)
        recorder = Recorder(
            run.claim,
            run.id,
            run.work.checkpoint,
            run.tail.size if run.tail else 0,
            out=self._out,
            urls=self._urls,
            most_bytes=self._limits.run_events,
        )
        steps = StepRecorder(run.claim, run.id, recorder, self.channel, slot, self._pool.make_room)
        run.handle(
            "assigned",
            Attempt(
                self.channel, slot, lane, self._out, recorder, steps, sent_at, now, now, credit
            ),
        )

    def _is_a_flood(self, events: list[bytes]) -> bool:
        if len(events) < _FLOOD or len(events[-1]) > _SMALL_EVENT:
            return False
        run = self.runs.get(self._use.slot)
        return run is not None and run.attempt.recorder.position > _LONG_STREAM

    def _take(self, run: ClaimedRun, frame: wire.Report) -> None:
        steps = run.attempt.steps
        if isinstance(frame, wire.StepReport):
            return steps.take(frame)
        if type(frame) is wire.HasLogged:
            self.channel.read_logs()
            return self._logs.flush_one(run)
        if type(frame) is wire.Checkpoint:
            run.session_state = frame.state or run.session_state
            steps.checkpointed()
        elif type(frame) is wire.Artifact and frame.step:
            steps.before_events(frame.step)
        elif type(frame) is wire.Void:
            steps.voided(frame.steps)
        if ending := run.attempt.recorder.take(frame):
            run.handle("limit_broken", ending)
        return None

    def _is_cut_short(self, frame: wire.Ending) -> bool:
        if type(frame) is wire.Raised:
            return self._pool.config.on_exception != "keep"
        return type(frame) is wire.Stopped

    def _end(self, run: ClaimedRun, frame: wire.Ending) -> None:
        if self._awaits_proceed and isinstance(frame, wire.CutShort):
            self.end_line()
            self.channel.control(wire.Proceed())
        self._vacate(run)
        if self.line.places and not self.runs:
            self.line.advance()
        self._passes += 1
        if type(frame) is wire.Raised:
            crash = self._raised(run, frame) if run.state == "running" else Crash()
            self.recycle_if_due()
            run.handle("broke_off", crash)
            return
        is_parked = isinstance(frame, wire.Parked | wire.Postponed)
        self.handled += not is_parked
        self.recycle_if_due()
        # If another run has begun, the process has that run's state.
        if type(frame) is wire.Done and not self.runs:
            self._keep_state(frame.state or run.session_state)
        if type(frame) is wire.Stopped:
            run.handle("broke_off", Crash())
        else:
            run.handle("parked" if is_parked else "finished", frame)

    def _flush(self, run: ClaimedRun) -> None:
        run.attempt.heard_at = self._heard_at
        if ending := run.attempt.recorder.flush():
            run.handle("limit_broken", ending)
        run.attempt.steps.flush()

    def _vacate(self, run: ClaimedRun) -> None:
        run.attempt.steps.close()
        self._flush(run)
        del self.runs[run.attempt.slot]
        if not self._takes_turns:
            self._free_lanes.append(run.attempt.lane)
        if not (self.runs or self.line.places):
            self.idle.set()

    def _keep_state(self, state: bytes) -> None:
        """Notes the state that the process holds, so that it need not be sent again.

        Only a process that takes one run at a time keeps its last run's state.
        """
        self._state = state if self.concurrency == 1 else None

    def _raised(self, run: ClaimedRun, frame: wire.Raised) -> Crash:
        summary, traceback = frame.summary, frame.traceback
        log.error("%s: run %s raised\n%s", run.claim.key, run.id, traceback.rstrip())
        default = "replace" if not run.work.crashes.raised and self.concurrency == 1 else "keep"
        if (self._pool.config.on_exception or default) == "replace":
            self._culprit = run.id
            self.channel.kill("exception", summary, traceback)
        else:
            exit = Exit(cause="exception", message=summary, run=run.id, traceback=traceback)
            self.channel.note_exception(exit)
        if not self._pool.is_open:
            return Crash()  # the SIGTERM that stops this node may have hit the run's subprocess
        # Clients can see `blame`, so it has the exception's type but not its message.
        return Crash(f"it raised {summary.partition(':')[0]}", summary, traceback, raised=True)
