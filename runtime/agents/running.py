"""Tracks which run, and which model request or tool call, the running code is inside."""

import re
from contextvars import ContextVar
from typing import NamedTuple

from ..context import AsyncContext
from .transcript import Emitted


class Place(NamedTuple):
    ctx: AsyncContext
    name: str = ""  # the name of the innermost step, or of a tool call that runs outside steps
    in_tool: bool = False
    # The output of the innermost step and of the steps that it called, by name.
    emitted: dict[str, Emitted] | None = None


#: The suffix that is added to a step's name each time that its call runs again after an approval.
RESUMED = "-resumed"

PLACE: ContextVar[Place] = ContextVar("agent_place")


def context() -> AsyncContext:
    """Returns the `ctx` of the run that called this tool. In a sync tool, use `ctx.blocking`."""
    return _place().ctx


def idempotency_key() -> str:
    """Returns a key for this tool call, the same after a crash, an approval or a retry."""
    place = _place()
    call = re.sub(f"({RESUMED})+$", "", place.name)
    return f"{place.ctx.first_run}:{call}"


def _place() -> Place:
    if place := PLACE.get(None):
        return place
    raise RuntimeError("this code was not called by an agent that durable() is running")
