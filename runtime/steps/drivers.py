"""How a step's function is called and how a call waits: by blocking a thread, or in a task."""

import asyncio
import contextvars
import heapq
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from ..serving import SERVING, in_lane
from ..streaming import Streams, is_async_output, own_loop
from ..wakers import LoopWaker, ThreadWaker, Waker, WakerFactory
from ..wire import Step
from . import branches
from .execution import Execution

#: The pass that the running code belongs to, and the step that it is inside, if any.
PLACE: contextvars.ContextVar[tuple[object, Execution | None]] = contextvars.ContextVar("place")

_LOOP_ITERATIONS = 8  # enough iterations for an outcome to reach whatever awaits it
_POLL_INTERVAL = 0.002  # seconds
THREADS = ThreadPoolExecutor(10_000, "step")  # the pool starts a thread only when none is idle


class Driver(Protocol):
    def new_waker(self) -> Waker: ...

    def is_main_branch(self) -> bool:
        """Whether the caller is the handler's own thread or task."""

    async def call(self, function: Callable[[], Any], step: Execution) -> tuple[Any, bool]:
        """Calls a step's function. Returns its result, and whether it was a generator."""

    async def in_turn(self, record: Step) -> None:
        """Waits until it is this record's turn to have its outcome returned to the handler."""

    async def all_wait(self, wakers: Collection[Waker]) -> bool:
        """Whether all the handler's branches are waiting, given the wakers of its waits."""


class Blocking:
    """The driver for sync code, whose calls block their thread."""

    def __init__(self, streams: Streams, wakers: WakerFactory) -> None:
        self._streams = streams
        self._wakers = wakers
        self._main = threading.get_ident()
        self._branches = {self._main}  # the threads that have made calls
        self._seemed_to_wait = False

    def new_waker(self) -> Waker:
        self._branches.add(threading.get_ident())
        return self._wakers.for_thread()

    def is_main_branch(self) -> bool:
        return threading.get_ident() == self._main

    async def call(self, function: Callable[[], Any], step: Execution) -> tuple[Any, bool]:
        output = function()
        if is_async_output(output):
            return own_loop().run_until_complete(_resolved(output, step, self._streams))
        return _drained(output, step, self._streams)

    async def in_turn(self, record: Step) -> None:
        """Returns at once, since the order in which threads continue can't be controlled."""

    async def all_wait(self, wakers: Collection[Waker]) -> bool:
        waiting = {waker.thread for waker in wakers if isinstance(waker, ThreadWaker)}
        if self._branches == waiting == {self._main}:
            return True
        # Require two checks in a row, since a thread that has only just started may not have made
        # its first call yet.
        earlier, self._seemed_to_wait = (
            self._seemed_to_wait,
            branches.threads_wait(self._branches - waiting),
        )
        return earlier and self._seemed_to_wait


class Async:
    """The driver for async code. Create it in the handler's own task."""

    def __init__(self, streams: Streams, wakers: WakerFactory, owner: object) -> None:
        self._streams = streams
        self._wakers = wakers
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self._main = asyncio.current_task()
        self._watcher: asyncio.Task[None] | None = None
        self._finished: list[tuple[int, int, asyncio.Future[None]]] = []
        self._is_releasing = False

    def new_waker(self) -> Waker:
        return self._wakers.for_task()

    def is_main_branch(self) -> bool:
        return asyncio.current_task() is self._main

    async def call(self, function: Callable[[], Any], step: Execution) -> tuple[Any, bool]:
        if task := asyncio.current_task():
            step.abandon = task.cancel
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            return await _resolved(function(), step, self._streams)
        context, serving = contextvars.copy_context(), SERVING.get()
        call = in_lane(_in_a_thread, serving.lane) if serving else _in_a_thread
        output, has_streamed = await self._loop.run_in_executor(
            THREADS, context.run, call, function, step, self._streams
        )
        if inspect.isawaitable(output) or isinstance(output, AsyncIterator):
            return await _resolved(output, step, self._streams)
        return output, has_streamed

    async def in_turn(self, record: Step) -> None:
        """Releases outcomes in the order they finished, so a race always has the same winner."""
        turn = self._loop.create_future()
        heapq.heappush(self._finished, (record.turn, record.number, turn))
        if not self._is_releasing:
            self._is_releasing = True
            self._loop.call_soon(self._release_next, 1)
        await turn

    async def all_wait(self, wakers: Collection[Waker]) -> bool:
        """Checks twice, since a task that has just ended may not yet have woken its awaiter."""

        def look() -> bool:
            futures = {waker.future for waker in wakers if isinstance(waker, LoopWaker)}
            return branches.tasks_wait(tasks, futures)

        tasks = self._tasks()
        if not look():
            return False
        for _ in range(_LOOP_ITERATIONS):
            await asyncio.sleep(0)
        return self._tasks() == tasks and look()

    def unwind(self) -> None:
        """Called when the pass is parked. Makes sure that the handler's task ends, and quietly."""
        for task in self._tasks():  # or asyncio would log each `Parked` that no one has awaited
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        outside_the_run = contextvars.Context()
        self._watcher = self._loop.create_task(self._cancel_if_stuck(), context=outside_the_run)

    async def unwound(self) -> None:
        """After a parked handler has ended, waits for its other tasks to run their `finally`."""
        if self._watcher:
            self._watcher.cancel()
        await self._until_no_task_can_go_on()

    async def _cancel_if_stuck(self) -> None:
        """Cancels the handler if it is blocked on a branch that has ended, as through a queue."""
        await asyncio.sleep(_POLL_INTERVAL)
        await self._until_no_task_can_go_on()
        if self._main:
            self._main.cancel()

    async def _until_no_task_can_go_on(self) -> None:
        while not await self.all_wait(()):
            await asyncio.sleep(_POLL_INTERVAL)

    def _release_next(self, iterations_left: int) -> None:
        if iterations_left:
            self._loop.call_soon(self._release_next, iterations_left - 1)
            return
        *_, turn = heapq.heappop(self._finished)
        if not turn.done():
            turn.set_result(None)
        if self._finished:
            self._loop.call_soon(self._release_next, _LOOP_ITERATIONS)
        else:
            self._is_releasing = False

    def _tasks(self) -> set[asyncio.Task[Any]]:
        tasks = asyncio.all_tasks(self._loop)
        return {task for task in tasks if task.get_context().get(PLACE, (None,))[0] is self._owner}


def _in_a_thread(
    function: Callable[[], Any], step: Execution, streams: Streams
) -> tuple[Any, bool]:
    try:
        return _drained(function(), step, streams)
    except StopIteration as error:  # a future can't hold StopIteration, and would never complete
        raise RuntimeError("the step raised StopIteration") from error


def _drained(output: Any, step: Execution, streams: Streams) -> tuple[Any, bool]:
    if isinstance(output, Iterator):
        return streams.drain(output, step.take_item, step.check_running), True
    return output, False


async def _resolved(output: Any, step: Execution, streams: Streams) -> tuple[Any, bool]:
    if inspect.isawaitable(output):
        output = await output
    if isinstance(output, AsyncIterator):
        await streams.drain_async(output, step.take_item, step.check_running)
        return None, True
    return _drained(output, step, streams)
