"""The `ctx` that a handler is given. An async handler's has the same calls, to be awaited."""

from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from functools import partial
from typing import Any, overload

from . import outbox, tracing
from .awaiting import must_be_awaited
from .durations import Duration, seconds_in
from .events import TOKEN
from .journal import Source
from .steps.calls import Calls
from .steps.drivers import Driver
from .wakers import run_now
from .wire import Start

type Call = Coroutine[Any, Any, Any]


class Pass:
    """The data of one pass, which `Context` and `AsyncContext` both wrap."""

    __slots__ = ("attempt", "blocking", "calls", "driver", "first_run", "result", "run", "session")

    def __init__(self, calls: Calls, blocking: Driver, start: Start) -> None:
        self.calls = calls
        self.blocking = self.driver = blocking
        self.session, self.run, self.attempt = start.session, start.run, start.attempt
        self.first_run = start.first_run or start.run
        self.result: Any = None


class BaseContext:
    """The parts of `ctx` that need no `await`.

    Any of the handler's threads or tasks may use them.
    """

    __slots__ = ("_pass",)

    def __init__(self, current: Pass) -> None:
        self._pass = current

    @property
    def session(self) -> str:
        """The session's name."""
        return self._pass.session

    @property
    def run(self) -> str:
        """The run's id, the same in every attempt."""
        return self._pass.run

    @property
    def first_run(self) -> str:
        """The id of the message's first run. It differs from `run` in a dead letter's retry."""
        return self._pass.first_run

    @property
    def attempt(self) -> int:
        """The attempt's number, from 1. Waking from a wait does not start a new attempt."""
        return self._pass.attempt

    @property
    def traceparent(self) -> str | None:
        """The W3C trace context that came with the message, if any. Sends and asks pass it on."""
        return self._pass.calls.traceparent

    @property
    def result(self) -> Any:
        """Set this to give the run a result from an async generator, which can't return one."""
        return self._pass.result

    @result.setter
    def result(self, value: Any) -> None:
        self._pass.result = value

    @property
    def state(self) -> dict[Any, Any]:
        """The session's state.

        Changes commit at each checkpoint, and when the run ends as `done`.
        """
        return self._pass.calls.state()

    @state.setter
    def state(self, value: dict[Any, Any]) -> None:
        self._pass.calls.replace_state(value)

    @property
    def progress(self) -> Any:
        """What the run's last checkpoint recorded, or None before the first."""
        journal = self._pass.calls.journal
        journal.steps.saw_progress = True
        return journal.progress

    @property
    def cancelled(self) -> bool:
        """Whether the run has been told to stop. Poll it in long work that doesn't yield."""
        return self._pass.calls.requests.is_cancelled

    def checkpoint(self, progress: Any = True) -> None:
        """Commits the state, pending sends and `progress` together, ahead of any later event."""
        self._pass.calls.check_outside_steps("a checkpoint")
        self._pass.calls.journal.checkpoint(progress)

    def emit(self, value: Any) -> None:
        """Logs an event as `yield` does, from a callback, a thread or a step."""
        self._pass.calls.scope().emit(value)

    def resume(self, name: str = TOKEN) -> list[Any]:
        """Returns the data of the `name` events already logged, so you can continue after them.

        Inside a step, these are the step's own events. Outside steps, they are the events since the
        last checkpoint.
        """
        return self._pass.calls.scope().resume(name)

    def rewind(self) -> None:
        """Voids the events that `resume` would return, so that the output can start again."""
        self._pass.calls.scope().rewind()

    def send(
        self,
        worker: str,
        session: str,
        message: Any,
        *,
        delay: Duration | None = None,
        key: str | None = None,
    ) -> None:
        """Sends a message to a session, exactly once, with the next commit.

        With a `delay`, the message arrives that long after the commit. If this session has an
        earlier send with the same `key` that is not yet due, this send replaces it.
        """
        calls = self._pass.calls
        calls.journal.codec.check_session_name(session)
        body = outbox.encoded(calls.journal.codec, worker, session, message)
        seconds = None if delay is None and key is None else seconds_in(delay or 0)
        key = None if key is None else outbox.checked_key(key)
        traceparent = tracing.current(calls.traceparent)
        calls.scope().send((worker, session, body, seconds, key, traceparent))

    def unsend(self, key: str) -> None:
        """Cancels the send that this session made with that key, if it is not yet due."""
        self._pass.calls.scope().send(("", "", b"", None, outbox.checked_key(key), None))

    def attach(self, source: Source, name: str) -> None:
        """Stores a file, or bytes, with the run and logs an `artifact` event."""
        self._pass.calls.scope().attach(source, name)

    def heartbeat(self) -> None:
        """Tells the watchdog that the handler is alive, during long work that logs no events."""
        self._pass.calls.journal.heartbeat()

    def _step(
        self, driver: Driver, name: str, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Call:
        if not callable(function):
            kind, advice = type(function).__name__, f"ctx.step({name!r}, f, x), not f(x)"
            raise TypeError(f"a step needs a function, and got a {kind}; write {advice}")
        return self._pass.calls.step(driver, name, partial(function, *args, **kwargs))

    def _sleep(self, driver: Driver, name: str, duration: Duration) -> Call:
        return self._pass.calls.wait(driver, name, "sleep", seconds_in(duration))

    def _wait(self, driver: Driver, name: str, timeout: Duration | None) -> Call:
        seconds = None if timeout is None else seconds_in(timeout)
        return self._pass.calls.wait(driver, name, "signal", seconds)

    def _ask(
        self, driver: Driver, name: str, worker: str, message: Any, session: str | None
    ) -> Call:
        return self._pass.calls.wait(driver, name, "ask", asks=[(worker, session, message)])

    def _map(
        self, driver: Driver, name: str, worker: str, messages: Iterable[Any], all_of_them: bool
    ) -> Call:
        asks = ((worker, None, message) for message in messages)
        return self._pass.calls.wait(driver, name, "map_all" if all_of_them else "map", asks=asks)


def is_step_ahead(ctx: BaseContext, name: str) -> bool:
    """Whether an earlier pass stored that step, and this one has yet to call it."""
    return ctx._pass.calls.journal.steps.is_ahead(name)


def commit_item(ctx: BaseContext, key: str, value: Any) -> None:
    """Commits one key of the state, for the built-in handlers. See `Journal.commit_item`."""
    ctx._pass.calls.journal.commit_item(key, value)


class Context(BaseContext):
    """For a sync handler. Each step and wait needs a name that is unique in its run."""

    __slots__ = ()

    @overload
    def step[**P, T](
        self,
        name: str,
        function: Callable[P, Generator[T, Any]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]: ...
    @overload
    def step[**P, T](  # type: ignore[overload-overlap]
        self,
        name: str,
        function: Callable[P, Generator[Any, Any, T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    def step[**P, T](
        self,
        name: str,
        function: Callable[P, Iterator[T] | AsyncIterator[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]: ...
    @overload
    def step[**P, T](
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def step[**P, T](
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function, and returns its result once that is on disk.

        A later pass gets the stored result, and the function is not called again. If the function
        is a generator, its items are logged as events, and the step's result is its return value or
        else the list of its items.
        """
        return run_now(self._step(self._pass.blocking, name, function, args, kwargs))

    def sleep(self, name: str, duration: Duration) -> None:
        """Sleeps without holding a process. A restart neither shortens the sleep nor resets it."""
        run_now(self._sleep(self._pass.blocking, name, duration))

    def wait(self, name: str, timeout: Duration | None = None) -> Any:
        """Waits for the signal of that name, and returns its value.

        A signal that arrived before this call counts too. Raises TimeoutError after `timeout`.
        """
        return run_now(self._wait(self._pass.blocking, name, timeout))

    def ask(self, name: str, worker: str, message: Any, session: str | None = None) -> Any:
        """Sends a message once, as a job or to that session, and returns its run's result.

        Raises RunFailed if that run fails or is cancelled.
        """
        return run_now(self._ask(self._pass.blocking, name, worker, message, session))

    def map(
        self, name: str, worker: str, messages: Iterable[Any], return_exceptions: bool = False
    ) -> list[Any]:
        """Runs a job for each message, and returns their results in order.

        The first job to fail raises RunFailed and cancels the rest. With `return_exceptions`, each
        failure is returned in the list instead.
        """
        return list(
            run_now(self._map(self._pass.blocking, name, worker, messages, return_exceptions))
        )

    def commit(self) -> None:
        """Waits until all checkpoints so far are on disk. Call it before acting on one."""
        run_now(self._pass.calls.commit(self._pass.blocking))


class AsyncContext(BaseContext):
    """For an async handler. See `Context` for what each call does."""

    __slots__ = ()

    @property
    def blocking(self) -> Context:
        """The same `ctx` for a blocking function that runs in a thread, such as a step's."""
        return Context(self._pass)

    @overload
    async def step[**P, T](
        self,
        name: str,
        function: Callable[P, Generator[T, Any]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]: ...
    @overload
    async def step[**P, T](  # type: ignore[overload-overlap]
        self,
        name: str,
        function: Callable[P, Generator[Any, Any, T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def step[**P, T](
        self,
        name: str,
        function: Callable[P, Iterator[T] | AsyncIterator[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[T]: ...
    @overload
    async def step[**P, T](
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def step[**P, T](
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @must_be_awaited
    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Like `Context.step`. A function that is not async runs in a thread."""
        return await self._step(self._pass.driver, name, function, args, kwargs)

    async def sleep(self, name: str, duration: Duration) -> None:
        await self._sleep(self._pass.driver, name, duration)

    @must_be_awaited
    async def wait(self, name: str, timeout: Duration | None = None) -> Any:
        return await self._wait(self._pass.driver, name, timeout)

    @must_be_awaited
    async def ask(self, name: str, worker: str, message: Any, session: str | None = None) -> Any:
        return await self._ask(self._pass.driver, name, worker, message, session)

    async def map(
        self, name: str, worker: str, messages: Iterable[Any], return_exceptions: bool = False
    ) -> list[Any]:
        return list(await self._map(self._pass.driver, name, worker, messages, return_exceptions))

    async def commit(self) -> None:
        await self._pass.calls.commit(self._pass.driver)
