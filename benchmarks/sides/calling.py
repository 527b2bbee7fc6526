"""Times calls of a counter, the same way for every side. `counter()` makes a fresh one."""

import asyncio
import statistics
import time


async def one_at_a_time(counter, count):
    async def calls(bump):
        return [await bump() for _ in range(count)]

    return await _rate(counter, calls, count)


async def pipelined(counter, count):
    async def calls(bump):
        results = []
        for _ in range(count // 1000):
            results += await asyncio.gather(*(bump() for _ in range(1000)))
        return sorted(results)

    return await _rate(counter, calls, count)


async def _rate(counter, calls, count):
    rates = []
    for _ in range(3):
        bump = await counter()
        began = time.perf_counter()
        results = await calls(bump)
        rates.append(count / (time.perf_counter() - began))
        assert results == list(range(1, count + 1))
    return statistics.median(rates)
