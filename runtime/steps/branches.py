"""Tells whether all of a handler's branches are waiting, so that it is safe to park the pass.

A *branch* is one of the handler's tasks or threads. It counts as waiting if it is in one of the
run's waits, or is blocked only on other branches: on a task, a `gather`, a task group, a queue or a
lock. A branch that is in `asyncio.sleep` or doing I/O does not count as waiting.

asyncio has no public way to ask what a task is blocked on. So this module, and no other, reads its
private `_fut_waiter` and `_children`. tests/runtime/test_branches.py shows if a new Python differs.
"""

import asyncio
import gc
import sys
import threading
from collections.abc import Collection, Container, Iterable
from concurrent.futures import thread as pool
from contextvars import ContextVar
from types import AsyncGeneratorType, CodeType
from typing import Any

#: True in code that does all its slow work in steps, so that anything else it blocks on must be
#: another branch. An agent framework's loop is such code: it joins its tasks with events and bare
#: futures, which would not otherwise count as waiting.
ONLY_COORDINATES: ContextVar[bool] = ContextVar("only_coordinates", default=False)

_ON_OTHER_TASKS = frozenset(
    {
        "_wait",
        "TaskGroup._aexit",
        "Queue.get",
        "Queue.put",
        "Lock.acquire",
        "Semaphore.acquire",
    }
)


def tasks_wait(tasks: Collection[asyncio.Task[Any]], waits: Container[object]) -> bool:
    """Whether all the tasks are waiting. The current task counts as waiting.

    `waits` has the futures of the run's waits.
    """
    current = asyncio.current_task()
    return all(task is current or task.done() or _task_waits(task, tasks, waits) for task in tasks)


def threads_wait(threads: Iterable[int]) -> bool:
    """Whether each thread has ended, is idle in a pool, or waits for another thread."""
    frames = sys._current_frames()
    files = threading.__file__, pool.__file__
    return all(frames[one].f_code.co_filename in files for one in threads if one in frames)


def _task_waits(
    task: asyncio.Task[Any], tasks: Collection[asyncio.Task[Any]], waits: Container[object]
) -> bool:
    blocker = task._fut_waiter  # type: ignore[attr-defined]
    if blocker is None or blocker.done():
        return False
    if blocker in waits or blocker in tasks or task.get_context().get(ONLY_COORDINATES):
        return True
    if children := getattr(blocker, "_children", None):  # the future of a `gather`
        return all(child.done() or child in tasks for child in children)
    code = _innermost_code(task.get_coro())
    return (
        code is not None and code.co_qualname in _ON_OTHER_TASKS and "asyncio" in code.co_filename
    )


def _innermost_code(awaited: Any) -> CodeType | None:
    code = None
    while awaited is not None:
        if hasattr(awaited, "cr_await"):
            code, awaited = awaited.cr_code, awaited.cr_await
        else:  # the object that `async for` awaits has no attribute for its generator
            inner = [one for one in gc.get_referents(awaited) if type(one) is AsyncGeneratorType]
            code, awaited = (inner[0].ag_code, inner[0].ag_await) if inner else (code, None)
    return code
