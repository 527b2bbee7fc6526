"""Handlers that crash, checkpoint and send in ways that the rules for runs must get right."""

import asyncio
import os
import uuid

from basics import CRASHES, note, wait_at

PROGRESS = {
    "a fresh id": lambda old: str(uuid.uuid4()),
    "a fresh id in a dict": lambda old: {"request": str(uuid.uuid4())},
    "a number": lambda old: (old or 0) + 1,
    "a number in a dict": lambda old: {"page": (old or {"page": 0})["page"] + 1},
    "a longer list": lambda old: [*(old or []), str(uuid.uuid4())],
}


def checkpoints_and_crashes(ctx, message):
    """Takes {"progress", "how": "raise", "times": 1, "until": never}."""
    for _ in range(message.get("times", 1)):
        ctx.checkpoint(PROGRESS[message["progress"]](ctx.progress))
    if ctx.attempt != message.get("until"):
        CRASHES[message.get("how", "raise")]()


def gets_on(ctx, way):
    """Logs one more event in each attempt, and is then killed, until there are ten."""
    if way == "rewind":
        ctx.rewind()
    for number in range(len(ctx.resume()) if way == "resume" else 0, 10):
        yield number
        if number == ctx.attempt - 1:
            CRASHES["kill"]()


def raises(ctx, text):
    if not os.path.exists("mended"):  # noqa: PTH110
        raise ValueError(text)
    return "mended"


def raises_but_once(ctx, attempt):
    if ctx.attempt == attempt:
        note("stuck", "")
        wait_at("never")
    raise ValueError


def edits_its_history(ctx, message):
    if message == "fill":
        ctx.state["history"] = [{"text": str(n), "meta": {"read": False}} for n in range(200)]
        return
    history = ctx.state["history"]
    for number in range(len(ctx.resume()), 50):
        if number == 20:
            history[-1]["meta"]["read"] = True
        if number == 22 and ctx.attempt == 1 and message == "crash":
            CRASHES["kill"]()
        yield number


def alerts(ctx, message):
    yield "trying"
    try:
        raise ConnectionError
    except ConnectionError:
        ctx.state["alerted"] = True
        if message != "no send":
            ctx.send("n", "alerts", None)
        ctx.checkpoint()
        wait_at("gate")
        if message == "raises again":
            raise


def scatters(ctx, message):
    """Takes {"count", "to": a session, or one each, "size": 0}."""
    for number in range(message["count"]):
        body = [ctx.session, number, "x" * message.get("size", 0)]
        ctx.send("collector", message.get("to") or f"{ctx.session}-{number}", body)


def collects(ctx, message):
    """Counts each sender's messages, and fails if they come out of order."""
    wait_at("collect")
    if message:
        sender, number, _ = message
        ctx.state["disorder"] = ctx.state.get("disorder") or ctx.state.get(sender, 0) != number
        ctx.state[sender] = number + 1
    return None if message else ctx.state


async def idles(ctx, message):
    note("began", ctx.attempt)
    if ctx.attempt == 1:
        await asyncio.sleep(3600)
