"""Makes the calls of a plan (see ../plans.py), and notes what each one did and gave.

It is written once, as coroutines. With a sync `ctx` they block and never suspend, so they need no
event loop. Every execution of a step gives something new, so a second one can't pass for the first.
"""

import asyncio
import contextlib
import time

from supervisord_lite.runtime import AsyncContext, Retry, RunFailed
from supervisord_lite.runtime.errors import Parked
from supervisord_lite.runtime.wakers import run_now

from .notes import noise, note

_PAUSE = 0.015  # seconds


class Performer:
    def __init__(self, ctx, pulse):
        self._ctx = ctx
        self._pulse = pulse
        self._is_async = isinstance(ctx, AsyncContext)

    async def follow(self, message, change_state):
        ctx, plan = self._ctx, message["plan"]
        first = (ctx.progress or 0) if message["checkpoints"] else 0
        for done, call in enumerate(plan[first:], first + 1):
            await self._make(call)
            if message["checkpoints"]:
                change_state(call["name"])
                ctx.checkpoint(done)

    async def _make(self, call):
        match call["do"]:
            case "emit":
                self._ctx.emit([call["name"], 0, 0])
            case "retry":
                self._retry(call)
            case "together":
                await self._together(call)
            case _:
                note(self._ctx, call["name"], "called")
                try:
                    outcome = await self._outcome(call)
                except Parked:
                    note(self._ctx, call["name"], "parked")
                    raise
                note(self._ctx, call["name"], "returned", outcome)
        self._pulse("step")

    async def _together(self, call):
        if not self._is_async:
            for one in call["calls"]:
                await self._make(one)
        elif call["task_group"]:
            async with asyncio.TaskGroup() as group:
                for one in call["calls"]:
                    group.create_task(self._make(one))
        else:
            await asyncio.gather(*map(self._make, call["calls"]))

    async def _outcome(self, call):
        try:
            outcome = self._start(call)
            outcome = await outcome if self._is_async else outcome
        except TimeoutError:
            return "timeout"
        except RunFailed as error:
            return _failure(error)
        if call["do"] == "map":
            return [_failure(one) if isinstance(one, RunFailed) else one for one in outcome]
        return outcome

    def _start(self, call):
        ctx, name = self._ctx, call["name"]
        if call["do"] == "step":
            return ctx.step(name, self._function(call), call)
        self._send(call, None)  # it is delivered as the wait begins
        match call["do"]:
            case "sleep":
                return ctx.sleep(name, call["seconds"])
            case "wait":
                return ctx.wait(name, call["seconds"])
            case "ask":
                return ctx.ask(name, call["worker"], *call["messages"], call["session"])
            case _:
                return ctx.map(name, call["worker"], call["messages"], call["return_exceptions"])

    def _function(self, call):
        if not self._is_async:
            return self._stream_blocking if call["events"] else self._compute_blocking
        if call["blocking"]:  # a cancel can't stop its thread, so that gives no signs of life
            return Performer(self._ctx.blocking, lambda sign: None)._function(call)
        return self._stream if call["events"] else self._compute

    async def _compute(self, call):
        await self._begin_step(call)
        await self._pause()
        return self._end_step(call, noise())

    async def _stream(self, call):
        await self._begin_step(call)
        tokens = self._ctx.resume() if call["resume"] else []
        for number in range(len(tokens), call["events"]):
            tokens.append([call["name"], number, noise()])
            yield tokens[-1]
            await self._pause()
        self._end_step(call, tokens)

    def _compute_blocking(self, call):
        return run_now(self._compute(call))

    def _stream_blocking(self, call):
        stream = self._stream(call)
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield run_now(anext(stream))

    async def _begin_step(self, call):
        note(self._ctx, call["name"], "executing")
        for inner in call.get("calls", ()):
            await self._make(inner)

    def _end_step(self, call, result):
        self._send(call, result)
        self._retry(call)
        note(self._ctx, call["name"], "produced", result)
        return result

    def _send(self, call, result):
        if letter := call.get("letter"):
            worker, session = letter["to"].split("/")
            message = {"tag": f"{call['name']}:letter", "kind": "tally", "of": call["name"]}
            message["result"] = result
            self._ctx.send(worker, session, message, delay=letter["delay"], key=call.get("key"))
        elif "key" in call:
            self._ctx.unsend(call["key"])

    def _retry(self, call):
        if "retry" in call and self._ctx.attempt <= 2:
            raise Retry(call["retry"])

    async def _pause(self):
        if self._is_async:
            await asyncio.sleep(_PAUSE)
        else:
            time.sleep(_PAUSE)
        self._pulse("step")


def is_a_pause(error):
    """A task group may have wrapped it."""
    return BaseExceptionGroup("", [error]).subgroup((Parked, Retry)) is not None


def _failure(error):
    return {"failed": error.run}
