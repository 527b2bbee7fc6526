"""An agent that drafts a post, and asks a person before it publishes. Kill it at any point."""

import asyncio
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from supervisord_lite.runtime import AsyncContext, Event


@dataclass
class Task:
    topic: str


async def agent(ctx: AsyncContext, task: Task) -> str:
    """It runs from the top after a crash and after the wait. Finished steps are not repeated."""
    text = "".join(await ctx.step("draft", draft, task.topic))
    ctx.emit(Event({"text": text}, name="approval_needed"))
    try:
        approved = await ctx.wait("approval", timeout="4h")
    except TimeoutError:
        return "nobody answered"
    if approved is not True:
        return "dropped"
    path = await ctx.step("publish", publish, text, key=f"{ctx.first_run}:publish")
    ctx.send("audit", "published", {"session": ctx.session, "path": path})
    return "published"


def audit(ctx, message):
    """Hears of each publication exactly once: a send commits with its sender's result."""
    ctx.state["count"] = ctx.state.get("count", 0) + 1
    return message


async def draft(topic: str) -> AsyncIterator[str]:
    """Stands in for a hosted model, which answers differently each time."""
    for word in f"{random.choice(['Note', 'Memo', 'Update'])} on: {topic}".split():
        await asyncio.sleep(0.05)
        yield f"{word} "


def publish(text: str, key: str) -> str:
    """Stands in for a tool. A crash before its result is stored repeats it, hence the key."""
    path = Path("published", key.replace(":", "-"))
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return str(path)
