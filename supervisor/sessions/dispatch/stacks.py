"""Writes the stacks of a worker process as text, in the form of tracebacks."""

import linecache
from collections.abc import Iterable, Sequence
from itertools import dropwhile
from pathlib import Path
from traceback import StackSummary

from supervisord_lite.runtime import wire
from supervisord_lite.runtime.serving import lane_of

_RUNTIME = f"{Path(wire.__file__).parent}/"
_LONGEST = 16_000  # the most characters of a traceback that are stored


def text_of(stacks: Iterable[wire.Stack]) -> str:
    return "\n".join(map(_text_of_one, stacks))


def traceback_of(stacks: Sequence[wire.Stack], run: str | None = None) -> str:
    """Formats the stacks as one traceback that is short enough to store.

    With `run`, it has that run's stacks, followed by any others that may be blocking the run.
    """
    own = [stack for stack in stacks if run is None or stack.run == run]
    others = [stack for stack in stacks if run not in (None, stack.run) and stack.holds_up]
    if run is None:
        own.sort(key=lambda stack: not (stack.holds_up and stack.run))
    text = text_of(own + others)
    return text if len(text) <= _LONGEST else text[: text.rfind("\n", 0, _LONGEST)] + "\n...\n"


def _text_of_one(stack: wire.Stack) -> str:
    serving = f", session {stack.session}, run {stack.run}" if stack.run else ""
    frames = _from_the_handler_on(stack.frames)
    for file in {file for file, _, _ in frames}:
        linecache.checkcache(file)
    places = [
        (file, line, function, linecache.getline(file, line)) for file, line, function in frames
    ]
    return f"{stack.name}{serving}:\n{''.join(StackSummary.from_list(places).format())}"


def _from_the_handler_on(frames: list[tuple[str, int, str]]) -> list[tuple[str, int, str]]:
    """Leaves out the calls by which the runtime reaches a handler, as they are always the same."""
    for place, (_, _, function) in enumerate(frames):
        if lane_of(function) is not None:
            rest = frames[place:]
            return list(dropwhile(lambda frame: frame[0].startswith(_RUNTIME), rest)) or rest
    return frames
