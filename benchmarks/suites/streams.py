"""Events from a handler to HTTP clients."""

import asyncio
import gc
import statistics
import time

import client
import psutil
import stage
from figures import Figure, benchmark, cost, median_of, medians

BATCHED, PER_TOKEN = "batched Redis stack", "per-token Redis stack"
SYNC, ASYNC = stage.worker("sync", "stream"), stage.worker("async", "stream_async")


def rate(port, job, worker="sync", streams=1, path=None):
    def once():
        where = (lambda: path) if path else lambda: client.fresh(worker)
        return client.run(client.events_per_second(port, job, where, streams))

    return median_of(5, once)


@benchmark
def one_stream():
    tokens, records = {"n": 200_000}, {"n": 100_000, "kind": "json"}
    chat = {"tokens": tokens["n"], "model": "sync", "stream": True, "messages": []}
    config = SYNC + ASYNC + stage.worker("checkpointed", "checkpointed")
    with stage.ours(config) as node, stage.redis_stack(100) as (port, _):
        theirs, plain = rate(port, tokens), rate(node.port, tokens)
        yield Figure("one stream", "events/s", plain, BATCHED, theirs, 6)
        for work, worker in (("an async handler", "async"), ("a checkpoint each", "checkpointed")):
            ours = rate(node.port, tokens, worker)
            yield Figure(f"one stream, {work}", "events/s", ours, BATCHED, theirs, 2)
        for work, job, path in (
            ("200-byte JSON", records, None),
            ("OpenAI format", chat, "/v1/chat/completions"),
        ):
            ours, theirs = rate(node.port, job, path=path), rate(port, job, path=path)
            yield Figure(f"one stream, {work}", "events/s", ours, BATCHED, theirs, 2)
    with stage.litserve() as port:
        theirs = rate(port, {"n": 5000}, path="/predict")
        yield Figure("one stream", "events/s", plain, "LitServe", theirs, 2)


@benchmark
def many_streams():
    with stage.ours(SYNC) as node, stage.redis_stack(100) as (port, _):
        ours, theirs = (rate(side, {"n": 1000}, streams=100) for side in (node.port, port))
    yield Figure("100 streams of 1,000", "events/s", ours, BATCHED, theirs, 5)


async def catch_up(port):
    path, job, rates = client.fresh("sync"), {"n": 1_000_000}, []
    await client.fetch(port, path, job)
    for _ in range(3):
        began = time.perf_counter()
        answer = await client.fetch(port, f"{path}/events")
        rates.append(job["n"] / (time.perf_counter() - began))
        answer.check(job)
    return statistics.median(rates)


async def fan_out(port):
    path, job, readers = client.fresh("sync"), {"n": 2000}, []
    for _ in range(1000):
        readers.append((await client.connect(port)).request(f"{path}/events?follow=1"))
        await readers[-1].began.wait()
    began = time.perf_counter()
    for reader in readers:
        reader.on_chunk = lambda chunk, r=reader: b"event: done" in chunk[-99:] and r.ended.set()
    await client.fetch(port, path, job)
    await asyncio.gather(*(reader.finish() for reader in readers))
    seconds = time.perf_counter() - began
    readers[0].check(job)
    assert len({reader.body.replace(b": keep-alive\n", b"") for reader in readers}) == 1
    return len(readers) * job["n"] / seconds


@benchmark
def readers():
    with stage.ours(SYNC) as node, stage.redis_stack(100) as (port, _):
        ours, theirs = (client.run(catch_up(side)) for side in (node.port, port))
        yield Figure("catching up on 1,000,000 events", "events/s", ours, BATCHED, theirs, 3)
        ours, theirs = (median_of(3, lambda p=p: client.run(fan_out(p))) for p in (node.port, port))
        yield Figure("1,000 readers of one stream", "events/s", ours, BATCHED, theirs, 3)


def median_delay(port, count=400):
    job = {"n": count, "kind": "stamp", "pause": 0.005}
    return statistics.median(
        client.run(client.fetch(port, client.fresh("sync"), job)).delays(count)
    )


@benchmark
def latency():
    with stage.ours(SYNC) as node:
        ours, [theirs] = median_delay(node.port), stage.peer_figures("dbos_side.py", "latency", 400)
    yield cost("yield to client, p50", "ms", ours, "DBOS, polling each 1 ms", theirs, 2)
    with stage.ours(SYNC, sync="os") as node, stage.redis_stack(1) as (port, _):
        ours, theirs = medians(21, lambda: (median_delay(node.port, 100), median_delay(port, 100)))
    yield cost('yield to client, p50, `sync = "os"`', "ms", ours, PER_TOKEN, theirs, 1)


async def holds(port, streams):
    """Whether that many streams, started over a second, keep their pace.

    The p99 of a token's delay must be under 50 ms, and that of the wait for the first under 250 ms.
    """
    job, waits = {"n": 120, "kind": "stamp", "pause": 1 / 30}, []

    async def chat(number):
        await asyncio.sleep(number / streams)
        asked_at = time.monotonic_ns()
        answer = await client.fetch(port, client.fresh("async"), job)
        waits.append(next(at - asked_at for at, chunk in answer.chunks if b"data: " in chunk) / 1e6)
        return answer

    gc.disable()  # a full collection stops this client for longer than a token may be late
    try:
        answers = await asyncio.gather(*map(chat, range(streams)))
    finally:
        gc.enable()
    delays = [delay for answer in answers for delay in answer.delays(job["n"])]
    longest = max(answer.chunks[-1][0] - answer.chunks[0][0] for answer in answers) / 1e9
    return p99(delays) < 50 and p99(waits) < 250 and longest < 1.1 * job["n"] * job["pause"]


def p99(values):
    return statistics.quantiles(values, n=100)[-1]


def most_streams(port):
    low, high = 0, 200
    while client.run(holds(port, high)):
        low, high = high, high * 2
    while high - low > max(low / 10, 10):
        middle = (low + high) // 2
        low, high = (middle, high) if client.run(holds(port, middle)) else (low, middle)
    return low


@benchmark
def live_chat():
    with (
        stage.ours(ASYNC + "concurrency = 10000") as node,
        stage.redis_stack("async") as (port, _),
    ):
        ours, theirs = medians(3, lambda: (most_streams(node.port), most_streams(port)))
    yield Figure("live chat at 30 tokens/s, p99 under 50 ms", "streams", ours, PER_TOKEN, theirs, 4)


@benchmark
def bytes_per_token():
    chats, job = 200, {"n": 300, "pause": 1 / 30}

    async def chat(number):
        await asyncio.sleep(number / chats)
        (await client.fetch(node.port, client.fresh("async"), job)).check(job)

    async def all_chats():
        await asyncio.gather(*map(chat, range(chats)))

    with stage.ours(ASYNC + "concurrency = 10000") as node:
        counters = psutil.Process(node.process.pid).io_counters
        before = counters().write_bytes
        client.run(all_chats())
        written = (counters().write_bytes - before) / (chats * job["n"])
    work = f"written to disk for each token, at {chats} live chats"
    yield cost(work, "bytes", written, "the limit", 500, 1)
