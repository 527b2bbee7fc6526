"""The same shop's agents in each framework. Their tools note each call in the file `calls`."""

import asyncio
import time
from pathlib import Path

from pydantic import BaseModel

from supervisord_lite.runtime import Fail, Retry
from supervisord_lite.runtime.agents import context, idempotency_key

PROMPT = "You run a shop."
OPTIONS = {"deps": lambda ctx, message: f"user of {ctx.session}", "no_step": ["consult", "order"]}


class Receipt(BaseModel):
    cents: int


def note(line):
    with Path("calls").open("a") as file:
        print(line, file=file)


async def look_up(item: str) -> str:
    """Finds an item. It never returns if the file `stall-ITEM` is there, which it takes away."""
    stall = Path(f"stall-{item}")
    stalls = stall.exists()
    stall.unlink(missing_ok=True)
    note(f"look_up {item}")
    if stalls:
        await asyncio.Event().wait()
    return f"{item} is in stock"


def pay(cents: int) -> str:
    """Pays."""
    note(f"pay {cents}")
    return f"paid {cents}"


def key() -> str:
    """Gives its idempotency key."""
    return idempotency_key()


async def consult(question: str) -> str:
    """Asks a person."""
    await context().step("notify", note, f"consult {question}")
    return await context().wait("advice")


async def order(item: str) -> str:
    """Asks another worker."""
    return await context().ask(f"order-{item}", "supplier", item)


def supplier(ctx, item):
    note(f"supply {item}")
    return f"{item} is on its way"


def count() -> str:
    """Blocks its thread until the file `counted` is there."""
    note("count")
    while not Path("counted").exists():
        time.sleep(0.01)
    return "counted"


async def give_up(how: str) -> str:
    """Ends the run, or puts it off once."""
    if how == "fail":
        raise Fail("the shop is closed")
    if context().attempt == 1:
        raise Retry(after=0.01)
    return "open again"


def deployed(old, new):
    """Acts as if `new` had been deployed once the file `deployed` is there."""

    async def handler(ctx, message):
        return await (new if Path("deployed").exists() else old)(ctx, message)

    return handler


def by_session(default, **others):
    """A session's name picks the handler, so that one process serves all of them."""

    async def handler(ctx, message):
        return await others.get(ctx.session, default)(ctx, message)

    return handler


TOOLS = [look_up, key, consult, order, count, give_up]
