"""Large things, through each interface on each store, at one size and at ten times that."""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import multiprocessing
import os
import statistics
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import client
import pytest
import stage
from figures import benchmark, cost, median_of, timed
from interfaces import INTERFACES
from payloads import maker
from suites.streams import SYNC, median_delay

from harness import wait_for
from harness.node import TOKEN
from supervisord_lite.supervisor import AsyncClient, Client

CONFIG = SYNC + stage.worker("w", "stream")
LIMITS = '[supervisor.limits]\nstate = "200MB"\nartifact = "6GB"\nwaiting_messages = 200000\n'
WORST = "another stream's worst delay"


@contextlib.contextmanager
def node_on(store, config):
    with contextlib.ExitStack() as stack:
        settings = stack.enter_context(stage.postgres()).settings() if store != "SQLite" else {}
        node = stack.enter_context(stage.ours(config + LIMITS, start=False, **settings))
        node.client = stack.enter_context(Client(node.url, TOKEN))
        node.http.timeout = None
        yield node.start()


def scaled(function):
    """`function(launch, factor)` yields names and milliseconds. The advantage is their growth."""

    @functools.wraps(function)
    def figures():
        for store in ("SQLite", "PostgreSQL"):
            once, tenfold = (dict(function(functools.partial(node_on, store), f)) for f in (1, 10))
            for work, took in once.items():
                yield cost(f"{work} ({store})", "ms", took, "ten times the size", tenfold[work])

    return benchmark(figures)


def expected(job):
    return [*map(maker(job), range(job["n"])), None]


def stream_time(node, send, job):
    took, values = timed(send, node, client.fresh("w").removeprefix("/sessions/"), job)
    assert list(values) == expected(job)
    return took


def worst_delay(node, action):
    """The longest that a token of another stream is held up while the action goes on."""
    processes = multiprocessing.get_context("fork")  # a thread would wait for this one's GIL
    over, worst = processes.Event(), processes.Value("d")

    def watch():
        job = {"n": 20, "kind": "stamp", "pause": 0.005}
        while not over.is_set():
            answer = client.run(client.fetch(node.port, "/sessions/sync/watch", job))
            worst.value = max(worst.value, *answer.delays(20))

    (watcher := processes.Process(target=watch)).start()
    try:
        action()
    finally:
        over.set()
        watcher.join()
    assert watcher.exitcode == 0
    return worst.value


@scaled
def long_streams(launch, factor):
    with launch(CONFIG) as node:
        for interface, send in INTERFACES.items():
            once = functools.partial(stream_time, node, send, {"n": 200_000 * factor})
            yield f"200,000 tokens, {interface}", median_of(3, once)


@scaled
def large_events(launch, factor):
    job = {"n": 20, "kind": "large", "size": 2**20 * factor}
    with launch(CONFIG) as node:
        for interface, send in INTERFACES.items():
            once = functools.partial(stream_time, node, send, job)
            yield f"20 events of 1 MiB, {interface}", median_of(3, once)
        yield f"1 MiB events, {WORST}", worst_delay(node, lambda: node.ask("w/large", job))


@scaled
def large_state(launch, factor):
    with launch(SYNC + stage.worker("state", "large_state")) as node:
        counts = itertools.count(node.ask("state/s", 10 * 2**20 * factor) + 1)

        def change(send):
            took, values = timed(send, node, "state/s", 0)
            assert list(values) == [next(counts)]
            return took

        for interface, send in INTERFACES.items():
            took = median_of(5, functools.partial(change, send))
            yield f"a change to a 10 MiB state, {interface}", took
        yield f"a 10 MiB state, {WORST}", worst_delay(node, lambda: node.ask("state/s", 0))


@scaled
def large_artifact(launch, factor):
    with stage.folder() as folder:
        path, digest = folder / "file", hashlib.sha256()
        with path.open("wb") as file:
            for _ in range(500 * factor):
                digest.update(piece := os.urandom(10**6))
                file.write(piece)
            os.fsync(file)

        def download(node, url):
            received = hashlib.sha256()
            with node.http.stream("GET", url) as response:
                for chunk in response.iter_raw():
                    received.update(chunk)
            assert received.digest() == digest.digest()

        config = SYNC + stage.worker("attach", "attach")
        for interface, send in INTERFACES.items():
            with launch(config) as node:
                took, [facts, _] = timed(send, node, "attach/s", str(path))
                assert facts["sha256"] == digest.hexdigest()
                yield f"storing a 500 MB artifact, {interface}", took
                if interface == "HTTP":
                    yield "downloading it, HTTP", timed(download, node, facts["url"])[0]
        with launch(config) as node:
            held = worst_delay(node, lambda: node.ask("attach/s", str(path)))
            yield f"a 500 MB artifact, {WORST}", held


async def post_many(node, worker, count, message):
    numbers = iter(range(count))

    async def sender():
        connection = await client.connect(node.port)
        for _ in numbers:
            await connection.request(client.fresh(worker), message, accept="*/*").ended.wait()
            assert connection.status == 202
        connection.transport.close()

    await asyncio.gather(*(sender() for _ in range(50)))


