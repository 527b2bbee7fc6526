"""One pass through a run's handler: calls it, takes what it yields, and reports how it ended."""

import asyncio
import inspect
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

from . import tracing, wire
from .context import AsyncContext, BaseContext, Context, Pass
from .errors import Parked, Violation, encodable, failure_in, retry_in, text_of
from .journal import Journal, Uplink
from .models import Decoder
from .serving import SERVING, Serving
from .steps.calls import Calls
from .steps.drivers import Async, Blocking
from .steps.outcomes import LONGEST_MESSAGE
from .streaming import Streams, is_async_output, own_loop
from .values import Codec
from .wakers import LoopWaker, ThreadWaker, WakerFactory, run_now

# Advice to add to an exception's summary, keyed by the start of the exception's message.
_FIXES = {
    "no running event loop": "in an async handler's __init__, use asyncio.get_event_loop()",
    "Can't patch loop": "import nest_asyncio2 at the top of the handler's module",
}


class Handler(NamedTuple):
    call: Callable[[Any, Any], Any]
    decode: Decoder  # turns the message's JSON into the handler's argument
    is_async: bool
    instance: object = None  # the instance, if the handler is a class; it may be a context manager


class Attempt:
    """Runs one pass of the handler. `handle_order` may be called from any thread."""

    def __init__(
        self, start: wire.Start, state: bytes, link: Uplink, wakers: WakerFactory, codec: Codec
    ) -> None:
        self.slot, self.lane = start.slot, start.lane
        self.state = state  # the session's state at the start, or at the end if the run is done
        # Set if the pass raised or was cancelled while more runs may be queued behind it. The
        # process then reads no more work until a `Proceed` frame comes.
        self.must_await_proceed = False
        self._start = start
        self._link = link
        self._wakers = wakers
        self._codec = codec
        self._lock = threading.Lock()
        self._early_orders: list[wire.Order] | None = []  # holds orders until the pass begins
        self._cancelled = False
        self._task: asyncio.Task[Any] | None = None

    def handle_order(self, order: wire.Order) -> None:
        with self._lock:
            if self._early_orders is not None:
                return self._early_orders.append(order)
        if isinstance(order, wire.Cancel):
            self._cancel()
        elif isinstance(order, wire.Credit):
            self._streams.allow(order.events)
        else:
            if isinstance(order, wire.Reply) and not order.counts:
                self._cancel()  # the Cancel frame comes down another pipe, and may be read later
            self._calls.requests.take(order)
        return None

    def run(self, handler: Handler) -> None:
        current = self._begin()
        try:
            run_now(self._streams.wait_for_credit(ThreadWaker))
            output = self._call(handler, ctx := Context(current))
            if isinstance(output, Iterator):
                output = self._streams.drain(output, self._journal.emit, self._check_running)
            elif is_async_output(output):  # an async handler behind a decorator that hides it
                ctx.__class__ = AsyncContext  # type: ignore[assignment]
                ending = own_loop().run_until_complete(self._in_a_task(current, lambda: output))
                return self._end(ending)
            ending = self._returned(current, output)
        except BaseException as error:
            is_main = threading.current_thread() is threading.main_thread()
            if isinstance(error, SystemExit) and is_main:
                raise
            ending = self._raised(error)
        if type(ending) is wire.Postponed:
            run_now(self._calls.let_steps_finish(current.driver))
        return self._end(ending)

    async def run_async(self, handler: Handler) -> None:
        current = self._begin()
        self._end(
            await self._in_a_task(current, lambda: self._call(handler, AsyncContext(current)))
        )

    def _begin(self) -> Pass:
        start, self._began_at = self._start, time.monotonic()
        self._serving = Serving(self.slot, self.lane, start.session, start.run, start.traceparent)
        SERVING.set(self._serving)
        self._span = tracing.span_of_pass(self._serving, start.attempt)
        self._journal = journal = Journal(self._link, self._codec, start, self.state)
        start.log = start.steps = b""
        self._streams = Streams(journal, start.credit)
        self._calls = Calls(journal, start.traceparent)
        self._calls.enter()
        with self._lock:
            early, self._early_orders = self._early_orders or [], None
        for order in early:
            self.handle_order(order)
        blocking = Blocking(self._streams, self._wakers)
        return Pass(self._calls, blocking, start)

    async def _in_a_task(self, current: Pass, call: Callable[[], Any]) -> wire.Ending:
        current.driver = driver = Async(self._streams, self._wakers, self._calls)
        self._calls.requests.on_park = driver.unwind
        try:
            await self._streams.wait_for_credit(LoopWaker)
            ending = self._returned(current, await self._resolve(call()))
        except BaseException as error:
            ending = self._raised(error)
        if self._journal.is_parked:
            await driver.unwound()
        elif type(ending) is wire.Postponed:
            await self._calls.let_steps_finish(driver)
        return ending

    def _call(self, handler: Handler, ctx: BaseContext) -> Any:
        if self._cancelled:
            return None
        try:
            message = handler.decode(self._start.message)
        except ValueError as error:
            raise Violation("bad_message", f"the message does not fit: {error}") from None
        return handler.call(ctx, message)

    async def _resolve(self, output: Any) -> Any:
        self._task = asyncio.current_task()
        if self._cancelled:
            asyncio.get_running_loop().call_soon(self._cancel_task)
        try:
            if inspect.isawaitable(output):
                output = await output
            if isinstance(output, AsyncIterator):
                return await self._streams.drain_async(
                    output, self._journal.emit, self._check_running
                )
            return output
        finally:
            self._task = None

    def _check_running(self) -> None:
        """Raises if the handler's generator must stop. It is called between two items."""
        if self._cancelled:
            # Drop any cancel that is not yet delivered, or it would interrupt the handler's
            # clean-up.
            self._task, self._calls.cancel_is_pending = None, False
            raise asyncio.CancelledError
        if self._journal.is_parked:
            raise Parked

    def _cancel(self) -> None:
        if self._cancelled:
            return
        self._cancelled, task = True, self._task
        self._calls.cancel_is_pending = task is None
        self._streams.lift_limit()
        if task:
            task.get_loop().call_soon_threadsafe(self._cancel_task)
        self._calls.cancel()

    def _cancel_task(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.cancel()

    def _returned(self, current: Pass, output: Any) -> wire.Ending:
        if ending := self._forced_ending():
            return ending
        done = self._journal.finish(current.result if output is None else output)
        done.seconds = time.monotonic() - self._began_at
        self.state = self._journal.saved_state
        return done

    def _raised(self, error: BaseException) -> wire.Ending:
        if self._link.forked:
            raise error  # this process was forked by the handler, so let it exit
        if ending := self._forced_ending():
            return ending
        if failure := failure_in(error):
            return self._failed(failure)
        if (seconds := retry_in(error)) is not None:
            return wire.Postponed(self.slot, seconds)
        return wire.Raised(self.slot, *describe(error))

    def _forced_ending(self) -> wire.Ending | None:
        """Returns the ending that overrides whatever the handler returned or raised, if any."""
        if self._cancelled:
            return wire.Stopped(self.slot)
        if self._calls.violation:
            return self._failed(self._calls.violation)
        if self._journal.is_parked:
            return wire.Parked(self.slot, self._calls.requests.parked_for)
        return None

    def _failed(self, failure: Exception) -> wire.Failed:
        reason = failure.reason if type(failure) is Violation else "fail"
        return wire.Failed(self.slot, reason, text_of(failure)[:LONGEST_MESSAGE])

    def _end(self, ending: wire.Ending) -> None:
        self.must_await_proceed = self._start.has_line and isinstance(ending, wire.CutShort)
        if self._span:
            self._span.end(ending)
        self._serving.is_over = True
        if self._serving.log:
            self._serving.log.finish()
            self._link.send(wire.HasLogged(self.slot))
        self._journal.close(ending)
        self._streams.lift_limit()
        self._calls.close()


def describe(error: BaseException) -> tuple[str, str]:
    """Returns a one-line summary and the traceback, both truncated for storage."""
    kind, text = type(error).__name__, text_of(error).partition("\n")[0]
    summary = f"{kind}: {text}" if text else kind
    summary += next((f"; {fix}" for sign, fix in _FIXES.items() if text.startswith(sign)), "")
    return summary[:300], encodable("".join(traceback.format_exception(error))[-8000:])
