"""The steps and waits of one pass. Each is a coroutine, which a sync handler runs by blocking."""

import asyncio
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import tracing, wire
from ..errors import Fail, Violation, failure_in, retry_in
from ..journal import Journal
from ..outbox import encoded
from ..values import too_large
from ..wire import UNFINISHED, Kind, Step
from . import outcomes
from .drivers import PLACE, Driver
from .execution import Execution, inside_step
from .requests import Requests
from .state_guard import StateGuard, changed_state

_POLL_INTERVAL = 0.005  # seconds


class Calls:
    def __init__(self, journal: Journal, traceparent: str | None) -> None:
        self.journal = journal
        self.traceparent = traceparent  # the traceparent of the run's message
        self.requests = Requests(journal)
        self.violation: Violation | None = None  # fails the run, even if the handler catches it
        # The run is cancelled, but CancelledError has not yet been raised in the handler.
        self.cancel_is_pending = False
        self._guard = StateGuard(journal)
        self._executing: set[Execution] = set()
        self._commits = itertools.count()

    def enter(self) -> None:
        """Marks the current context as this pass's. Call it in the handler's own context."""
        PLACE.set((self, None))

    def scope(self) -> Journal | Execution:
        """Returns the owner of the running code's events and sends: its step, or the journal."""
        if (place := PLACE.get(None)) and place[0] is self:
            return self._step_here() or self.journal
        # This thread was started without a copy of its parent's context, so infer its step.
        with self.journal.lock:
            innermost = self._executing - {step.parent for step in self._executing}
        if len(innermost) > 1:
            problem = "ctx was used in a thread that could belong to any of several steps"
            advice = "start it with threading.Thread(..., context=contextvars.copy_context())"
            raise self._note_violation(Violation("inside_step", f"{problem}; {advice}"))
        return innermost.pop() if innermost else self.journal

    def state(self) -> dict[Any, Any]:
        state, self.journal.steps.saw_state = self.journal.state, True
        if self._executing and self._step_here():
            self._guard.turn_on()
        else:
            self._guard.turn_off()
        return state

    def replace_state(self, state: dict[Any, Any]) -> None:
        if step := self._step_here():
            raise self._note_violation(changed_state(step.name))
        self._guard.turn_off()
        self.journal.replace_state(state)

    def check_outside_steps(self, what: str) -> None:
        if step := self._step_here():
            raise self._note_violation(inside_step(what, step))

    async def step(self, driver: Driver, name: str, function: Callable[[], Any]) -> Any:
        parent = self._step_here()
        with self._call(name, parent) as (record, names):
            record = record or await self._recall(driver, name, parent)
            if record is None or record.status in UNFINISHED:
                record = await self._execute(driver, name, function, parent, names)
            self.journal.steps.check_kind(record, "step")
            await driver.in_turn(record)
            return outcomes.result_of_step(record, function)

    async def wait(
        self,
        driver: Driver,
        name: str,
        kind: Kind,
        seconds: float | None = None,
        asks: Iterable[tuple[str, str | None, Any]] = (),
    ) -> Any:
        """Waits for a timer, a signal or other runs. An ask is a worker, session and message."""
        journal = self.journal
        self.check_outside_steps(f"the wait {name!r}")
        with self._call(name, None) as (record, _):
            if record := record or await self._recall(driver, name, None):
                journal.steps.check_kind(record, kind)
            if record is None or record.status in UNFINISHED:
                frame = wire.Wait(journal.slot, name)
                if record is None:
                    frame.seconds, frame.asks = seconds, self._encoded(name, asks)
                    frame.traceparent = tracing.current(self.traceparent) if frame.asks else None
                with journal.lock:
                    journal.deliver_sends()
                    if record is None:
                        frame.step = Step(name, journal.steps.new_number(), kind, "waiting")
                    self.requests.send(driver.new_waker(), name, frame)
                record = await self.requests.end_of_wait(name, driver.all_wait)
            assert record
            await driver.in_turn(record)
        return outcomes.result_of_wait(record)

    async def commit(self, driver: Driver) -> None:
        with self._busy():
            await self._ask_for(driver, f"\tcommit {next(self._commits)}")

    async def let_steps_finish(self, driver: Driver, inside: Execution | None = None) -> None:
        """Waits for the inner steps of `inside`, or for the handler's own steps if it is None."""
        while any(step.parent is inside for step in self._executing.copy()):
            if self.requests.is_cancelled:
                return
            await driver.new_waker().wait(_POLL_INTERVAL)

    def cancel(self) -> None:
        """Interrupts the running steps and waits. Any thread may call it.

        Steps that begin later, as in a `finally`, still run.
        """
        self.requests.is_cancelled = True
        for step in self._executing.copy():
            step.is_interrupted = True
        self.requests.wake_all()

    def close(self) -> None:
        """Stops the steps and waits that are still running when the handler has ended."""
        for step in self._executing.copy():
            step.is_interrupted = True
            step.abandon()
        self.requests.wake_all()

    def _step_here(self) -> Execution | None:
        """Returns the step that the running code is inside, if any.

        A task can outlive the step that started it, and then belongs to that step's parent.
        """
        place = PLACE.get(None)
        step = place[1] if place and place[0] is self else None
        while step and step not in self._executing and not step.is_interrupted:
            step = step.parent
        return step

    @contextmanager
    def _busy(self) -> Iterator[None]:
        with self.journal.lock:
            self.requests.check()
            if self.violation:
                raise self.violation
            if self.cancel_is_pending:
                self.cancel_is_pending = False
                raise asyncio.CancelledError
            self.requests.count_busy(+1)
        try:
            yield
        except Violation as violation:
            self._note_violation(violation)
            raise
        except asyncio.CancelledError:
            self.cancel_is_pending = False
            raise
        finally:
            with self.journal.lock:
                self.requests.count_busy(-1)

    @contextmanager
    def _call(self, name: str, parent: Execution | None) -> Iterator[tuple[Step | None, list[str]]]:
        """Reserves the name for a step or a wait, while the block runs.

        Yields the name's record, if the pass was given one, and a list that collects the names that
        the call and its inner steps use.
        """
        steps, names = self.journal.steps, [name]
        with self._busy():
            with self.journal.lock:
                record = steps.use(name)
            try:
                yield record, names
            except BaseException:
                with self.journal.lock:
                    steps.raised(names)
                raise
            else:
                with self.journal.lock:
                    steps.returned(name)
            finally:
                if parent:
                    parent.names += names
                else:
                    self._guard.turn_off()

    async def _recall(self, driver: Driver, name: str, parent: Execution | None) -> Step | None:
        if not self.journal.steps.may_be_stored(name):
            return None
        if record := await self._ask_for(driver, name):
            self.journal.steps.check_earlier(record, parent.name if parent else None)
        return record

    async def _ask_for(self, driver: Driver, name: str) -> Step | None:
        with self.journal.lock:
            self.requests.send(driver.new_waker(), name, wire.Recall(self.journal.slot, name))
        return await self.requests.reply(name)

    async def _execute(
        self,
        driver: Driver,
        name: str,
        function: Callable[[], Any],
        parent: Execution | None,
        names: list[str],
    ) -> Step:
        """Calls the function, and returns the step's record once that is on disk."""
        journal, waker = self.journal, driver.new_waker()
        with journal.lock:
            parents_name = parent.name if parent else None
            record = Step(name, journal.steps.new_number(), "step", "running", parents_name)
            journal.report(wire.Record(journal.slot, record, []))
            self._executing.add(step := Execution(journal, record, parent, names))
        if self.requests.is_alone and driver.is_main_branch():
            self._guard.turn_on()
        try:
            record = await self._traced(driver, function, step)
            with journal.lock:
                self.requests.send(waker, name, wire.Record(journal.slot, record, step.finish()))
                self._executing.discard(step)
        except BaseException as error:
            step.interrupt()
            self._executing.discard(step)
            # Let sibling steps finish before `Retry` propagates, since a task group would cancel
            # them.
            if retry_in(error) is not None:
                await self.let_steps_finish(driver, parent)
            raise
        stored = await self.requests.reply(name)
        assert stored
        return record._replace(turn=stored.turn)

    async def _traced(self, driver: Driver, function: Callable[[], Any], step: Execution) -> Step:
        if (span := tracing.span_of_step(step.name)) is None:
            return await self._outcome(driver, function, step)
        try:
            record = await self._outcome(driver, function, step)
        except BaseException as error:
            span.end(error)
            raise
        span.end(record)
        return record

    async def _outcome(self, driver: Driver, function: Callable[[], Any], step: Execution) -> Step:
        codec, what = self.journal.codec, f"the result of the step {step.name!r}"
        outside = PLACE.set((self, step))
        try:
            result, has_streamed = await driver.call(function, step)
        except Exception as error:
            self._guard.check(step.name)
            if not isinstance(failure := failure_in(error), Fail) or type(failure) is Violation:
                raise
            return step.record._replace(
                status="failed", result=outcomes.stored_failure(failure, codec)
            )
        finally:
            PLACE.reset(outside)
        self._guard.check(step.name)
        if has_streamed and result is None:
            data = b"[%b]" % b",".join(step.items)
        else:
            data = codec.json(result, what, sys.maxsize)
        if len(data) > codec.step_result:
            raise too_large(what, len(data), codec.step_result, "step_result")
        return step.record._replace(status="done", result=data)

    def _encoded(self, name: str, asks: Iterable[tuple[str, str | None, Any]]) -> list[wire.Ask]:
        codec, size = self.journal.codec, 0
        found: list[wire.Ask] = []
        for worker, session, message in asks:
            found.append((worker, session, body := encoded(codec, worker, session, message)))
            size += len(body)
            codec.check_sends(len(found), size, f"the messages of {name!r}", "split them up")
        return found

    def _note_violation(self, violation: Violation) -> Violation:
        self.violation = self.violation or violation
        return violation
