"""An agent that asks a person before it acts. Waiting is two runs, so it holds no process."""

import asyncio
import random
from pathlib import Path

from supervisord_lite.runtime import Event, Fail


async def agent(ctx, message):
    """Takes {"task": "..."}, and later {"approve": true} or {"approve": false}."""
    match message:
        case {"task": str(task)}:
            ctx.rewind()  # a hosted model can't go on from mid-answer, so a retry starts afresh
            words = []
            async for word in draft(task):
                words.append(word)
                yield word
            ctx.state["proposal"] = {"id": ctx.run, "text": "".join(words)}
            yield Event(ctx.state["proposal"], name="approval_needed")
            ctx.result = "waiting for approval"
        case {"approve": bool(approved)} if "proposal" in ctx.state:
            proposal = ctx.state.pop("proposal")
            if approved:
                await publish(proposal["text"], key=f"{ctx.run}:publish")
                ctx.send("audit", "published", {"session": ctx.session, **proposal})
            ctx.result = "published" if approved else "dropped"
        case {"approve": bool()}:
            raise Fail("nothing is waiting for approval")
        case _:
            raise Fail('send {"task": "..."} or {"approve": true}')


def audit(ctx, message):
    """Hears of each publication exactly once: a send commits with its sender's state."""
    ctx.state["count"] = ctx.state.get("count", 0) + 1
    return message


async def draft(task):
    """Stands in for a hosted model, which answers differently each time."""
    for word in f"{random.choice(['Note', 'Memo', 'Update'])} on: {task}".split():
        await asyncio.sleep(0.05)
        yield f"{word} "


async def publish(text, key):
    """Stands in for an outside service. A crash can repeat the call, and the key absorbs that."""
    Path("published").mkdir(exist_ok=True)
    Path("published", key.replace(":", "-")).write_text(text)
