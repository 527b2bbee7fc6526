"""Reports the stack of each thread and task of this process to the supervisor.

The thread that reads the control pipe answers a `Look` frame with one line of JSON, on a separate
pipe. It needs the GIL for that. If C code holds the GIL, the supervisor sends a signal to that
thread alone, and faulthandler writes the threads' stacks to the same pipe. So the signal never
interrupts a system call of the handler's. supervisor/workers/stacks.py is the other end.
"""

import asyncio
import faulthandler
import gc
import sys
import threading
from _thread import get_ident, get_native_id  # imported by name, since gevent patches the module
from collections.abc import Iterator
from contextvars import Context
from functools import partial
from types import BuiltinMethodType, FrameType
from typing import Any

from msgspec import json

from . import kernel
from .errors import encodable
from .serving import SERVING
from .wire import Answerer, Stack

_MOST_THREADS = 10_000
_MOST_FRAMES = 100  # per stack, the same limit as faulthandler's
# These types have no attribute for what they await, so it is found with `gc.get_referents`.
_WRAPPERS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")
_AWAITABLES = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))

type _Task = asyncio.Task[Any]


class Stacks:
    """Create it in the main thread, and call its methods in the thread that reads `Look` frames."""

    def __init__(self, fd: int) -> None:
        self._pipe = open(fd, "wb")  # noqa: SIM115
        self._main = get_ident()
        faulthandler.register(kernel.THREAD_SIGNAL, fd, max_threads=_MOST_THREADS)

    def introduce(self) -> None:
        """Writes the pipe's first line, which tells the supervisor which thread to signal."""
        self._write(Answerer(get_native_id(), get_ident()))

    def answer(self) -> None:
        try:
            stacks = list(self._all())
        # Inspecting an object that a task awaits can run the handler's own code.
        except Exception as error:
            stacks = [Stack(f"its stacks can't be read: {type(error).__name__}", [])]
        self._write(stacks)

    def _write(self, value: object) -> None:
        self._pipe.write(b"\n%b\n" % json.encode(value))
        self._pipe.flush()

    def _all(self) -> Iterator[Stack]:
        for ident, innermost in sorted(sys._current_frames().items(), key=self._main_first):
            if ident != get_ident():
                yield from _of_thread(_callers(innermost), "MainThread" * (ident == self._main))

    def _main_first(self, item: tuple[int, FrameType]) -> bool:
        return item[0] != self._main


def _of_thread(frames: list[FrameType], name: str) -> Iterator[Stack]:
    """Yields the thread's stack, and then the stacks of the tasks on its event loop."""
    values = (value for frame in frames for value in list(frame.f_locals.values()))
    contexts = [context for context in map(_context_in, values) if context is not None]
    if issubclass(type(thread := frames[0].f_locals.get("self")), threading.Thread):
        name = thread.name  # type: ignore[union-attr]
        contexts.append(vars(thread).get("_context") or Context())
    loop = next(filter(None, map(_loop_run_by, reversed(frames))), None)
    running = asyncio.current_task(loop) if loop else None
    if running:
        name = f"{name}, in task {running.get_name()}"
        contexts = [running.get_context()]
    yield _stack(f"thread {name}".strip(), frames, contexts, holds_up=running is not None)
    for task in sorted(asyncio.all_tasks(loop) if loop else (), key=_oldest_first):
        if task is not running:
            yield _stack(f"task {task.get_name()}", _awaited_by(task), [task.get_context()])


def _stack(
    name: str, frames: list[FrameType], contexts: list[Context], *, holds_up: bool = False
) -> Stack:
    places = [
        (encodable(frame.f_code.co_filename), frame.f_lineno or 0, encodable(frame.f_code.co_name))
        for frame in frames[-_MOST_FRAMES:]
    ]
    stack = Stack(encodable(name), places, holds_up=holds_up)
    if serving := next(filter(None, (context.get(SERVING) for context in contexts)), None):
        stack.session, stack.run = serving.session, serving.run
    return stack


def _callers(frame: FrameType | None) -> list[FrameType]:
    """Returns the frames of a stack, outermost first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _context_in(value: Any) -> Context | None:
    """Returns the `Context` in a local variable: itself, or one whose method the variable holds.

    A thread can't ask for another thread's context, but the frame that entered it refers to it.
    """
    while type(value) is partial:
        value = value.func
    if type(value) is BuiltinMethodType:
        value = value.__self__
    return value if type(value) is Context else None


def _loop_run_by(frame: FrameType) -> asyncio.AbstractEventLoop | None:
    if frame.f_code is asyncio.Runner.run.__code__:  # uvloop's own methods have no frames
        loop = getattr(frame.f_locals["self"], "_loop", None)
    else:
        loop = frame.f_locals.get("self") if frame.f_code.co_name == "run_forever" else None
    return loop if isinstance(loop, asyncio.AbstractEventLoop) else None


def _oldest_first(task: _Task) -> tuple[int, str]:
    return len(name := task.get_name()), name


def _awaited_by(task: _Task) -> list[FrameType]:
    """Returns the frames of a task's chain of awaits, outermost first.

    asyncio's own `capture_call_graph` stops at an async generator, which most handlers are.
    """
    frames: list[FrameType] = []
    awaited: Any = task.get_coro()
    while awaited is not None:
        if type(awaited).__name__ in _WRAPPERS:
            awaited = gc.get_referents(awaited)[0]
        here, awaited = awaited, None
        for frame_name, next_name in _AWAITABLES:
            if frame := getattr(here, frame_name, None):
                frames.append(frame)
                awaited = getattr(here, next_name, None)
    return frames
