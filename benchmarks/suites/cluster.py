"""Several nodes on one PostgreSQL."""

import asyncio
import contextlib
import time

import client
import psycopg
import stage
from figures import Figure, benchmark
from suites.streams import BATCHED, SYNC, rate

PACED = stage.worker("w", "stream_async", "concurrency = 20")


@benchmark
def across_nodes():
    job = {"n": 200_000}
    with stage.postgres() as server, stage.redis_stack(100) as (port, _):
        settings = server.settings()
        with (
            stage.ours(SYNC + "processes = 0", **settings) as gateway,
            stage.ours(SYNC, listen="off", **settings),
        ):
            ours, theirs = rate(gateway.port, job), rate(port, job)
    yield Figure("one stream, read through another node", "events/s", ours, BATCHED, theirs, 2)


async def runs_per_second(ports, job, clients, runs_each):
    async def one_client(number):
        for _ in range(runs_each):
            (await client.fetch(ports[number % len(ports)], client.fresh("w"), job)).check(job)

    began = time.perf_counter()
    await asyncio.gather(*map(one_client, range(clients)))
    return clients * runs_each / (time.perf_counter() - began)


@contextlib.contextmanager
def nodes(server, count, config):
    with contextlib.ExitStack() as stack:
        settings = server.settings()
        yield [stack.enter_context(stage.ours(config, **settings)).port for _ in range(count)]


@benchmark
def three_nodes():
    rates, job = [], {"n": 10, "pause": 0.1}
    with stage.postgres() as server:
        for count in (1, 3):
            with nodes(server, count, PACED) as ports:
                rates.append(client.run(runs_per_second(ports, job, 120, 2 * count)))
        with nodes(server, 1, stage.worker("w", "stream_async")) as ports:
            most = client.run(runs_per_second(ports, {"n": 1}, 200, 25))
    yield Figure("paced runs on three nodes", "runs/s", rates[1], "one node", rates[0], 2.7)
    yield Figure("runs of one token, all on PostgreSQL's machine", "runs/s", most)


@benchmark
def statements():
    counting = """
        SELECT sum(calls)::float / sum(calls) FILTER (WHERE query LIKE 'INSERT INTO %commits%')
        FROM pg_stat_statements"""
    found, config = [], stage.worker("w", "stream_async", "concurrency = 1000")
    with (
        stage.postgres("-c shared_preload_libraries=pg_stat_statements") as server,
        psycopg.connect(server.url, autocommit=True) as db,
        nodes(server, 2, config) as ports,
    ):
        db.execute("CREATE EXTENSION pg_stat_statements")
        for sessions in (5, 500):
            db.execute("SELECT pg_stat_statements_reset()")
            client.run(runs_per_second(ports, {"n": 50, "pause": 0.1}, sessions, 1))
            found.append(db.execute(counting).fetchone()[0])
    work = "statements for each commit, 500 sessions and readers"
    yield Figure(work, "statements", found[1], "5 of each", found[0], lower_is_better=True)
