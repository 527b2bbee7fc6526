"""Handlers for the tests of sessions."""

import asyncio
import multiprocessing
import os
import random
import sys
import threading
import time

from basics import CRASHES, note, wait_at, wait_at_async

from supervisord_lite.runtime import Event, Fail


def steps(ctx, message):
    """Does each [verb, *arguments] of the message, and returns the state."""
    for verb, *arguments in message:
        match verb, arguments:
            case "yield", [value]:
                yield value
            case "random", []:
                yield random.random()
            case "add", [key]:
                ctx.state[key] = ctx.state.get(key, 0) + 1
            case "checkpoint", []:
                ctx.checkpoint()
            case "rewind", []:
                ctx.rewind()
            case "send", [worker, session, content]:
                ctx.send(worker, session, content)
            case "attach", [path]:
                ctx.attach(path, os.fspath(path))
            case "crash", [how, attempts]:
                if ctx.attempt <= attempts:
                    CRASHES[how]()
            case "wait", [gate]:
                note(f"at-{gate}", os.getpid())
                wait_at(gate)
            case "note", [name]:
                note(name, ctx.run)
            case "note_state", []:
                note("states", ctx.state)
            case "print", [text]:
                print(text)
            case "fail", [why]:
                raise Fail(why)
    return ctx.state


def pages(ctx, message):
    """Crashes once on each page, or on page `stuck_at` until the file `mended` is there."""
    for page in range(ctx.progress or 0, message["pages"]):
        if page == message.get("stuck_at") and not os.path.exists("mended"):  # noqa: PTH110
            raise RuntimeError("stuck")
        if message.get("crash") and ctx.attempt <= page:
            CRASHES["kill"]()
        ctx.state["pages"] = ctx.state.get("pages", 0) + 1
        yield Event(page, name="page", checkpoint=page + 1)


def flood(ctx, message):
    try:
        while True:
            yield "x" * 100
    finally:
        ctx.state["cleaned_up"] = True
        ctx.checkpoint()


async def flood_async(ctx, message):
    if message is not None:
        yield message
        return
    try:
        while True:
            yield "x" * 100
    finally:
        await asyncio.sleep(0)
        ctx.state["cleaned_up"] = True
        ctx.checkpoint()


def polls(ctx, message):
    yield "polling"
    while not ctx.cancelled:
        time.sleep(0.005)


async def sleeps(ctx, message):
    yield "sleeping"
    await asyncio.sleep(3600)


async def crowd(ctx, message):
    """All wait in one process, and then the one with {"poison": how} crashes, each time."""
    said = ctx.resume()
    if not said:
        note("arrived", ctx.session)
        yield 0
    await wait_at_async("gate")
    for i in range(len(said) or 1, 5):
        if i == 2 and "poison" in message:
            CRASHES[message["poison"]]()
        await asyncio.sleep(0.01)
        yield i


def traced(ctx, message):
    """Notes each event as it is about to be yielded."""
    for i in range(message["n"]):
        note(f"made-{ctx.session}", i)
        yield "x" * message["size"] if "size" in message else i


async def traced_async(ctx, message):
    for item in traced(ctx, message):
        yield item


def grows(ctx, message):
    ctx.state.setdefault("blob", b"\xff" * message)
    ctx.state[1] = ctx.state.get(1, 0) + 1
    return [len(ctx.state["blob"]), ctx.state[1]]


def goes_in_circles(ctx, message):
    ctx.checkpoint("fetching")
    ctx.checkpoint("parsing")
    raise ValueError


def saves_on_the_way_out(ctx, message):
    said = ctx.resume()
    try:
        for i in range(len(said), 4):
            if i == ctx.attempt:
                raise ValueError
            said.append(i)
            yield i
    finally:
        ctx.state["history"] = [*ctx.state.get("history", []), said]
        ctx.checkpoint()


def saves_twice_on_the_way_out(ctx, message):
    try:
        yield from saves_on_the_way_out(ctx, message)
    finally:
        ctx.checkpoint()


def exits_with_a_thread(ctx, message):
    if ctx.attempt == 1:
        threading.Thread(target=threading.Event().wait, daemon=False).start()
        sys.exit(4)
    multiprocessing.set_start_method("spawn")


async def forks(ctx, message):
    if not (child := os.fork()):
        try:
            ctx.heartbeat()
        except RuntimeError:
            sys.exit(7)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def long_tail(ctx, way):
    """Logs 10 MB, and dies once."""
    done = len(ctx.resume()) if way == "resume" else 0
    if way == "rewind":
        ctx.rewind()
    for i in range(done, 1 if way == "rewind" and ctx.attempt > 1 else 1000):
        yield f"{i:x<10000}"
    if ctx.attempt == 1:
        CRASHES["kill"]()