async def send_many(node, worker, count, message):
    numbers = iter(range(count))

    async def sender(remote):
        for _ in numbers:
            await remote.session(*client.fresh(worker).split("/")[2:]).send(message)

    async with AsyncClient(node.url, TOKEN) as remote:
        await asyncio.gather(*(sender(remote) for _ in range(50)))


@scaled
def waiting_runs(launch, factor):
    runs = 10_000 * factor
    for interface, send in INTERFACES.items():
        with launch(stage.worker("count", "count", "autostart = false")) as node:
            accept = send_many if interface == "Python" else post_many
            accepting, _ = timed(client.run, accept(node, "count", runs, 0))
            if interface == "command line":  # which would take a process for each run
                yield "`status` beside 10,000 runs, command line", timed(node.cli, "status")[0]
            else:
                yield f"accepting 10,000 runs, {interface}", accepting
            starting, _ = timed(node.cli, "start", "count")
            took, values = timed(send, node, "count/last", 0)
            assert (list(values), node.rows()["/count"]["handled"]) == ([1], runs + 1)
            yield f"a run behind 10,000 that wait, {interface}", starting + took


@scaled
def wide_sends(launch, factor):
    count = 9000 * factor
    config = (
        SYNC + stage.worker("w", "scatter") + stage.worker("sink", "count", "autostart = false")
    )
    with launch(config) as node:

        def scatter(so_far):
            node.ask("w/s", count)
            last = f'supervisord_lite_mailbox_depth{{worker="sink"}} {so_far + count}.0'
            wait_for(lambda: last in node.http.get("/metrics").text, 300, longest_pause=0.5)

        yield "delivering 9,000 sends to as many sessions", timed(scatter, 0)[0]
        yield f"9,000 sends, {WORST}", worst_delay(node, lambda: scatter(count))


@scaled
def many_processes(launch, factor):
    count, job = 64 * factor, {"n": 5000}
    with launch(stage.worker("w", "stream", f"processes = {count}", "autostart = false")) as node:
        yield "starting 64 processes", timed(node.cli, "start", "w")[0]
        assert [row["state"] for row in node.rows().values()].count("running") == count + 2
        for interface in ("HTTP", "Python"):
            send = functools.partial(INTERFACES[interface], node, message=job)
            with ThreadPoolExecutor(64) as threads:
                began = time.perf_counter()
                streams = list(threads.map(send, (f"w/{interface}{n}" for n in range(count))))
                took = (time.perf_counter() - began) * 1000
            assert all(list(values) == expected(job) for values in streams)
            yield f"5,000 tokens for each of 64 processes, {interface}", took
        took = stream_time(node, INTERFACES["command line"], job)
        yield "5,000 tokens from one of 64 processes, command line", took
        yield "`status` of 64 processes, command line", timed(node.cli, "status")[0]
        took, status = timed(node.stop)
        assert status == 0
        yield "stopping 64 processes", took


@scaled
def retention_sweep(launch, factor):
    with launch(CONFIG + stage.worker("old", "stream")) as node:
        node.ask("old/large", {"n": 3000 * factor, "kind": "large", "size": 100_000})
        client.run(post_many(node, "old", 5000 * factor, {"n": 1}))
        node.ask("old/last", {"n": 1})
        node.configure(CONFIG + stage.worker("old", "stream", "keep_events = 0") + LIMITS)
        times = defaultdict(list)

        def sweep():
            began = time.perf_counter()
            node.cli("reload").check_returncode()
            while any(node.get(f"old/{name}/runs")["runs"] for name in ("large", "last")):
                for interface, send in INTERFACES.items():
                    times[f"20,000 tokens during the sweep, {interface}"].append(
                        stream_time(node, send, {"n": 20_000})
                    )
            times["sweeping 300 MB and 5,000 runs"].append((time.perf_counter() - began) * 1000)

        yield f"the sweep, {WORST}", worst_delay(node, sweep)
        yield from ((work, statistics.median(each)) for work, each in times.items())


SLOW_DISK = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>
int fsync(int fd) { usleep(DELAY); return syscall(SYS_fsync, fd); }
int fdatasync(int fd) { usleep(DELAY); return syscall(SYS_fdatasync, fd); }
"""


@contextlib.contextmanager
def slow_fsync(milliseconds):
    """Each sync takes that much longer in the processes that are started meanwhile."""
    with stage.folder() as path, pytest.MonkeyPatch.context() as patch:
        path.chmod(0o755)
        command = f"cc -shared -fPIC -DDELAY={1000 * milliseconds} -xc - -o slow.so".split()
        subprocess.run(command, cwd=path, input=SLOW_DISK, text=True, check=True)
        patch.setenv("LD_PRELOAD", str(path / "slow.so"))
        yield


@scaled
def slow_disk(launch, factor):
    with slow_fsync(5 * factor), launch(CONFIG) as node:
        for interface, send in INTERFACES.items():
            for work, tokens in (("one token", 1), ("200,000 tokens", 200_000)):
                once = functools.partial(stream_time, node, send, {"n": tokens})
                yield f"fsync of 5 ms, {work}, {interface}", median_of(3, once)
        many = client.events_per_second(node.port, {"n": 1000}, lambda: client.fresh("w"), 100)
        yield "fsync of 5 ms, 100 streams of 1,000, HTTP", 100_000 / client.run(many) * 1000
        yield "fsync of 5 ms, yield to client at p50, HTTP", median_delay(node.port)
