"""What the clients do when the node, or the way to it, fails."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from harness import free_port, wait_for
from supervisord_lite.supervisor import (
    AsyncClient,
    BadRequest,
    Client,
    NotFound,
    Unauthorized,
    Unavailable,
)

CONFIG = """
[worker.chat]
handler = "basics:chat"

[worker.count]
handler = "basics:count"
"""
TOKENS = [f"tok-{i}" for i in range(20)]


def test_a_stream_and_an_ask_go_on_across_a_kill_of_the_supervisor(launch):
    node = launch(CONFIG)
    with Client(node.url, token="test-token") as client, ThreadPoolExecutor() as threads:
        asked = threads.submit(client.session("count", "s").ask, {"gate": "count"})
        events = client.session("chat", "s").stream({"pause_at": 5})
        seen = [next(events) for _ in range(5)]
        node.wait_file("at-count")
        node.kill()
        sent_meanwhile = threads.submit(client.session("count", "s").ask)
        node.touch("gate")
        node.touch("count")
        node.start()
        seen += events
        assert (asked.result(), sent_meanwhile.result()) == (1, 2)
    assert [event.data for event in seen] == [*TOKENS, "generated 20 tokens"]
    assert [event.id for event in seen] == list(range(21))
    assert len(node.get("chat/s/runs")["runs"]) == 1


def test_a_follower_goes_on_across_a_graceful_restart(launch):
    node = launch(CONFIG)
    with Client(node.url, token="test-token") as client:
        session = client.session("count", "s")
        events = session.events(follow=True)
        session.send()
        assert next(events).data == 1
        node.stop()
        node.start()
        session.send()
        assert next(events).data == 2


class Lossy(httpx2.AsyncHTTPTransport):
    """Loses every other answer to a POST, and ends each stream cleanly after its first record."""

    posts = 0

    async def handle_async_request(self, request):
        response = await super().handle_async_request(request)
        body = await response.aread()
        self.posts += request.method == "POST"
        if request.method == "POST" and self.posts % 2:
            raise httpx2.ReadError("lost")
        headers = {"X-Run-Id": response.headers.get("X-Run-Id", "")}
        first = b"".join(body.splitlines(keepends=True)[:1])
        return httpx2.Response(response.status_code, headers=headers, content=first)


@pytest.mark.anyio
async def test_lost_answers_and_cut_streams_repeat_nothing_and_lose_nothing(launch):
    node = launch(CONFIG)
    async with AsyncClient(node.url, "test-token", transport=Lossy()) as client:
        counter = client.session("count", "s")
        await asyncio.gather(counter.tell(), counter.send())
        assert await counter.ask() == 3
        events = [event.data async for event in client.session("chat", "s").stream()]
    assert events == [*TOKENS, "generated 20 tokens"]


@pytest.mark.anyio
@pytest.mark.parametrize("first_run", ["goes on", "has ended"])
async def test_a_signal_whose_answer_is_lost_reaches_its_run_and_no_other(launch, first_run):
    node = launch('[worker.w]\nhandler = "durable:script"')
    first = node.send("w/s", [["wait", "go"]] + [["wait", "end"]] * (first_run == "goes on"))
    second = node.send("w/s", [["wait", "go"]])
    node.wait_run("w/s", first, "parked")
    then_parked = first if first_run == "goes on" else second

    class Late(Lossy):
        """The client learns of the loss only when the run has acted on the signal."""

        async def handle_async_request(self, request):
            try:
                return await super().handle_async_request(request)
            except httpx2.ReadError:
                node.wait_run("w/s", then_parked, "parked")
                raise

    transport = Late()
    async with AsyncClient(node.url, "test-token", transport=transport) as client:
        assert await client.session("w", "s").signal("go", {"n": 1}) == first
    assert transport.posts == 2
    node.signal("w/s", "end", run=first)
    assert node.wait_run("w/s", first, "done")["result"][0] == {"n": 1}
    assert node.wait_run("w/s", second, "parked")["waiting_for"] == "signal:go"


@pytest.mark.anyio
async def test_a_sessions_stream_that_is_cut_between_two_runs_goes_on(launch):
    node = launch(CONFIG)
    counts = [node.ask("count/s") for _ in range(3)]
    async with AsyncClient(node.url, "test-token", transport=Lossy()) as client:
        assert [event.data async for event in client.session("count", "s").events()] == counts


@pytest.mark.anyio
async def test_a_delete_whose_answer_is_lost_succeeds(launch):
    class LosesOneAnswer(httpx2.AsyncHTTPTransport):
        has_lost = False

        async def handle_async_request(self, request):
            response = await super().handle_async_request(request)
            if self.has_lost:
                return response
            self.has_lost = True
            await response.aclose()
            raise httpx2.ReadError("lost")

    node = launch(CONFIG)
    node.ask("count/s")
    async with AsyncClient(node.url, "test-token", transport=LosesOneAnswer()) as client:
        await client.session("count", "s").delete()
        with pytest.raises(NotFound):
            await client.session("count", "s").delete()


@pytest.mark.anyio
async def test_patience_runs_out_if_every_stream_is_cut_before_it_says_anything():
    empty = httpx2.MockTransport(lambda _: httpx2.Response(200))
    async with AsyncClient("http://127.0.0.1", patience=0.1, transport=empty) as client:
        with pytest.raises(Unavailable, match="ended early"):
            await anext(client.session("chat", "s").events())


def test_a_sessions_stream_ends_with_its_deletion(launch):
    node = launch('[worker.chat]\nhandler = "basics:chat_async"')
    with Client(node.url, token="test-token") as client:
        session = client.session("chat", "s")
        session.send({"pause_at": 1})
        events = session.events()
        assert next(events).id == 0
        session.delete()
        assert [event.name for event in events] == ["cancelled"]


@pytest.mark.anyio
@pytest.mark.parametrize("alive", [True, False])
async def test_a_long_silence_is_borne_only_from_a_node_that_is_alive(alive):
    silences = iter(range(3))

    def node(request):
        if not alive or (request.method == "POST" and next(silences, None) is not None):
            raise httpx2.ReadTimeout("silent")
        return httpx2.Response(200, json={"run": "r"})

    async with AsyncClient(
        "http://node", patience=0, transport=httpx2.MockTransport(node)
    ) as client:
        with contextlib.nullcontext() if alive else pytest.raises(Unavailable):
            assert await client.session("chat", "s").send() == "r"


@pytest.mark.anyio
@pytest.mark.parametrize("status", [408, 502, 503, 504])
async def test_a_request_is_made_again_after_a_status_that_allows_it(status):
    answers = iter([httpx2.Response(status), httpx2.Response(202, json={"run": "r"})])
    transport = httpx2.MockTransport(lambda _: next(answers))
    async with AsyncClient("http://node", transport=transport) as client:
        assert await client.session("chat", "s").send() == "r"


@pytest.mark.anyio
async def test_concurrent_senders_reuse_their_connections(launch):
    node, ports = launch(CONFIG), set()
    node.http.close()
    async with AsyncClient(node.url, "test-token") as client:
        for _ in range(3):
            await asyncio.gather(*(client.session("count", f"s{n}").send() for n in range(50)))
            ours = psutil.Process().net_connections()
            ports |= {c.laddr.port for c in ours if node.http.base_url.port in c.raddr}
    assert len(ports) == 50


def test_a_client_is_shared_between_threads_and_a_wrong_token_is_refused(launch):
    node = launch(CONFIG)
    with Client(node.url, token="test-token\n") as client, ThreadPoolExecutor(8) as threads:
        counts = threads.map(lambda _: client.session("count", "s").ask(), range(40))
        assert sorted(counts) == list(range(1, 41))
    with (
        Client(node.url, token="wrong") as client,
        pytest.raises(Unauthorized, match="state_dir/token"),
    ):
        client.session("count", "s").tell()


def test_a_dropped_stream_frees_a_paced_handler(launch):
    node = launch('[worker.chat]\nhandler = "basics:chat"\nslow_readers = "pace"\nwindow = 2')
    with Client(node.url, token="test-token") as client:
        for _ in client.session("chat", "s").stream({"n": 10**9}):
            break
        assert client.session("chat", "s").cancel()
        assert wait_for(lambda: node.get("chat/s")["state"] == "idle")


def test_a_client_runs_out_of_patience_and_leaves_no_thread():
    before = set(threading.enumerate())
    port = free_port()
    with Client(f"http://me:secret@localhost:{port}", patience=0.05) as client:
        session = client.session("chat", "s")
        with pytest.raises(Unavailable, match=f"at http://localhost:{port}") as raised:
            session.ask()
    assert raised.value.reason == "unreachable"
    assert set(threading.enumerate()) <= before
    with pytest.raises(RuntimeError, match="closed"):
        session.ask()


def test_a_bad_url_is_shown_without_its_password():
    with pytest.raises(BadRequest, match=r"^'\.\.\.@localhost:port' is not a URL"):
        AsyncClient("http://me:secret@localhost:port")


@pytest.mark.parametrize("url", ["127.0.0.1:9911", "localhost:9911", "http://localhost:port", ""])
def test_what_is_not_a_url_is_refused_at_once(url):
    with pytest.raises(BadRequest, match="write like"):
        Client(url)
