"""A run parks when all its branches wait, however they are joined, and not while one works."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from supervisord_lite.runtime.testing import run


async def gathered(ctx):
    await asyncio.gather(ctx.wait("a"), ctx.wait("b"))


async def in_a_group(ctx):
    async with asyncio.TaskGroup() as group:
        for name in "ab":
            group.create_task(ctx.wait(name))


async def first_of(ctx):
    tasks = [asyncio.create_task(ctx.wait(name)) for name in "ab"]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


async def one_by_one(ctx):
    for task in [asyncio.create_task(ctx.wait(name)) for name in "ab"]:
        await task


async def as_completed(ctx):
    async for task in asyncio.as_completed([ctx.wait(name) for name in "ab"]):
        await task


async def through_a_queue(ctx):
    queue = asyncio.Queue()

    async def produce(name):
        await queue.put(await ctx.wait(name))

    async def consume():
        while True:
            yield await queue.get()

    tasks = [asyncio.create_task(produce(name)) for name in "ab"]
    async for _ in consume():
        return tasks
    return None


@pytest.mark.parametrize(
    "join", [gathered, in_a_group, first_of, one_by_one, as_completed, through_a_queue]
)
def test_tasks_that_all_wait_are_parked(join):
    async def handler(ctx, message):
        await join(ctx)

    outcome = run(handler)
    assert (outcome.status, sorted(outcome.waiting_for)) == ("parked", ["a", "b"])
    assert run(handler, signals={"a": 1, "b": 2}).status == "done"


def test_threads_that_all_wait_are_parked():
    def handler(ctx, message):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(ctx.wait, "ab"))

    assert run(handler).status == "parked"
    assert run(handler, signals={"a": 1, "b": 2}).result == [1, 2]


def test_any_branch_wakes_it():
    async def handler(ctx, message):
        tasks = [asyncio.create_task(one) for one in (ctx.wait("never"), ctx.sleep("nap", 5))]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return tasks[1] in done

    assert run(handler).result is True


@pytest.mark.parametrize("in_a_step", [False, True])
def test_a_branch_that_works_is_not_cut_off(in_a_step):
    finished = []

    async def work():
        await asyncio.to_thread(time.sleep, 0.03)
        finished.append(True)

    async def handler(ctx, message):
        await asyncio.gather(ctx.wait("never"), ctx.step("work", work) if in_a_step else work())

    assert (run(handler).status, finished) == ("parked", [True])


def test_a_run_with_a_branch_that_never_rests_still_gets_its_signal():
    async def handler(ctx, message):
        ticking = asyncio.create_task(asyncio.sleep(3600))
        try:
            return await ctx.wait("go")
        finally:
            ticking.cancel()

    assert run(handler, signals={"go": 1}).result == 1


@pytest.fixture(params=[asyncio, uvloop], ids=["asyncio", "uvloop"])
def loop(request, monkeypatch):
    """They differ in whether a timer that is due comes before the callbacks that are ready."""
    monkeypatch.setattr(asyncio.events, "new_event_loop", request.param.new_event_loop)


@pytest.mark.parametrize("depth", range(1, 6))
@pytest.mark.parametrize("stall", [0, 0.02], ids=["at once", "while the loop stalls"])
@pytest.mark.parametrize("has_sibling", [False, True], ids=["alone", "beside a shorter branch"])
def test_parking_reaches_every_level_of_branches_and_is_no_cancel(depth, stall, has_sibling, loop):
    seen = []

    async def branch(ctx, level):
        try:
            await (asyncio.gather(branch(ctx, level - 1)) if level else ctx.wait("deep"))
        except BaseException as error:
            seen.append(type(error).__name__)
            time.sleep(stall)
            raise

    async def handler(ctx, message):
        siblings = [ctx.wait("shallow")] if has_sibling else []
        try:
            await asyncio.gather(branch(ctx, depth - 1), *siblings)
        except BaseException as error:
            seen.append(type(error).__name__)
            raise

    assert run(handler).status == "parked"
    assert seen == ["Parked"] * (depth + 1)
