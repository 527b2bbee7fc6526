"""The handlers. Each script can run as a plain generator or as an async one.

Every commit folds what the handler believes it has shown into a checksum in the state. So one event
or one change too many or too few, anywhere in a session's past, spoils every later result.
"""

import asyncio
import contextlib
import functools
import os
import time
import zlib
from pathlib import Path
from random import Random

from supervisord_lite.runtime import Event, Fail

# Only plans need these. The first release lacks them, and runs this module before an upgrade.
lazy from supervisord_lite.runtime.wakers import run_now

from .notes import append, noise, note
lazy from .performer import Performer, is_a_pause

_BIRTH = time.monotonic_ns()
STEP = 0.02  # seconds
LARGE_STEPS = 2, 6  # those whose events a message can make large
LINGER = "linger"  # while a node's folder has this file, no run ends there

_under_way = {}  # the `pulse` of each run in this process


def fold(checksum, entry):
    return zlib.crc32(repr(entry).encode(), checksum)


@functools.cache
def padding(size):
    """It does not repeat, so a piece that is out of place shows."""
    return Random(size).randbytes(size // 2).hex()


def plain(ctx, message):
    with _attempt(ctx, message) as pulse:
        shown = []
        for item in _script(ctx, message, shown):
            yield item
            time.sleep(STEP)
            pulse("step")
        if "plan" in message:
            run_now(_follow_plan(ctx, message, pulse))
        while _lingers(pulse):
            time.sleep(STEP)
        return _conclude(ctx, message, shown)


async def asynchronous(ctx, message):
    with _attempt(ctx, message) as pulse:
        shown = []
        for item in _script(ctx, message, shown):
            yield item
            await asyncio.sleep(STEP)
            pulse("step")
        if "plan" in message:
            await _follow_plan(ctx, message, pulse)
        while _lingers(pulse):
            await asyncio.sleep(STEP)
        ctx.result = _conclude(ctx, message, shown)


def tally(ctx, message):
    with _attempt(ctx, message):
        return _conclude(ctx, message, [])


async def _follow_plan(ctx, message, pulse):
    await Performer(ctx, pulse).follow(message, functools.partial(_apply, ctx))


def _lingers(pulse):
    must_stay = Path(LINGER).exists()
    pulse("lingering" if must_stay else "step")
    return must_stay


def _script(ctx, message, shown):
    kind = message["kind"]
    for held in message, ctx.state:
        if (text := held.get("padding")) and text != padding(len(text)):
            raise Fail("the padding has changed")
    yield from _SCRIPTS.get(kind, _replay)(ctx, message, shown)
    if kind in ("exit", "raise", "refuse"):
        _apply(ctx, "this must be rolled back")
        if kind == "exit":
            for run, pulse in _under_way.copy().items():
                if run != ctx.run:
                    pulse("poisoned")
            os._exit(1)
        raise Fail("refused") if kind == "refuse" else RuntimeError("poison")


def _replay(ctx, message, shown):
    for step in range(message["steps"]):
        shown.append(_token(message, step, 0))
        yield shown[-1]


def _resume(ctx, message, shown):
    shown += ctx.resume()
    for step in range(len(shown), message["steps"]):
        shown.append(_token(message, step, noise()))
        yield shown[-1]


def _rewind(ctx, message, shown):
    ctx.rewind()
    for step in range(message["steps"]):
        shown.append(_token(message, step, noise()))
        yield shown[-1]


def _pages(ctx, message, shown):
    """Each event commits with a change to the state and with a message."""
    for step in range(ctx.progress or 0, message["steps"]):
        page = _token(message, step, noise())
        _apply(ctx, page)
        _pad_state(ctx, message)
        _forward(ctx, message, step)
        yield Event(page, name="page", checkpoint=step + 1)


def _checkpoints(ctx, message, shown):
    """A crash can come between an event and its checkpoint, so the event is replayed."""
    for step in range(ctx.progress or 0, message["steps"]):
        token = _token(message, step, 0)
        yield token
        _apply(ctx, token)
        _pad_state(ctx, message)
        ctx.checkpoint(step + 1)


_SCRIPTS = {"resume": _resume, "rewind": _rewind, "pages": _pages, "checkpoints": _checkpoints}


def _token(message, step, mark):
    size = message.get("large_event") if step in LARGE_STEPS else None
    return [message["tag"], step, mark] + ([padding(size)] if size else [])


def _pad_state(ctx, message):
    if size := message.get("large_state"):
        ctx.state["padding"] = padding(size)


def _conclude(ctx, message, shown):
    ctx.state.pop("padding", None)
    for number in range(message.get("burst", 0)):
        _forward(ctx, message, f"burst-{number}")
    _forward(ctx, message, "end")
    return _apply(ctx, [message["tag"], *shown])


def _apply(ctx, entry):
    ctx.state["checksum"] = fold(ctx.state.get("checksum", 0), entry)
    return ctx.state["checksum"]


def _forward(ctx, message, step):
    if target := message.get("forward"):
        ctx.send(*target.split("/"), {"tag": f"{message['tag']}:{step}", "kind": "tally"})


@contextlib.contextmanager
def _attempt(ctx, message):
    """Appends signs of life to a file that all nodes share, which orders them with no clock."""
    session = f"{os.environ['SUPERVISORD_LITE_NAME']}/{ctx.session}"
    who = f"{session} {ctx.run} {os.urandom(8).hex()} {os.getpid()} {_BIRTH}"

    def pulse(sign):
        append("CHAOS_PULSES", f"{who} {sign}")

    pulse("step")
    note(ctx, message["tag"], "began")
    _under_way[ctx.run] = pulse
    try:
        yield pulse
    except BaseException as error:
        if "plan" in message and is_a_pause(error):
            pulse("paused")
        raise
    finally:
        _under_way.pop(ctx.run, None)
        pulse("end")
