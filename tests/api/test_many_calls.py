"""Thousands of calls at once through one client, in a process that may open 1,024 descriptors."""

import asyncio
import resource
from collections import Counter

import pytest

from supervisord_lite.supervisor import AsyncClient, RunCancelled, Unavailable
from supervisord_lite.supervisor.api.http.direct import Socket

pytestmark = pytest.mark.anyio

CONFIG = """
[worker.count]
handler = "basics:count"

[worker.stopped]
handler = "basics:count"
autostart = false
mailbox = 1
"""


@pytest.fixture
def few_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture
def work(monkeypatch):
    """Counts requests."""
    counts, send = Counter(), Socket.send

    def counted(socket, request):
        counts.update(requests=1)
        return send(socket, request)

    monkeypatch.setattr(Socket, "send", counted)
    return counts


async def until(condition):
    async with asyncio.timeout(200):
        while not condition():
            await asyncio.sleep(0.2)


def messages_waiting(node):
    lines = node.http.get("/metrics").text.splitlines()
    return sum(float(x.split()[-1]) for x in lines if "mailbox_depth{" in x and "stopped" in x)


@pytest.mark.parametrize("sessions", [5000, 1])
async def test_the_work_for_5000_asks_is_linear(launch, few_descriptors, work, sessions):
    node = launch(CONFIG, settings={"sync": "os"})
    async with AsyncClient(node.url, "test-token") as client:
        asks = (client.session("count", f"s{n % sessions}").ask() for n in range(5000))
        assert await asyncio.gather(*asks) == [n // sessions + 1 for n in range(5000)]
    assert 5000 <= work["requests"] <= 2 * 5000


@pytest.mark.parametrize("connections", [20_000, 300], ids=["client is full", "node is full"])
async def test_long_runs_keep_no_other_call_waiting(launch, few_descriptors, connections):
    node = launch(CONFIG, settings={"limits.connections": connections})
    async with AsyncClient(node.url, "test-token") as client:
        sessions = [client.session("stopped", f"s{n}") for n in range(1500)]
        asks = [asyncio.create_task(session.ask()) for session in sessions]
        await until(lambda: messages_waiting(node) == len(asks))
        assert await client.session("count", "s").ask() == 1
        assert await sessions[0].state() == {}
        assert await sessions[0].cancel()
        assert node.cli("start", "stopped").returncode == 0
        first, *rest = await asyncio.gather(*asks, return_exceptions=True)
    assert (type(first), rest) == (RunCancelled, [1] * len(rest))


async def test_sends_that_wait_for_room_keep_no_other_call_waiting(launch, few_descriptors, work):
    node = launch(CONFIG)
    async with AsyncClient(node.url, "test-token") as client:
        sessions = [client.session("stopped", f"s{n}") for n in range(100)]
        await asyncio.gather(*(session.send() for session in sessions))
        asks = [asyncio.create_task(session.ask()) for session in sessions for _ in range(2)]
        await until(lambda: work["requests"] >= 2 * len(sessions))
        assert await client.session("count", "s").ask() == 1
        assert node.cli("start", "stopped").returncode == 0
        assert await asyncio.gather(*asks) == [2, 3] * len(sessions)


async def test_more_streams_than_descriptors_can_be_left_open(launch, few_descriptors):
    node = launch(CONFIG)
    async with AsyncClient(node.url, "test-token") as client:
        session = client.session("count", "s")
        await session.ask()
        streams = [session.events(follow=True) for _ in range(1500)]
        for expected in (1, 2):
            events = await asyncio.gather(*map(anext, streams))
            assert {event.data for event in events} == {expected}
            assert await session.ask() == expected + 1
        for stream in streams:
            await stream.aclose()


async def test_a_proxy_in_the_environment_is_used_but_not_for_loopback(launch, monkeypatch):
    node = launch(CONFIG)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", node.url)  # it takes a proxy's form of request
    async with AsyncClient("http://node.invalid", "test-token", patience=0) as client:
        assert await client.session("count", "s").ask() == 1
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    async with AsyncClient(node.url, "test-token", patience=0) as client:
        assert await client.session("count", "s").ask() == 2


async def test_a_proxy_that_cannot_reach_the_node_is_tried_again(monkeypatch):
    tunnels = []

    async def refuse(reader, writer):
        tunnels.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        async with AsyncClient("https://node.invalid", "test-token", patience=2) as client:
            with pytest.raises(Unavailable):
                await client.session("count", "s").ask()
    assert len(tunnels) > 1
