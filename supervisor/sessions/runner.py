"""One worker process, as its pool sees it: its turns, its backpressure and its watchdog."""

import asyncio
import logging
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from supervisord_lite.runtime import wire

from ..core import suspicion
from ..core.exits import Cause, Exit
from ..core.units import show_duration
from .commands import OwnerCommand
from .turn import Turn

if TYPE_CHECKING:
    from .pool import Pool

log = logging.getLogger("supervisord_lite")

_UNCOMMITTED = 2**20  # bytes from one process, past which its pipe is left to hold it back
_COMMAND_OVERHEAD = 500
_BLAMELESS: set[Cause] = {"exception", "interrupted", "stopped", "recycled"}


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def submit(self, job: wire.Job) -> None: ...

    def control(self, frame: wire.Control) -> None: ...

    def listen(self, listening: bool) -> None:
        """Pauses or resumes the reading of its reports."""

    def kill(self, cause: Cause, message: str, traceback: str | None = None) -> None:
        """Closes its runner too."""

    def dismiss(self, why: str) -> None:
        """Asks for a fresh process to take its place."""


class Runner:
    def __init__(self, pool: Pool, process: Process, concurrency: int) -> None:
        self.process = process
        self.concurrency = concurrency
        self.turns: dict[int, Turn] = {}  # by slot
        self.handled = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self._pool = pool
        self._open = self._closed = False
        self._slots = 0
        self._use = wire.Use(0, "")
        self._state: bytes | None = None
        self._uncommitted = 0
        self._cohort: suspicion.Cohort | None = None
        self._probation_ends = 0.0
        self._heard_at = time.monotonic()
        self._suspects: list[Turn] | None = None  # if the watchdog has narrowed them down
        self._culprit: str | None = None

    @property
    def room(self) -> int:
        if not self._open:
            return 0
        room, max_runs = self.concurrency - len(self.turns), self._pool.config.max_runs
        return room if max_runs is None else min(room, max_runs - self.handled - len(self.turns))

    def open(self) -> None:
        if not self._open and not self._closed:
            self._open = True
            self._pool.dispatch()

    def close(self) -> None:
        """It gets no more jobs."""
        self._open, self._closed = False, True

    def admits(self, turn: Turn, now: float) -> bool:
        """Suspects get a process to themselves for a while, if one comes free."""
        cohort = turn.record.cohort
        if not self.turns or (cohort is not None and cohort == self._cohort):
            return True
        if self._cohort is not None and now < self._probation_ends:
            return False
        return cohort is None or cohort.deaths < 2 or now > turn.since + cohort.probation

    def start(self, turn: Turn) -> None:
        if not self.turns:
            cohort = turn.record.cohort
            self._cohort = cohort if cohort and cohort.deaths > 1 else None
            self._probation_ends = time.monotonic() + (cohort.probation if cohort else 0)
        self._slots += 1
        self.turns[self._slots] = turn
        self.idle.clear()
        self.process.submit(turn.start(self, self._slots))

    def receive(self, frames: Iterable[wire.Frame | list[bytes]]) -> None:
        heard: set[int] = set()
        for frame in frames:
            if isinstance(frame, list):
                heard.add(self._use.slot)
                if turn := self.turns.get(self._use.slot):
                    turn.log(self._use.name, frame)
            elif isinstance(frame, wire.Use):
                self._use = frame
            elif isinstance(frame, wire.Report):
                heard.add(frame.slot)
                if turn := self.turns.get(frame.slot):
                    turn.report(frame)
        self._heard_at = time.monotonic()
        for slot in heard:
            if turn := self.turns.get(slot):
                turn.flush()
        if self._open and len(self.turns) < self.concurrency:
            self._pool.dispatch()

    def submit(self, command: OwnerCommand) -> None:
        size = command.size() + _COMMAND_OVERHEAD
        self._pool.services.committer.submit(command, lambda _: self._owe(-size))
        self._owe(size)

    def has_state(self, state: bytes) -> bool:
        """Whether the process still has it from its last job, which spares sending it."""
        return self.concurrency == 1 and state is self._state

    def keep_state(self, state: bytes | None) -> None:
        self._state = state if self.concurrency == 1 else None

    def count_run(self) -> None:
        self.handled += 1
        if self._open and self.handled >= (self._pool.config.max_runs or self.handled + 1):
            self.close()
            self.process.dismiss(f"it has handled {self.handled} runs")

    def vacate(self, slot: int) -> None:
        del self.turns[slot]
        if not self.turns:
            self.idle.set()

    def raised(self, turn: Turn, frame: wire.Raised) -> None:
        record = turn.record
        log.error("%s: run %s raised\n%s", turn.claim.key, record.run, frame.traceback.rstrip())
        first, record.raised = not record.raised, True
        default = "replace" if first and self.concurrency == 1 else "keep"
        if (self._pool.config.on_exception or default) == "replace":
            self._culprit = record.run
            self.process.kill("exception", frame.summary, frame.traceback)
        else:
            self._pool.note_exception(
                Exit(
                    cause="exception",
                    message=frame.summary,
                    pid=self.process.pid,
                    run=record.run,
                    traceback=frame.traceback,
                )
            )

    def check_pulse(self, watchdog: float, *, excused: bool) -> None:
        now = time.monotonic()
        excused = excused or self._uncommitted > _UNCOMMITTED
        for turn in self.turns.values():
            if excused or turn.held:
                turn.heard_at = now
        if excused or self.turns:
            self._heard_at = now
        else:
            self.process.control(wire.Ping())
        quietest = min((turn.heard_at for turn in self.turns.values()), default=self._heard_at)
        if now - quietest > watchdog and self._suspects is None:
            self._suspects = [t for t in self.turns.values() if now - t.heard_at > watchdog / 2]
            self.process.kill("watchdog", f"it was silent for {show_duration(watchdog)}")

    def died(self, exit: Exit) -> bool:
        """Retries its runs. True if the death is not for the process to answer for."""
        self.close()
        self._pool.remove(self)
        turns = list(self.turns.values())
        excused = exit.cause in _BLAMELESS or not self._pool.services.lease.held
        suspects = [] if excused else [t for t in self._suspects or turns if t.runner is self]
        cohorts = suspicion.regroup([turn.record.cohort for turn in suspects])
        for turn, cohort in zip(suspects, cohorts, strict=True):
            turn.record.cohort = cohort
        guilty = suspects[0] if len(suspects) == 1 else None
        exit.run = guilty.record.run if guilty else self._culprit
        for turn in turns:
            turn.crashed(f"its process ended: {exit.message}" if turn is guilty else None)
        return excused or bool(turns)

    def _owe(self, size: int) -> None:
        was_listening = self._uncommitted <= _UNCOMMITTED
        self._uncommitted += size
        if was_listening != (self._uncommitted <= _UNCOMMITTED):
            self.process.listen(not was_listening)
