"""Tells which run the code in a worker process is serving, for logs, stacks and traces.

Normally a context variable has the answer. But while C code holds the GIL no Python code can run,
and all that is available is faulthandler's list of function names. So each run in a process also
has a *lane*: a small number that no other run in the process has at the time. The handler is called
through a function that is named after the lane, which then shows in that list.
"""

import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from types import FunctionType
from typing import Any, cast

from msgspec import Struct

_LANE = re.compile(r"<lane (\d+)>")


class Serving(Struct):
    """Identifies the pass that the running code belongs to."""

    slot: int
    lane: int
    session: str
    run: str
    traceparent: str | None
    # The pass has ended, though a thread or task that it started may still run.
    is_over: bool = False
    log: Any = None  # the pass's `PassLog` (run_logs.py), once it has logged something


SERVING: ContextVar[Serving | None] = ContextVar("serving", default=None)


def in_lane[F: Callable[..., Any]](function: F, lane: int) -> F:
    """Returns a copy of a plain function, renamed to "<lane N>"."""
    return cast(F, _renamed(function, lane))


def lane_of(function_name: str) -> int | None:
    return int(found[1]) if (found := _LANE.fullmatch(function_name)) else None


@cache
def _renamed(function: FunctionType, lane: int) -> FunctionType:
    return FunctionType(function.__code__.replace(co_name=f"<lane {lane}>"), function.__globals__)
