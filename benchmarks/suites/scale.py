"""Large things, through each interface on each store: at a tenth of their size, and whole."""

import asyncio
import contextlib
import hashlib
import json
import os
import subprocess
import threading
import time

import client
import pytest
import stage
from figures import Figure, benchmark, cost, median_of, milliseconds
from suites.streams import SYNC, median_delay, rate

from harness import wait_for
from harness.node import TOKEN
from supervisord_lite.supervisor import Client

CONFIG = (
    SYNC
    + stage.worker("w", "stream")
    + stage.worker("state", "large_state")
    + stage.worker("attach", "attach")
)


def each_store():
    yield "SQLite", {}
    with stage.postgres() as server:
        yield "PostgreSQL", server.settings()


def through_http(node, session, message):
    answer = client.run(client.fetch(node.port, f"/sessions/{session}", message))
    assert b"event: done" in answer.chunks[-1][1][-200:]
    return sum(chunk.count(b"\n\n") for _, chunk in answer.chunks)


def through_python(node, session, message):
    *events, last = node.client.session(*session.split("/")).stream(message)
    assert last.name == "done"
    return len(events) + 1


def through_command_line(node, session, message):
    answer = node.cli("send", *session.split("/"), json.dumps(message))
    answer.check_returncode()
    return answer.stdout.count("\n")


INTERFACES = {"HTTP": through_http, "Python": through_python, "command line": through_command_line}


@contextlib.contextmanager
def node_on(settings, config=CONFIG):
    with stage.ours(config, **settings) as node, Client(node.url, TOKEN) as node.client:
        yield node


def worst_delay(node, action):
    """The longest that a token of another stream is held up while the action goes on."""
    delays, over = [], threading.Event()

    def watch():
        while not over.is_set():
            job = {"n": 20, "kind": "stamp", "pause": 0.005}
            delays.extend(client.run(client.fetch(node.port, client.fresh("sync"), job)).delays(20))

    (watcher := threading.Thread(target=watch)).start()
    try:
        action()
    finally:
        over.set()
        watcher.join()
    return max(delays)


