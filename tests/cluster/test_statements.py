"""The database's work follows the number of commits, not of sessions or readers."""

import asyncio
import re
from collections import Counter

import httpx
import pytest

from harness import wait_for


@pytest.fixture
def cluster(cluster):
    return cluster | {"store": cluster["store"] + "?options=-clog_statement%3Dall"}


def test_statements_grow_with_commits_and_not_with_sessions_or_readers(postgres, join):
    sessions, readers = 40, 3
    gateway, compute = join("gateway", "chat", processes=0), join("compute", "chat")
    log = postgres.folder / "log"

    async def read(client, session, attached):
        async with client.stream("GET", f"/sessions/chat/{session}/events") as response:
            await attached.wait()
            return (await response.aread()).count(b"event: ")

    async def stream_all():
        attached = asyncio.Barrier(sessions * readers + 1)
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(
            base_url=gateway.url, headers=gateway.http.headers, limits=limits, timeout=60
        ) as client:
            reads = [
                read(client, number % sessions, attached) for number in range(attached.parties - 1)
            ]
            counts = asyncio.gather(*reads)
            await attached.wait()
            start = log.stat().st_size
            compute.touch("gate")
            assert await counts == [51] * len(reads)
        return start

    for number in range(sessions):
        gateway.send(f"chat/{number}", {"n": 50, "pause_at": 0, "delay": 0.01})
    wait_for(lambda: len(compute.wait_file("at-gate").split()) == sessions)
    start = asyncio.run(stream_all())

    verbs = Counter(
        re.findall(rb"LOG:  (?:execute [^:]+|statement): (\w+)", log.read_bytes()[start:])
    )
    print(verbs)
    assert 0 < verbs[b"COMMIT"] < sessions * 50 / 2
    assert verbs.total() < 20 * verbs[b"COMMIT"]
