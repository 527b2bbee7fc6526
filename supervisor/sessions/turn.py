"""A turn: one claim on one session, from its grant to its release."""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from supervisord_lite.runtime import wire

from ..core.errors import Expired, Unavailable
from ..core.records import Session
from ..core.restarts import Budget
from ..core.suspicion import Cohort
from ..core.units import show_duration
from . import commands as do
from .ledger import Grant
from .tails import TailCopy
from .transcript import Transcript

if TYPE_CHECKING:
    from .pool import Pool
    from .runner import Runner

log = logging.getLogger("supervisord_lite")


class Record:
    """What this node remembers of a run from one attempt to the next."""

    def __init__(self, run: str, streak: int) -> None:
        self.run = run
        self.budget = Budget(streak)
        self.cohort: Cohort | None = None
        self.raised = False
        self.began: float | None = None


class Turn:
    """It waits for a process, runs there, and then ends or backs off and asks for a new claim."""

    def __init__(self, pool: Pool, grant: Grant, record: Record | None) -> None:
        self.session = grant.session
        self.claim = do.Claim(grant.session.key, grant.session.claim)
        self.runner: Runner | None = None
        self.slot = 0
        self.heard_at = self.since = time.monotonic()
        self.void = False  # nothing more that it writes would count
        self._pool = pool
        self._state = grant.state
        self._work = deque(grant.work)
        run = grant.work[0].run
        self.retried = record is not None and record.run == run.id
        self.record = record if record and self.retried else Record(run.id, run.streak)
        self._tail: TailCopy | None = None
        self._credit: int | None = None
        self._cancelling = False
        self._timer: asyncio.Handle | asyncio.Task[None] | None = None
        self._transcript: Transcript | None = None

    @property
    def stopping(self) -> bool:
        return self.void or self._cancelling

    @property
    def held(self) -> bool:
        """Whether its handler is waiting for a reader."""
        script = self._transcript
        return script is not None and self._credit is not None and script.position >= self._credit

    def prepare(self) -> None:
        """Joins the pool's queue, once it has what the run logged after its last checkpoint."""
        run, checkpoint = self._work[0].run, self._work[0].checkpoint
        if run.first_id is None:
            self._pool.enqueue(self)
        else:
            mark = max(run.first_id, checkpoint.mark if checkpoint else 0)
            self._timer = asyncio.create_task(self._load_tail(mark))

    def start(self, runner: Runner, slot: int) -> wire.Job:
        self.runner, self.slot = runner, slot
        self._transcript = Transcript(self.claim, self._state, runner, self._pool.services)
        self._begin_run()
        if self._pool.config.slow_readers == "pace":
            self._credit = max(self._allowance(), 0)
        # A run with a past may have a tail, which is loaded for a turn's first run only.
        orders: list[wire.Order] = []
        for work in self._work:
            run, message, checkpoint = work.run, work.message, work.checkpoint
            if orders and run.attempts:
                break
            attempt = run.attempts if not orders else 1
            orders.append((run.id, attempt, message, checkpoint.progress if checkpoint else None))
        tail = self._tail.source if self._tail else b""
        state = None if runner.has_state(self._state) else self._state
        runner.keep_state(self._state)
        return wire.Job(slot, self.session.name, state, orders, tail, self._credit)

    def log(self, name: str, lines: list[bytes]) -> None:
        if not self.void and self._transcript:
            self._transcript.add(name, lines)

    def report(self, frame: wire.Report) -> None:
        assert self._transcript
        if isinstance(frame, wire.Ending):
            self._end(frame)
        elif not self.void and (refusal := self._transcript.take(frame)):
            self._overrule(refusal)

    def flush(self) -> None:
        """Called when all that its process has said so far has been reported."""
        self.heard_at = time.monotonic()
        if not self.void and self._transcript and (refusal := self._transcript.flush()):
            self._overrule(refusal)

    def observe(self, session: Session) -> None:
        """Takes in what the store now says of the session."""
        if session.version <= self.session.version:
            return
        self.session = session
        if session.revoked or session.claim != self.claim.number or session.owner is None:
            self.abandon()
        elif session.cancelling == self.record.run and not self.stopping:
            if self.runner:
                self._interrupt()
                self._cancelling = True
            else:
                self._settle(do.CANCELLED)
        else:
            self.pace()

    def abandon(self) -> None:
        """Gives the session up, as soon as no attempt is alive."""
        if self.void:
            return
        if self.runner:
            self._interrupt()
        else:
            self._release()
        self.void = True

    def pace(self) -> None:
        """Lets the handler run a window ahead of the slowest reader."""
        if self.runner and self._credit is not None and self._allowance() > self._credit:
            self._credit = self._allowance()
            self.runner.process.control(wire.Credit(self.slot, self._credit))

    def tick(self) -> None:
        """Called often while it runs."""
        if self._transcript and not self.void:
            self._transcript.announce()
        self.pace()  # a reader may have stalled

    def crashed(self, why: str | None) -> None:
        """Its attempt is over. With a `why`, that is charged to the run."""
        pool, record = self._pool, self.record
        self.flush()
        self.tick()
        advanced = self._transcript is not None and self._transcript.advanced
        self._leave_process()
        if self._cancelling and not self.void:
            return self._settle(do.CANCELLED)
        if self.void or not pool.open:
            return self._release()
        delay: float | None = 0
        if advanced:
            record.budget.end_streak()
        if why is not None:
            policy = pool.config.restart
            delay = record.budget.charge(policy, time.monotonic(), random.random())
            if delay is None or not policy.merits(failed=True):
                log.error("%s: run %s has failed for good: %s", self.claim.key, record.run, why)
                attempts = max(self._work[0].run.attempts, 1)
                message = f"gave up after {attempts} attempt{'s' * (attempts > 1)}: {why}"
                return self._settle(do.Ending("failed", "max_restarts", message))
        self._work.clear()
        self._state = b""
        if delay:
            pool.rest(self)
        self._after(min(delay or 0, self._time_left()), self._retry)
        return None

    def _allowance(self) -> int:
        backlog = self._pool.services.feeds.backlog(self.session)
        return self.session.position + self._pool.config.window - backlog

    async def _load_tail(self, mark: int) -> None:
        services = self._pool.services
        self._tail = TailCopy(services.spool, self.claim, self.record.run)
        try:
            await self._tail.load(services.reading, mark, self.session.next_id)
        except Unavailable, Expired, OSError:
            self._timer = None
            self._after(0.25, self.abandon)
        else:
            self._timer = None
            self._pool.enqueue(self)

    def _begin_run(self) -> None:
        assert self._transcript
        run, checkpoint = self._work[0].run, self._work[0].checkpoint
        self.heard_at = self.since = time.monotonic()
        if self.record.began is None:
            self.record.began = self.since
        self._transcript.begin(run, checkpoint, self._tail.size if self._tail else 0)
        if self._pool.config.run_timeout is not None and not self.stopping:
            self._after(self._time_left(), lambda: self._overrule(self._timed_out()))

    def _end(self, frame: wire.Ending) -> None:
        assert self.runner and self._transcript
        runner, transcript = self.runner, self._transcript
        self.flush()
        if type(frame) is not wire.Raised:
            runner.count_run()
        self._pool.note_duration(self.heard_at - self.since)
        if type(frame) is wire.Done:
            runner.keep_state(None if self.void else transcript.finish(frame))
            if frame.more:
                self._work.popleft()
                self._drop_tail()
                self.record = Record(self._work[0].run.id, 0)
                self._begin_run()
                return
            self._leave_process()
            if self.void:
                self._release()
            else:
                self._pool.forget(self)
                self._pool.services.intake.expect_room(self._work[0].run)
        elif type(frame) is wire.Raised and not self.stopping:
            runner.raised(self, frame)
            self.crashed(f"it raised {frame.summary.partition(':')[0]}")
        elif type(frame) is wire.Failed and not self.void:
            transcript.announce()
            self._leave_process()
            self._settle(do.Ending("failed", frame.reason, frame.message))
        else:
            self.crashed(None)

    def _overrule(self, ending: do.Ending) -> None:
        """Ends the run now. The session's next one still waits for the attempt to end."""
        command = do.Settle(self.claim, self.record.run, ending, do.node_time(), release=False)
        self._pool.services.committer.submit(command)
        self.abandon()

    def _interrupt(self) -> None:
        assert self.runner
        if not self._cancelling:
            process, timeout = self.runner.process, self._pool.config.stop.timeout
            process.control(wire.Cancel(self.slot))
            why = f"run {self.record.run} ignored a cancel for {show_duration(timeout)}"
            self._after(timeout, lambda: process.kill("interrupted", why))

    def _retry(self) -> None:
        if not self._time_left():
            return self._settle(self._timed_out())
        self._pool.rouse(self)
        self.void = True  # the claim is traded in
        command = do.Retry(self.claim, self.record.run, self.record.budget.streak)
        return self._pool.services.committer.submit(command, lambda _: self._pool.forget(self))

    def _settle(self, ending: do.Ending) -> None:
        self._close(do.Settle(self.claim, self.record.run, ending, do.node_time()))

    def _release(self) -> None:
        self._close(do.Release(self.claim, self.record.run, unstarted=self._transcript is None))

    def _close(self, command: do.OwnerCommand) -> None:
        self._leave_process()
        self._pool.forget(self)
        self._pool.services.committer.submit(command)

    def _leave_process(self) -> None:
        self._clear_timer()
        self._drop_tail()
        if runner := self.runner:
            self.runner = None
            runner.vacate(self.slot)

    def _drop_tail(self) -> None:
        if self._tail:
            self._tail.discard()
            self._tail = None

    def _time_left(self) -> float:
        timeout = self._pool.config.run_timeout
        if timeout is None or self.record.began is None:
            return float("inf")
        return max(self.record.began + timeout - time.monotonic(), 0)

    def _timed_out(self) -> do.Ending:
        timeout = show_duration(self._pool.config.run_timeout or 0)
        return do.Ending("failed", "deadline", f"the run took longer than run_timeout, {timeout}")

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._clear_timer()
        if seconds:
            self._timer = asyncio.get_running_loop().call_later(seconds, action)
        else:
            self._timer = asyncio.get_running_loop().call_soon(action)

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
