"""Maps across kills, closes and slow inputs."""

import asyncio
import sqlite3
import subprocess
import sys
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor

import httpx2
import pytest

from harness import wait_for
from harness.node import TOKEN
from harness.stores import stored
from supervisord_lite.supervisor import AsyncClient, BadRequest, Client, Supervisor
from supervisord_lite.supervisor.api import window
from supervisord_lite.supervisor.store import schema

HOLD = {"gate": "never"}
TABLES = schema.SESSIONS, schema.RUNS, schema.BATCHES, schema.STATES, schema.TOMBSTONES


def all_have_ended(node):
    return all({"waiting", "running"}.isdisjoint(row) for row in stored(node, schema.RUNS))


def test_a_map_gives_every_result_across_kills_and_leaves_nothing(chores, either_store):
    node = chores(settings=either_store | ({"lease": "1s"} if either_store else {}))
    with Client(node.url, TOKEN) as client:
        results = client.worker("chore").map(iter(range(1000)), ahead=300)
        for number, result in zip(range(1000), results, strict=True):
            assert result == 2 * number
            if number in (0, 400):
                node.kill()
                node.launch()
        assert client.worker("chore").ask({})  # this one has a state
    assert len(stored(node, schema.RUNS)) == 1001  # none was accepted twice
    node.configure('[worker.chore]\nhandler = "chores:chore"\nkeep_events = "10ms"')
    assert node.cli("reload").returncode == 0
    wait_for(lambda: not any(stored(node, table) for table in TABLES))


def test_a_map_goes_through_a_node_that_runs_none_of_it(chores, postgres):
    settings = postgres.settings()
    front, _ = chores("processes = 0", settings=settings, ready=False), chores(settings=settings)
    with Client(front.url, TOKEN) as client:
        results = client.worker("chore").map([{"sleep": 0.2, "size": 1}, *range(300)])
        assert list(results) == ["x", *range(0, 600, 2)]
    assert not front.lines("ran")


def test_a_jobs_stream_goes_on_across_a_kill(chores):
    node = chores()
    with Client(node.url, TOKEN) as client:
        events = client.worker("chore").stream({"n": 2, "gate": "open", "size": 1})
        assert next(events).data == 0
        node.kill()
        node.touch("open")
        node.launch()
        assert [event.data for event in events] == [1, "x"]


def test_a_map_holds_few_of_its_messages_however_large_they_are(launch):
    handler = "def size(ctx, text):\n    return len(text)\n"
    node = launch('[worker.size]\nhandler = "size:size"', files={"size.py": handler})
    with Client(node.url, TOKEN) as client:
        client.worker("size").ask("")
        tracemalloc.start()
        try:
            total = sum(client.worker("size").map("x" * 2**19 for _ in range(128)))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert total == 2**26 and peak < total / 2


def test_a_blocking_map_reads_its_input_on_the_callers_thread(chores):
    node, database = chores(), sqlite3.connect(":memory:")
    with Client(node.url, TOKEN) as client:
        rows = database.execute("VALUES (1), (2), (3)")
        assert list(client.worker("chore").map(rows)) == [[1, 1], [2, 2], [3, 3]]
    database.close()


def test_closing_a_client_cancels_the_jobs_of_its_maps(chores):
    node = chores()
    with Client(node.url, TOKEN) as client:
        results = client.worker("chore").map([1, *[HOLD] * 9])
        assert next(results) == 2
    wait_for(lambda: all_have_ended(node))
    with pytest.raises(RuntimeError, match="closed"):
        next(results)

    async def leave_by_break():
        async with AsyncClient(node.url, TOKEN) as client:
            async for _ in client.worker("chore").map([1, *[HOLD] * 9]):
                break

    asyncio.run(leave_by_break())
    wait_for(lambda: all_have_ended(node))
    assert len(stored(node, schema.RUNS)) > 2


