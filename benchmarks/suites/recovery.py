"""From kill -9 until the work goes on."""

import asyncio
import contextlib
import functools
import os
import re
import signal
import statistics
import time

import client
import stage
from figures import benchmark, cost

from harness import wait_for

UNLIMITED = 'restart = { max_restarts = "unlimited", backoff.initial = 0 }'
NO_MODEL = {"OPENAI_API_KEY": "unused", "OPENAI_BASE_URL": "http://127.0.0.1:1"}  # none is asked


@contextlib.contextmanager
def announcements():
    """Gives a pipe for a process to write its pid to, and a function that times its return."""
    with stage.folder() as path:
        os.mkfifo(path / "pids")
        pids = os.open(path / "pids", os.O_RDWR)

        def come_back(kills, settle):
            times, pid = [], int(os.read(pids, 100))
            for _ in range(kills):
                time.sleep(settle)
                began = time.perf_counter()
                os.kill(pid, signal.SIGKILL)
                pid = int(os.read(pids, 100))
                times.append((time.perf_counter() - began) * 1000)
            return statistics.median(times)

        yield path / "pids", come_back
        os.close(pids)


@contextlib.contextmanager
def announcing_program():
    with announcements() as (pipe, come_back):
        yield f"sh -c 'echo $$ > {pipe} && exec sleep 3600'", come_back


@functools.cache
def supervisord_restart():
    with announcing_program() as (command, come_back), stage.supervisord({"one": command}):
        return come_back(5, settle=2.5)  # past its `startsecs`


async def kill_to_next_event(node, events, kills, recovered):
    pids, times = asyncio.Queue(), []
    stream = (await client.connect(node.port)).request(client.fresh("w"), {"n": events})

    def look(chunk):
        if found := re.search(rb"event: pid\ndata: (\d+)", chunk[-100:]):
            pids.put_nowait(int(found[1]))

    stream.on_chunk = look
    pid = await pids.get()
    for _ in range(kills):
        wait_for(recovered)
        await asyncio.sleep(0.1)
        began = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        pid = await pids.get()
        times.append((time.perf_counter() - began) * 1000)
    stream.transport.close()
    assert re.findall(rb"id: (\d+)", stream.body) == [b"%d" % i for i in range(events + kills + 1)]
    return statistics.median(times)


def worker_restart(events, *keys, kills=21, handler="Victim", until=""):
    """It begins once `until` is in the node's log."""
    with stage.ours(stage.worker("w", handler, UNLIMITED, *keys), env=NO_MODEL) as node:
        wait_for(lambda: until in node.log)

        def recovered():
            return all(row["state"] == "running" for row in node.rows().values())

        return client.run(kill_to_next_event(node, events, kills, recovered))


@benchmark
def worker_kill():
    short, long = worker_restart(10), worker_restart(1_000_000)
    yield cost(
        "kill to next event", "ms", short, "supervisord's restart", supervisord_restart(), 50
    )
    yield cost("kill to next event, after 1,000,000 events", "ms", long, "after 10", short)
    spare = worker_restart(10, "spares = 1", "options.load = 3", kills=5)
    yield cost("kill to next event, 3 s to load, one spare", "ms", spare, "no load", short, 0.5)


@benchmark
def langgraph_kill():
    work = "kill to next event, for a handler that imports LangGraph, with no spare"
    for handler, kind, keys in [
        ("graph_work:victim", "`preload`", ['preload = ["langgraph"]']),
        ("graph_work:DurableVictim", "a `durable` agent, no setting", []),
    ]:
        plain = worker_restart(10, "preload = []", kills=3, handler=handler)
        ours = worker_restart(10, *keys, handler=handler, until="libraries preloaded")
        yield cost(f"{work}: {kind}", "ms", ours, "`preload = []`", plain, plain / 100)


@benchmark
def program_kill():
    with (
        announcing_program() as (command, come_back),
        stage.ours(f'[program.one]\ncommand = "{command}"\n{UNLIMITED}'),
    ):
        ours = come_back(21, settle=0.1)
    yield cost("a killed program is back", "ms", ours, "supervisord", supervisord_restart(), 200)
