"""Handlers for tests of several nodes. They wait at gates in the folder above the node's own."""

import fcntl
import os
import random
import secrets
import select
from pathlib import Path

from basics import note

from supervisord_lite.runtime import Fail


def _pause(seconds):
    select.select([], [], [], seconds)  # libfaketime breaks time.sleep


def dice(ctx, message):
    """Rolls until the gate opens, and returns all its rolls. No attempt could repeat another's."""
    with Path(f"../lock-{ctx.session}").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Fail("an earlier attempt is still alive") from None
        rolls = ctx.resume()
        while not Path("../gate").exists():
            rolls.append({"roll": secrets.token_hex(4), "on": Path.cwd().name, "pid": os.getpid()})
            yield rolls[-1]
            _pause(0.01)
    return rolls


def flood(ctx, message):
    while True:
        yield "x" * 100


def report(ctx, message):
    yield "begun"
    note("../waiting", ctx.run)
    while not Path("../gate").exists():
        _pause(0.005)
    ctx.attach(random.Random(message).randbytes(1_400_000), "report.bin")
    return "ended"
