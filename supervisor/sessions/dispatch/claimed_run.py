"""Holds one claimed run's state in machine.py's table, and performs the table's actions."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from supervisord_lite.runtime import wire

from ...config import Worker
from ...core.errors import Expired, StoreFault, Unavailable
from ...core.records import Session
from ...core.units import show_duration
from ...ids import node_time
from ..commit.queue import CommitQueue
from ..rules import commands as do
from ..rules.claims import Grant
from ..rules.messages import Sends
from . import stacks
from .channel import Backpressure, Channel
from .machine import Action, Event, State, step
from .recorder import Recorder
from .steps import StepRecorder
from .tail import TailCopy

log = logging.getLogger("supervisord_lite")

_AFTER_A_FAILED_READ = 0.25  # seconds


class Attempt(Struct):
    """One attempt at a run: its process, its slot there, and the recorders of its reports."""

    channel: Channel
    slot: int
    lane: int  # see runtime/serving.py
    out: Backpressure
    recorder: Recorder
    steps: StepRecorder
    sent_at: float  # when it was written to the process's queue, where it may have waited
    began_at: float
    heard_at: float
    credit: int | None = None  # with `pace`, the total number of events that it may log

    @property
    def waits_for_a_reader(self) -> bool:
        return self.credit is not None and self.recorder.position >= self.credit


class RunQueue(Protocol):
    """The scheduler, as its runs see it."""

    @property
    def config(self) -> Worker: ...

    def enqueue(self, run: ClaimedRun) -> None: ...

    def dispatch(self) -> None: ...

    def forget(self, run: ClaimedRun) -> None: ...


class ClaimedRun:
    attempt: Attempt  # set when the run is assigned to a process

    def __init__(
        self, grant: Grant, tail: TailCopy | None, queue: RunQueue, commits: CommitQueue
    ) -> None:
        self.state: State = "loading"
        self.session = grant.session  # as it was last committed
        self.session_state = grant.state  # as the attempt last saved it
        self.work = grant.work
        self.priority = grant.session.priority  # the session's priority when it was claimed
        self.tail = tail
        self.id = grant.work.run.id
        self.claim = do.Claim(grant.session.key, grant.session.claim)
        self.claimed_at = time.monotonic()
        # Not from the claim, which on a busy worker is given back and made again many times.
        self.suspected_at = self.claimed_at - grant.suspected_for
        self.has_started = False
        self.leave_line: Callable[[], None] | None = None  # set while in a line; see line.py
        self._queue = queue
        self._commits = commits
        self._waiting: asyncio.Task[None] | None = None
        self._stack_sample: asyncio.Future[list[wire.Stack]] | None = None

    @property
    def is_fresh(self) -> bool:
        """Whether this is its first attempt, with nothing to read back and no crash suspected."""
        return self.work.run.attempts == 1 and not (self.tail or self.work.crashes.cohort)

    def handle(self, event: Event, detail: Any = None) -> None:
        """Applies an event, which is the only way that `state` changes.

        The actions get `detail`.
        """
        if self.leave_line:
            self.leave_line()
        self.state, actions = step(self.state, event)
        for action in actions:
            _ACTIONS[action](self, detail)
        if self.state == "released":
            if self._waiting:
                self._waiting.cancel()
            if self.tail:
                self.tail.discard()
            self._queue.forget(self)

    def load(self) -> None:
        if self.tail:
            self._waiting = asyncio.create_task(self._load(self.tail))
        else:
            self.handle("tail_loaded")

    def start_frame(
        self, slot: int, lane: int, *, with_state: bool, has_line: bool, credit: int | None = None
    ) -> wire.Start:
        """Builds the frame that tells a process to attempt the run."""
        work = self.work
        start = wire.Start(
            slot,
            self.session.name,
            self.id,
            work.run.attempts,
            work.message,
            self.session_state if with_state else None,
            None,
            credit,
            next_id=self.session.next_id,
            lane=lane,
            traceparent=work.run.traceparent,
            has_line=has_line,
            first_run=work.run.first_run,
        )
        if saved := work.checkpoint:
            start.progress, start.tail_from = saved.progress, saved.tail_from
            start.next_step, start.has_earlier_steps = saved.steps_from, saved.steps_from > 0
        if tail := self.tail:
            start.log, start.steps = tail.log.source, tail.steps.source
            start.next_step = tail.next_step
        return start

    def observe(self, session: Session) -> None:
        """Turns a newly committed version of the session into an event for the state machine."""
        if session.version <= self.session.version:
            return
        was_nudged, self.session = session.wakeups != self.session.wakeups, session
        if session.revoked or session.claim != self.claim.number or session.owner is None:
            self.handle("claim_lost")
        elif session.cancelling == self.id:
            self.handle("cancel")
        elif was_nudged and self.state == "running":
            self.attempt.steps.nudge()

    async def _load(self, tail: TailCopy) -> None:
        event: Event = "tail_loaded"
        try:
            await tail.load()
        except StoreFault as error:
            ending = do.Ending("failed", error.reason, error.message)
            self._commits.submit(do.Release(self.claim, self.id, False, ending))
            event = "tail_unreadable"
        except Unavailable, Expired, OSError:
            await asyncio.sleep(_AFTER_A_FAILED_READ)
            event = "tail_unreadable"
        self._waiting = None
        self.handle(event)
        self._queue.dispatch()

    def _enqueue(self, _: None) -> None:
        self._queue.enqueue(self)

    def _start(self, attempt: Attempt) -> None:
        self.attempt, self.has_started = attempt, True

    def _sample_stacks(self, _: object) -> None:
        if self.work.run.deadline is not None or self.work.run.times_out_at is not None:
            self._stack_sample = self.attempt.channel.sample_stacks()
            self._stack_sample.add_done_callback(self._keep_stack)

    def _keep_stack(self, sample: asyncio.Future[list[wire.Stack]]) -> None:
        if not sample.cancelled() and (stack := stacks.traceback_of(sample.result(), self.id)):
            self._commits.offer(do.KeepStack(self.claim.key, self.id, stack), lambda _: None)

    def _interrupt(self, _: object) -> None:
        self.attempt.channel.control(wire.Cancel(self.attempt.slot))
        self._waiting = asyncio.create_task(self._wait_out(self._queue.config.stop.timeout))

    async def _wait_out(self, grace: float) -> None:
        await asyncio.sleep(grace)
        if self._stack_sample:
            await asyncio.wait([self._stack_sample])
        self.handle("grace_over", f"run {self.id} ignored a cancel for {show_duration(grace)}")

    def _kill(self, why: str) -> None:
        self.attempt.channel.kill("interrupted", why)

    def _mute(self, _: object) -> None:
        self.attempt.recorder.muted = True

    def _fail(self, ending: do.Ending) -> None:
        started = self.attempt.recorder.started
        self._commits.submit(
            do.Settle(self.claim, self.id, ending, node_time(), started, release=False)
        )

    def _settle(self, frame: wire.Done | wire.Failed) -> None:
        state, sends = None, None
        if isinstance(frame, wire.Done):
            ending = do.Ending("done", result=frame.result)
            state, sends = frame.state, Sends(frame.sends) if frame.sends else None
        else:
            ending = do.Ending("failed", frame.reason, frame.message)
        started = self.attempt.recorder.started
        self.attempt.out.submit(
            do.Settle(self.claim, self.id, ending, node_time(), started, state, sends)
        )

    def _park(self, frame: wire.Parked | wire.Postponed) -> None:
        attempt, crashes = self.attempt, self.work.crashes
        names, seconds = (frame.names, 0) if isinstance(frame, wire.Parked) else ([], frame.seconds)
        ends_streak = crashes.streak and attempt.recorder.got_further
        changed = replace(crashes, streak=0) if ends_streak else None
        turn = attempt.steps.next_turn()
        attempt.recorder.submit(
            do.Park(self.claim, self.id, names, seconds, node_time(), turn, changed)
        )

    def _settle_cancelled(self, _: object) -> None:
        started = self.attempt.recorder.started if self.has_started else None
        self._commits.submit(do.Settle(self.claim, self.id, do.CANCELLED, node_time(), started))

    def _retry(self, crash: do.Crash) -> None:
        self.attempt.recorder.announce()
        got_further = self.attempt.recorder.got_further
        command = do.Retry(self.claim, self.id, crash, self.work.crashes, got_further, node_time())
        self._commits.submit(command, self._log_if_failed)

    def _log_if_failed(self, ending: do.Ending | None) -> None:
        if ending and ending.status == "failed":
            log.error(
                "%s: run %s has failed permanently: %s", self.claim.key, self.id, ending.message
            )

    def _release(self, _: object) -> None:
        self._commits.submit(do.Release(self.claim, self.id, self.has_started))


_ACTIONS: dict[Action, Callable[[ClaimedRun, Any], None]] = {
    "enqueue": ClaimedRun._enqueue,
    "start": ClaimedRun._start,
    "sample_stacks": ClaimedRun._sample_stacks,
    "interrupt": ClaimedRun._interrupt,
    "kill": ClaimedRun._kill,
    "mute": ClaimedRun._mute,
    "fail": ClaimedRun._fail,
    "settle": ClaimedRun._settle,
    "settle_cancelled": ClaimedRun._settle_cancelled,
    "park": ClaimedRun._park,
    "retry": ClaimedRun._retry,
    "release": ClaimedRun._release,
}
