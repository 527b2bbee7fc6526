"""A token stream that can be told to crash, and a counter."""

import ctypes
import os
import signal
import time

from supervisord_lite.runtime import Fail

CRASHES = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(1),
    "raise": lambda: 1 / 0,
}


def reply(ctx, message):
    """Takes {"tokens": 20, "delay": 0.05, "crash_at": N, "how": "kill", "always": false}."""
    message = message if isinstance(message, dict) else {}
    tokens, crash = message.get("tokens", 20), CRASHES.get(message.get("how", "kill"))
    if crash is None:
        raise Fail(f"how must be one of {', '.join(CRASHES)}")

    said = ctx.resume()  # what clients already have; [] on the first attempt
    for i in range(len(said), tokens):
        if i == message.get("crash_at") and (ctx.attempt == 1 or message.get("always")):
            crash()
        time.sleep(message.get("delay", 0.05))
        yield f"tok-{i}"
    return f"generated {tokens} tokens"


def count(ctx, message):
    """Takes {"by": 1}. The state commits with the run's end, exactly once."""
    ctx.state["n"] = ctx.state.get("n", 0) + (message or {}).get("by", 1)
    return ctx.state["n"]
