"""Handlers with steps and waits. Each call of a step leaves a line in the file `calls`."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from basics import CRASHES, note, wait_at, wait_at_async

from supervisord_lite.runtime import Fail, Retry, RunFailed


def work(name, gate=None):
    note("calls", name)
    if gate:
        note(f"at-{gate}", os.getpid())
        wait_at(gate)
    return name.upper()


def words(name, count, gate=None):
    for number in range(count):
        yield f"{name}{number}"
    work(name, gate)


def script(ctx, message):
    """Does each [verb, *arguments] of the message, and returns what they gave."""
    results = []
    for verb, *arguments in message:
        match verb, arguments:
            case "step", [name, *rest]:
                results.append(ctx.step(name, work, name, *rest))
            case "speak", [name, *rest]:
                ctx.step(name, words, name, *rest)
            case "large", [name, size]:
                ctx.step(name, lambda size: "x" * size, size)
            case "count", [count]:
                results.append(sum(ctx.step(f"n{n}", int, n) for n in range(count)))
            case "try", [call, *rest]:
                try:
                    results.append(getattr(ctx, call)(*rest))
                except (TimeoutError, RunFailed) as error:
                    results.append(getattr(error, "reason", "timeout"))
            case "wait" | "ask" | "map", _:
                results.append(getattr(ctx, verb)(*arguments))
            case "map all", _:
                ends = ctx.map(*arguments, return_exceptions=True)
                results.append([getattr(end, "message", end) for end in ends])
            case "later", [worker, session, content, delay, key]:
                ctx.send(worker, session, content, delay=delay, key=key)
            case "retry", [after, attempts] if ctx.attempt <= attempts:
                raise Retry(after)
            case "crash", [how, attempts] if ctx.attempt <= attempts:
                CRASHES[how]()
            case "fail unless", [gate] if not Path(gate).exists():
                raise Fail(f"no {gate}")
            case "gate", [gate]:
                work("gate", gate)
            case "sleep" | "emit" | "send" | "unsend" | "checkpoint" | "commit", _:
                getattr(ctx, verb)(*arguments)
    return results


async def side_by_side(ctx, message):
    """One step finishes while the other, which began first, is held at a gate."""

    async def slow():
        yield "slow0"
        await quick_is_done.wait()
        yield "slow1"
        note("at-gate", os.getpid())
        await wait_at_async("gate")

    async def quick():
        await ctx.step("quick", words, "quick", 2)
        quick_is_done.set()

    quick_is_done = asyncio.Event()
    await asyncio.gather(ctx.step("slow", slow), quick())


async def any_of(ctx, names):
    tasks = {asyncio.create_task(ctx.wait(name)): name for name in names}
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    return {tasks[task]: task.result() for task in done}


async def waits_after_a_race(ctx, message):
    """The loser's time comes while the run lingers in its last wait."""
    loser = asyncio.create_task(ctx.sleep("loser", 0.2))
    await ctx.sleep("winner", 0.01)
    loser.cancel()
    return await ctx.wait("go")


async def cancels_a_finished_step(ctx, message):
    async def work_and_be_cancelled():
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        return work("a")

    await asyncio.wait([asyncio.create_task(ctx.step("a", work_and_be_cancelled))])
    return await ctx.step("a", work, "again")


async def never_parks(ctx, message):
    """One of its tasks is always at work."""
    waiting = asyncio.create_task(ctx.wait("go"))
    await ctx.step("beside", int)  # by when this is stored, so is the wait
    note("waiting", 1)
    while not waiting.done():
        await asyncio.sleep(0.01)
    return waiting.result()


async def squares(ctx, message):
    """Maps a list on its own worker, whose jobs are the numbers."""
    if isinstance(message, int):
        if message == 5000:
            note("half", 1)
        return message * message
    return await ctx.map("all", "w", range(message["count"]))


def collects(ctx, message):
    ctx.state.setdefault("got", []).append(message)
    return ctx.state["got"]


@dataclass
class Order:
    count: int


class Managed:
    async def __aenter__(self):
        self.loop = asyncio.get_running_loop()
        note("life", "entered")

    async def __aexit__(self, *_):
        note("life", "left")

    async def __call__(self, ctx, order: Order):
        return Order(order.count + (self.loop is asyncio.get_running_loop()))
