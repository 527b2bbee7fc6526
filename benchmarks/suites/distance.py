"""A node whose PostgreSQL is 5 ms away, and one with many idle readers."""

import asyncio
import contextlib
import statistics
import sys
import time
from urllib.parse import urlsplit

import client
import psutil
import stage
from figures import Figure, benchmark, cost
from suites.requests import counting
from suites.streams import SYNC

from harness import free_port, wait_for

READERS = 10_000


@contextlib.contextmanager
def far_away(config):
    with stage.postgres() as server, stage.folder() as path:
        settings, port = server.settings(), free_port()
        real_port = urlsplit(server.url).port
        with stage.process(
            sys.executable, stage.SIDES / "distance.py", port, real_port, 0.005, cwd=path
        ):
            wait_for(lambda: stage.listening(port))
            settings["store"] = settings["store"].replace(f":{real_port}", f":{port}")
            with stage.ours(config, **settings) as node:
                yield node


async def share_of_time_busy(port, runs, seconds):
    """Of one process, with all its runs waiting for it."""
    job, began = {"n": 1, "pause": seconds}, time.perf_counter()
    answers = await asyncio.gather(
        *(client.fetch(port, client.fresh("sync"), job) for _ in range(runs))
    )
    for answer in answers:
        answer.check(job)
    return runs * seconds / (time.perf_counter() - began) * 100


@benchmark
def distant_store():
    with far_away(SYNC + "concurrency = 1\n" + stage.worker("count", "count")) as node:
        job = {"n": 100, "kind": "stamp", "pause": 0.05}
        delays = client.run(client.fetch(node.port, client.fresh("sync"), job)).delays(job["n"])
        call = 1000 / counting(node.port)(1, 100)
        busy = client.run(share_of_time_busy(node.port, 100, 0.05))
    work = "with 5 ms to PostgreSQL"
    yield cost(f"{work}, a token", "ms", statistics.median(delays), "the limit", 12, 1)
    yield cost(f"{work}, a call", "ms", call, "the limit", 22, 1)
    yield Figure(f"{work}, a process with 50 ms runs is busy", "%", busy, "the least", 90, 1)


async def idle_cpu(node, server, count):
    readers = []
    for _ in range(count // 100):
        some = [await client.connect(node.port) for _ in range(100)]
        readers += [one.request(f"{client.fresh('sync')}/events?follow=1") for one in some]
        await asyncio.gather(*(one.began.wait() for one in some))
    family = [psutil.Process(node.process.pid), *stage.family(server.pid)]

    def used():
        return sum(sum(one.cpu_times()[:2]) for one in family)

    before = used()
    await asyncio.sleep(30)  # two rounds of keep-alives
    assert not any(reader.ended.is_set() for reader in readers)
    return (used() - before) / 30 * 100


@benchmark
def idle_readers():
    with stage.postgres() as server, stage.ours(SYNC, **server.settings()) as node:
        alone, used = (client.run(idle_cpu(node, server, count)) for count in (0, READERS))
    work = "idle readers on PostgreSQL, CPU of the node and the server"
    yield cost(f"{READERS:,} {work}", "% of a core", used, "the limit", 2, 1)
    yield Figure(f"no {work}", "% of a core", alone)
