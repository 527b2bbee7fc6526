"""A fake supervisor: starts each pass of a run, answers its frames, and injects faults."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn

from .. import loading, wire
from ..attempt import Attempt, Handler
from ..errors import Violation
from ..events import DONE, FAILED
from ..values import Codec, decode_json
from ..wakers import LoopWaker, ThreadWaker
from .record import HandlerRaised, Record
from .waits import Waits

_PARK_TIMEOUT = (
    0.25  # seconds; if a pass can't park by then, its waits are ended without parking it
)


@dataclass
class Faults:
    """When to inject each fault: an event count or a step's name. None once it has happened."""

    crash_after: int | str | None
    crash_in: str | None
    cancel_after: int | str | None


class Run:
    def __init__(
        self,
        handler: Any,
        options: dict[str, Any],
        message: bytes,
        record: Record,
        waits: Waits,
        faults: Faults,
    ) -> None:
        self._handler, self._options, self._message = handler, options, message
        self._record, self._waits, self._faults = record, waits, faults

    def finish(self, max_wakes: int) -> None:
        """Runs passes until the run ends or stays parked.

        Raises HandlerRaised if the handler does.
        """
        outcome, wakes = self._record.outcome, 0
        outcome.attempts = 1
        while True:
            match self._one_pass():
                case None:
                    outcome.attempts += 1
                    continue
                case wire.Postponed(_, seconds) if wakes < max_wakes:
                    outcome.attempts, outcome.seconds = (
                        outcome.attempts + 1,
                        outcome.seconds + seconds,
                    )
                    wakes += 1
                    continue
                case wire.Postponed():
                    outcome.status = "parked"
                case wire.Parked(_, names):
                    try:
                        if (wakes := wakes + 1) <= max_wakes and self._waits.settle(names):
                            continue
                        outcome.status, outcome.waiting_for = "parked", names
                    except Violation as error:
                        self._fail(error.reason, str(error))
                case wire.Done(_, result):
                    outcome.status, outcome.result = DONE, decode_json(result)
                case wire.Failed(_, reason, message):
                    self._fail(reason, message)
                case wire.Raised(_, _, traceback):
                    raise HandlerRaised(f"\n{traceback}")
            return

    def _fail(self, reason: str, message: str) -> None:
        outcome = self._record.outcome
        outcome.status, outcome.reason, outcome.message = FAILED, reason, message

    def _one_pass(self) -> wire.Ending | None:
        """Runs one pass, and returns its ending, or None if it crashed.

        A handler that is a class is instantiated for each pass, as it would be in a new process.
        """
        handler = loading.build(self._handler, self._options)
        link = _Link(self._record, self._waits, self._faults, self._message)
        if handler.is_async:
            with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
                thread.submit(asyncio.run, _run_async(link.attempt, handler)).result()
        else:
            with loading.entered_by_blocking(handler):
                link.attempt.run(handler)
        if link.error:
            raise link.error
        return link.ending


async def _run_async(attempt: Attempt, handler: Handler) -> None:
    async with loading.entered(handler):
        await asyncio.create_task(attempt.run_async(handler))


class _Link:
    """Plays the supervisor for one pass, as the attempt's `Uplink` and its `WakerFactory`."""

    forked = False

    def __init__(self, record: Record, waits: Waits, faults: Faults, message: bytes) -> None:
        self.attempt = Attempt(record.start(message), record.state, self, self, Codec())
        self.ending: wire.Ending | None = None
        # An error from a stand-in worker, to raise after the pass.
        self.error: Exception | None = None
        self._record, self._waits, self._faults = record, waits, faults
        self._lock = threading.RLock()
        self._has_crashed = False
        self._open_waits: set[str] = set()
        self._timer: threading.Timer | None = None
        self._reached(len(record.log))

    def for_thread(self) -> ThreadWaker:
        return ThreadWaker()

    def for_task(self) -> LoopWaker:
        return LoopWaker()

    def event(self, use: wire.Use, data: bytes) -> None:
        with self._lock:
            if not self._has_crashed:
                self._record.add_event(use.name, data, use.step)
                self._reached(len(self._record.log))

    def send(self, frame: wire.Report) -> None:
        with self._lock:
            if self._timer and isinstance(frame, wire.StepReport | wire.Ending):
                self._timer.cancel()
            if _finishes_a_step(frame) == self._faults.crash_in is not None:
                self._faults.crash_in = None
                self._crash()
            if not self._has_crashed:
                self._record.take(frame)
                self._answer(frame)
                self._reached(len(self._record.log))
            elif isinstance(frame, wire.Recall | wire.Wait) or (
                isinstance(frame, wire.Record) and frame.step.status != "interrupted"
            ):
                raise asyncio.CancelledError  # a process that was killed calls no more steps

    def abort(self, error: BaseException) -> NoReturn:
        raise error

    def _answer(self, frame: wire.Report) -> None:
        if name := _finishes_a_step(frame):
            self._reached(name)
            self._reply(name)
        elif isinstance(frame, wire.Recall):
            self._reply(frame.name)
        elif isinstance(frame, wire.Wait):
            self._waits.begin(frame)
            self._open_waits.add(frame.name)
        elif isinstance(frame, wire.Idle):
            self.attempt.handle_order(wire.Park(1))
            self._timer = threading.Timer(_PARK_TIMEOUT, self._settle_in_place)
            self._timer.start()
        elif isinstance(frame, wire.Ending):
            self.ending = frame

    def _settle_in_place(self) -> None:
        with self._lock:
            try:
                for wait in [] if self.ending else self._waits.settle(self._open_waits):
                    self._open_waits.remove(wait.name)
                    self._reply(wait.name)
            except (HandlerRaised, Violation) as error:
                self.error = error
                self._crash()

    def _reply(self, name: str) -> None:
        self.attempt.handle_order(
            wire.Reply(1, name, self._record.steps.get(name), not self._has_crashed)
        )

    def _reached(self, point: int | str) -> None:
        faults = self._faults
        if point == faults.crash_after:
            faults.crash_after = None
            self._crash()
        elif point == faults.cancel_after:
            faults.cancel_after = None
            self.attempt.handle_order(wire.Cancel(1))

    def _crash(self) -> None:
        self._has_crashed = True
        self.attempt.handle_order(wire.Cancel(1))


def _finishes_a_step(frame: wire.Report) -> str | None:
    """Returns the step's name if this frame records a finished step."""
    if isinstance(frame, wire.Record) and frame.step.kind == "step":
        return None if frame.step.status in wire.UNFINISHED else frame.step.name
    return None
