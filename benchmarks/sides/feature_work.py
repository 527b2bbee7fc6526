"""Our side: a handler for each feature. Most take a count, and return the sum of what they made."""

import asyncio
import logging
import random

from supervisord_lite.runtime import chat

_WORDS = ["the", "naïve", "注文", "مرحبا", '"quoted"', "back\\slash", "🙂", "line\nbreak", "12.50"]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


async def same(value):
    return value


def steps(ctx, count):
    return sum(ctx.step(f"step-{n}", int, n) for n in range(count))


def large_results(ctx, count):
    text = prose(count)
    assert all(ctx.step(f"step-{n}", str, text) == text for n in range(5))
    return sum(range(count))


def nested_steps(ctx, count):
    def outer(n):
        return ctx.step(f"inner-{n}", int, n)

    return sum(ctx.step(f"outer-{n}", outer, n) for n in range(count))


async def parallel_steps(ctx, count):
    return sum(await asyncio.gather(*(ctx.step(f"step-{n}", same, n) for n in range(count))))


async def streaming_steps(ctx, count):
    async def say(n):
        for word in prose(5, n).split(" "):
            yield word
            await asyncio.sleep(0)

    said = await asyncio.gather(*(ctx.step(f"step-{n}", say, n) for n in range(count)))
    return sum(n for n, words in enumerate(said) if " ".join(words) == prose(5, n))


def sleeps(ctx, count):
    for n in range(count):
        ctx.sleep(f"nap-{n}", 0.001)
    return sum(range(count))


async def parallel_sleeps(ctx, count):
    await asyncio.gather(*(ctx.sleep(f"nap-{n}", (n + 1) / 2000) for n in range(count)))
    return sum(range(count))


def asks(ctx, count):
    return sum(ctx.ask(f"ask-{n}", "echo", n) for n in range(count))


async def parallel_asks(ctx, count):
    return sum(await asyncio.gather(*(ctx.ask(f"ask-{n}", "echo", n) for n in range(count))))


def maps(ctx, count):
    return sum(ctx.map("all", "echo", range(count)))


def timers(ctx, count):
    """Sets each timer, replaces it, and takes it back."""
    for delay in ("1h", "2h"):
        for n in range(count):
            ctx.send("echo", f"{ctx.run}-{n}", n, delay=delay, key=f"timer-{n}")
        ctx.checkpoint(delay)
        ctx.commit()
    for n in range(count):
        ctx.unsend(f"timer-{n}")
    return sum(range(count))


def logs(ctx, count):
    for n in range(count):
        logging.getLogger("shop").warning("order %d: %r", n, _WORDS[n % len(_WORDS)])
    return sum(range(count))


def waits(ctx, count):
    return sum(ctx.wait(f"go-{n}") for n in reversed(range(count)))


async def parallel_waits(ctx, count):
    return sum(await asyncio.gather(*(ctx.wait(f"go-{n}") for n in range(count))))


def echo(ctx, message):
    return message


def talk(ctx, request):
    messages = chat.messages(request)
    yield f"{len(messages)} messages"


class Register:
    """Asked with True, it returns the sessions that it has served, in order."""

    def __init__(self):
        self.served = []

    def __call__(self, ctx, is_question):
        return self.served if is_question else self.served.append(ctx.session)
