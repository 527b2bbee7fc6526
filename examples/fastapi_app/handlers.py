"""These run in worker processes, which never import the application."""

import os
import signal
import time

TOKENS = 20


def count(ctx, by):
    """A session's messages run one at a time, so this needs no lock."""
    ctx.state["count"] = ctx.state.get("count", 0) + by
    return ctx.state["count"]


def chat(ctx, message):
    for i in range(len(ctx.resume()), TOKENS):
        if i == message["crash_at"] and ctx.attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.02)
        yield f"tok-{i}"
    return f"generated {TOKENS} tokens"