def test_an_async_input_is_sent_as_it_comes(make_node):
    node = make_node(
        '[worker.echo]\nhandler = "echo:echo"',
        settings={"listen": "off"},
        files={"echo.py": "def echo(ctx, message):\n    return message\n"},
    )

    async def main():
        answered = asyncio.Queue()

        async def each_after_the_last():
            yield 0
            while (last := await answered.get()) < 3:
                yield last + 1

        async with Supervisor.from_file(node.folder / "supervisord-lite.toml") as supervisor:
            echo, results = supervisor.worker("echo"), []
            async for result in echo.map(each_after_the_last()):
                results.append(result)
                answered.put_nowait(result)
            assert results == [0, 1, 2, 3]
            async with supervisor.transaction():
                run = await echo.send("held until the end")
                with pytest.raises(BadRequest, match="transaction"):
                    await anext(echo.map([1]))
            assert await supervisor.run(run).result() == "held until the end"

    asyncio.run(main())


def test_an_input_that_is_cancelled_ends_its_map(chores):
    async def messages():
        yield 1
        (source := asyncio.Future()).cancel()
        yield await source

    async def main(node):
        async with AsyncClient(node.url, TOKEN) as client:
            results = client.worker("chore").map(messages())
            assert await anext(results) == 2
            with pytest.raises(RuntimeError, match="input was cancelled"):
                await anext(results)

    asyncio.run(main(chores()))


def test_all_of_a_wide_maps_jobs_are_cancelled_however_long_that_takes(chores, monkeypatch):
    monkeypatch.setattr(window, "MOST_AT_ONCE", 1)
    monkeypatch.setattr(window, "_CANCELLING", 2.0)
    node = chores()

    class Distant(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            await asyncio.sleep(0.25 if request.url.path == "/runs/cancel" else 0)
            return await super().handle_async_request(request)

    async def main():
        async with AsyncClient(node.url, TOKEN, transport=Distant()) as client:
            assert await anext(client.worker("chore").map([1, *[HOLD] * 10])) == 2

    asyncio.run(main())
    wait_for(lambda: all_have_ended(node))


def test_a_maps_jobs_are_cancelled_though_its_last_batch_is_never_answered(chores, monkeypatch):
    monkeypatch.setattr(window, "_CANCELLING", 1.0)
    node, first_sent, second_held = chores(), asyncio.Event(), asyncio.Event()

    class Stuck(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            if request.url.path.endswith("/batch"):
                if first_sent.is_set():
                    second_held.set()
                    await asyncio.Future()
                first_sent.set()
            return await super().handle_async_request(request)

    async def messages():
        yield HOLD
        await first_sent.wait()
        yield HOLD

    async def main():
        async with AsyncClient(node.url, TOKEN, transport=Stuck()) as client:
            reading = asyncio.create_task(anext(client.worker("chore").map(messages())))
            await second_held.wait()
            reading.cancel()
            await asyncio.wait([reading])

    asyncio.run(main())
    wait_for(lambda: all_have_ended(node))


def test_closing_a_client_ends_the_calls_of_other_threads(chores):
    node = chores()
    with ThreadPoolExecutor(4) as threads, Client(node.url, TOKEN) as client:
        run = client.run(node.send("chore/s", 1))
        answers = []

        def call_for_ever():
            while True:
                answers.append(run.info())

        callers = [threads.submit(call_for_ever) for _ in range(4)]
        wait_for(lambda: len(answers) > 20)
    assert {type(caller.exception()) for caller in callers} <= {RuntimeError, CancelledError}


FORKING = """
import multiprocessing, sys
from supervisord_lite.supervisor import Client

def work(number):
    return list(chore.map([number])), later.info()["status"]

def go_on_with_the_parents_stream(_):
    try:
        next(events)
    except RuntimeError as error:
        return str(error)

with Client(*sys.argv[1:]) as client:
    chore = client.worker("chore")
    later = client.run(chore.send(5, delay="1h"))
    events = chore.stream(4)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(work, range(4)) == [([2 * n], "delayed") for n in range(4)]
        assert "before a fork" in pool.apply(go_on_with_the_parents_stream, [None])
    assert next(events).data == 8
"""


def test_a_client_that_was_made_before_a_fork_works_in_both_processes(chores):
    """As under a web server that loads its application and then forks."""
    subprocess.run([sys.executable, "-c", FORKING, chores().url, TOKEN], check=True, timeout=30)
