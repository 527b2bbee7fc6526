"""Handlers for the tests. They run in the node's folder, and wait at gates that are files in it."""

import asyncio
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

CRASHES = {
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
    "segfault": lambda: ctypes.string_at(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def wait_at(gate):
    while not Path(gate).exists():
        time.sleep(0.005)


async def wait_at_async(gate):
    while not Path(gate).exists():
        await asyncio.sleep(0.005)


def note(name, text):
    with Path(name).open("a") as file:
        file.write(f"{text}\n")


def echo(ctx, message):
    return message


def pid(ctx, message):
    return os.getpid()


def count(ctx, message):
    """Takes {"by": 1, "gate": None}."""
    message = message or {}
    if gate := message.get("gate"):
        note(f"at-{gate}", os.getpid())
        wait_at(gate)
    ctx.state["n"] = ctx.state.get("n", 0) + message.get("by", 1)
    return ctx.state["n"]


def _before_token(ctx, message, i):
    """Crashes if it is told to. Returns a gate to wait at, if any."""
    if i == message.get("crash_at") and (ctx.attempt == 1 or message.get("always")):
        note("crashes", ctx.attempt)
        CRASHES[message.get("how", "kill")]()
    if i == message.get("pause_at"):
        note(f"at-{message.get('gate', 'gate')}", os.getpid())
        return message.get("gate", "gate")
    return None


def chat(ctx, message):
    """Takes {"n": 20, "crash_at", "how": "kill", "always", "pause_at", "gate": "gate", "delay"}.

    At token `pause_at` it writes its pid to the file at-GATE, and waits for the file GATE.
    """
    message = message or {}
    for i in range(len(ctx.resume()), message.get("n", 20)):
        if gate := _before_token(ctx, message, i):
            wait_at(gate)
        if "delay" in message:
            time.sleep(message["delay"])
        yield f"tok-{i}"
    return f"generated {message.get('n', 20)} tokens"


async def chat_async(ctx, message):
    """As chat."""
    message = message or {}
    for i in range(len(ctx.resume()), message.get("n", 20)):
        if gate := _before_token(ctx, message, i):
            await wait_at_async(gate)
        if "delay" in message:
            await asyncio.sleep(message["delay"])
        yield f"tok-{i}"
    ctx.result = f"generated {message.get('n', 20)} tokens"


def each(ctx, message):
    yield from message