def growth(work, unit, measure, size):
    """Ten times the work in ten times the time is an advantage of 0.1x."""
    return cost(work, unit, measure(size), "a tenth", measure(size // 10))


@benchmark
def large_events():
    for store, settings in each_store():
        with node_on(settings) as node:
            for interface, send in INTERFACES.items():

                def timed(job, send=send, node=node):
                    def once():
                        assert send(node, client.fresh("w").split("/", 2)[2], job) == job["n"] + 1

                    return median_of(3, lambda: milliseconds(once))

                where = f"{store}, {interface}"
                yield growth(f"200,000 tokens ({where})", "ms", lambda n: timed({"n": n}), 200_000)
                large = {"n": 50, "kind": "large"}
                yield growth(
                    f"50 events of 1 MiB ({where})",
                    "ms",
                    lambda n, j=large: timed(j | {"size": n}),
                    2**20,
                )
            job = {"n": 5, "kind": "large", "size": 2**24 - 2}
            held = worst_delay(node, lambda n=node, j=job: n.ask("w/largest", j))
            yield cost(f"another stream's worst delay beside 16 MiB events ({store})", "ms", held)


@benchmark
def large_state():
    for store, settings in each_store():
        with node_on(settings) as node:
            for interface, send in INTERFACES.items():

                def timed(size, send=send, node=node):
                    send(node, "state/s", size)
                    return median_of(7, lambda: milliseconds(lambda: send(node, "state/s", 0)))

                yield growth(
                    f"a change to a 10 MiB state ({store}, {interface})", "ms", timed, 10 * 2**20
                )


@benchmark
def large_artifact():
    for store, settings in each_store():
        with node_on(settings) as node:
            facts = {}

            def put(size, node=node, facts=facts):
                with (node.folder / "file").open("wb") as file:
                    file.writelines(os.urandom(10**6) for _ in range(size // 10**6))
                    os.fsync(file)
                began = time.perf_counter()
                facts[size] = next(node.stream(f"attach/{size}", "file")).data
                return (time.perf_counter() - began) * 1000

            def get(size, node=node, facts=facts):
                digest, began = hashlib.sha256(), time.perf_counter()
                with node.http.stream("GET", facts[size]["url"]) as response:
                    for chunk in response.iter_raw():
                        digest.update(chunk)
                assert digest.hexdigest() == facts[size]["sha256"]
                return (time.perf_counter() - began) * 1000

            yield growth(f"storing a 500 MB artifact ({store})", "ms", put, 500 * 10**6)
            yield growth(f"downloading it ({store})", "ms", get, 500 * 10**6)
            held = worst_delay(node, lambda n=node: n.ask("attach/again", "file"))
            yield cost(
                f"another stream's worst delay while a 500 MB artifact is stored ({store})",
                "ms",
                held,
            )


async def post_many(port, paths, message):
    async def sender():
        connection = await client.connect(port)
        for path in paths:
            await connection.request(path, message, accept="*/*").ended.wait()
            assert connection.status == 202
        connection.transport.close()

    await asyncio.gather(*(sender() for _ in range(50)))


@benchmark
def waiting_runs():
    for store, settings in each_store():

        def drain(runs, settings=settings):
            with node_on(
                settings and settings | {"schema": f"runs_{runs}"}, stage.worker("count", "count")
            ) as node:
                node.cli("stop", "count")
                began = time.perf_counter()
                client.run(post_many(node.port, (client.fresh("count") for _ in range(runs)), 0))
                node.cli("start", "count")
                assert node.ask("count/last") == 1
                assert node.rows()["/count"]["handled"] == runs + 1
                return (time.perf_counter() - began) * 1000

        yield growth(
            f"10,000 runs: accepted, left waiting, then run ({store})", "ms", drain, 10_000
        )


@benchmark
def many_processes():
    for store, settings in each_store():

        def serve(processes, settings=settings):
            began = time.perf_counter()
            with node_on(settings, stage.worker("w", "stream", f"processes = {processes}")) as node:
                work = client.events_per_second(
                    node.port, {"n": 5000}, lambda: client.fresh("w"), processes
                )
                client.run(work)
                assert node.stop() == 0
            return (time.perf_counter() - began) * 1000

        yield growth(f"64 processes: start, 5,000 tokens each, stop ({store})", "ms", serve, 64)


@benchmark
def retention_sweep():
    for store, settings in each_store():
        with node_on(settings) as node:
            node.ask("w/old", {"n": 3000, "kind": "large", "size": 100_000})
            client.run(post_many(node.port, (client.fresh("w") for _ in range(5000)), {"n": 1}))
            node.ask("w/last", {"n": 1})
            node.configure(CONFIG.replace("[worker.w]", "[worker.w]\nkeep_events = 0"))

            def sweep(node=node):
                node.cli("reload").check_returncode()
                for name in ("old", "last"):
                    wait_for(lambda name=name: not node.get(f"w/{name}/runs")["runs"], timeout=120)

            held = worst_delay(node, sweep)
        yield cost(
            f"another stream's worst delay as 300 MB and 5,000 runs expire ({store})", "ms", held
        )


SLOW_DISK = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>
int fsync(int fd) { usleep(5000); return syscall(SYS_fsync, fd); }
int fdatasync(int fd) { usleep(5000); return syscall(SYS_fdatasync, fd); }
"""


@benchmark
def slow_disk():
    with stage.folder() as path, pytest.MonkeyPatch.context() as patch:
        path.chmod(0o755)
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path / "slow.so"]
        subprocess.run(command, input=SLOW_DISK, text=True, check=True)
        patch.setenv("LD_PRELOAD", str(path / "slow.so"))
        for store, settings in each_store():
            with node_on(settings) as node:
                where = f"fsync of 5 ms ({store})"
                yield Figure(f"one stream, {where}", "events/s", rate(node.port, {"n": 200_000}))
                many = rate(node.port, {"n": 1000}, streams=100)
                yield Figure(f"100 streams of 1,000, {where}", "events/s", many)
                yield cost(f"yield to client, p50, {where}", "ms", median_delay(node.port))
