"""The client's own HTTP, against servers that answer as proxies and load balancers may."""

import asyncio
import contextlib
import re
import shutil
import socket
import ssl
import subprocess
import sys

import pytest

from harness import need
from supervisord_lite.supervisor import AsyncClient, BadRequest, Error, TooLarge, Unavailable
from supervisord_lite.supervisor.api.http.connection import Request, Silent
from supervisord_lite.supervisor.api.http.direct import connect_tcp

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\n"
SEVEN = OK + b"Content-Length: 1\r\n\r\n7"


@pytest.fixture(params=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param == "uvloop"}


class Server:
    """Gives each request the next of its answers. It closes after one that ends with CLOSE."""

    def __init__(self, answers):
        self.answers = iter(answers)
        self.heads = []
        self.writers = []

    async def serve(self, reader, writer):
        self.writers.append(writer)
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            while True:
                self.heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
                answer = next(self.answers)
                writer.write(answer.removesuffix(b"CLOSE"))
                if answer.endswith(b"CLOSE"):
                    return
                length = re.search(r"Content-Length: (\d+)", self.heads[-1])
                await reader.readexactly(int(length[1]) if length else 0)


@contextlib.asynccontextmanager
async def answering(*answers, tls=None):
    server = Server(answers)
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0, ssl=tls) as listener:
        server.port = listener.sockets[0].getsockname()[1]
        server.url = f"http://127.0.0.1:{server.port}"
        try:
            yield server
        finally:
            for writer in server.writers:
                writer.transport.abort()


def state(client):
    return client.session("w", "s").state()


@pytest.mark.parametrize(
    ("answer", "connections"),
    [
        (SEVEN, 1),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\n7\r\n0\r\nTrailer: x\r\n\r\n", 1),
        (b"HTTP/1.1 103 Early Hints\r\nLink: </x>\r\n\r\n" + SEVEN, 1),
        (OK + b"Connection: close\r\nContent-Length: 1\r\n\r\n7", 2),
        (b"HTTP/1.0 200 OK\r\n\r\n7CLOSE", 2),
        (SEVEN + b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n", 2),
    ],
    ids=["length", "chunks", "interim", "close", "no length", "unasked"],
)
async def test_each_way_to_frame_an_answer_is_read(answer, connections):
    async with answering(answer, answer) as server, AsyncClient(server.url, patience=0) as client:
        assert [await state(client), await state(client)] == [7, 7]
    assert len(server.writers) == connections


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (b"CLOSE", "was closed"),
        (OK + b"Content-Length: 2\r\n\r\n1CLOSE", "was closed"),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\n1\r\nCLOSE", "was closed"),
        (b"SSH-2.0-OpenSSH\r\n", "not valid HTTP"),
        (OK + b"X: y\r\n" * 2**17, "headers are past"),
    ],
    ids=["nothing", "short", "no last chunk", "not HTTP", "endless head"],
)
async def test_a_broken_answer_is_named_and_never_taken_for_a_whole_one(answer, problem):
    async with answering(answer, answer, SEVEN) as server:
        async with AsyncClient(server.url, patience=0) as client:
            with pytest.raises(Unavailable, match=problem):
                await state(client)
        async with AsyncClient(server.url) as client:
            assert await state(client) == 7


async def test_a_refusal_that_comes_before_the_body_is_read_is_raised():
    refusal = b"HTTP/1.1 413 Too Large\r\nContent-Length: 6\r\n\r\n<html>"
    async with answering(refusal, SEVEN) as server, AsyncClient(server.url, patience=0) as client:
        with pytest.raises(TooLarge, match="HTTP 413"):
            await client.session("w", "s").send("x" * 2**24)
        assert await state(client) == 7


async def test_a_server_that_is_no_node_is_named_as_such():
    async with answering(SEVEN) as server, AsyncClient(server.url) as client:
        with pytest.raises(Error, match="is the URL a node's"):
            await client.session("w", "s").ask()


async def test_a_silence_ends_the_wait():
    async with answering(b"") as server:
        connection = await connect_tcp("127.0.0.1", server.port, None)
        with pytest.raises(Silent):
            await connection.send(Request("GET", "/", {}, longest_silence=0.01))
        connection.abort("the test is over")


async def test_a_stream_that_is_not_read_stays_with_the_server():
    size = 2**25
    async with answering(OK + b"Content-Length: %d\r\n\r\n" % size + bytes(size)) as server:
        connection = await connect_tcp("127.0.0.1", server.port, None)
        await connection.send(Request("GET", "/", {}))
        for _ in range(1000):  # turns of the loop, which would be enough to move all of it
            await asyncio.sleep(0)
        assert server.writers[0].transport.get_write_buffer_size() > size / 2
        while chunk := await connection.read():
            size -= len(chunk)
        connection.abort("the test is over")
    assert size == 0


async def test_a_urls_path_and_password_are_used_and_a_cookie_is_sent_back():
    sticky = OK + b"Set-Cookie: node=b; Path=/\r\nContent-Length: 1\r\n\r\n7"
    async with answering(sticky, SEVEN) as server:
        url = f"http://me:p%40ss@localhost:{server.port}/my api/"
        async with AsyncClient(url) as client:
            assert [await state(client), await state(client)] == [7, 7]
    first, second = (head.splitlines() for head in server.heads)
    assert first[:2] == [
        "GET /my%20api/sessions/w/s/state HTTP/1.1",
        f"Host: localhost:{server.port}",
    ]
    assert "Authorization: Basic bWU6cEBzcw==" in first
    assert set(second) - set(first) == {"Cookie: node=b"}


async def test_a_names_next_address_is_tried(monkeypatch):
    async def look_up(host, port, **_):
        places = [deaf.getsockname()] if host == "localhost" else []
        places.append(("127.0.0.1", port))
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", place) for place in places]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    async with (
        answering(SEVEN) as server,
        AsyncClient(f"http://localhost:{server.port}", patience=0) as client,
    ):
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            assert await state(client) == 7


async def test_tls_takes_only_a_trusted_certificate_for_the_right_name(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost"
    command = need(shutil.which("openssl"), "openssl"), *options.split()
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    async def through(host):
        async with AsyncClient(f"https://{host}:{server.port}", patience=0) as client:
            return [await state(client), await state(client)]

    async with answering(SEVEN, SEVEN, tls=tls) as server:
        with pytest.raises(Unavailable, match="self-signed"):
            await through("localhost")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with pytest.raises(Unavailable, match="mismatch"):
            await through("127.0.0.1")
        assert await through("localhost") == [7, 7]
    assert len(server.writers) == 1


@pytest.mark.parametrize("token", ["one\r\nX-Other: header", "sécret"])
def test_a_token_that_no_header_can_hold_is_refused(token):
    with pytest.raises(BadRequest, match="one line of printable ASCII"):
        AsyncClient("http://localhost", token)


def test_a_client_goes_from_one_event_loop_to_another_and_needs_no_httpx(launch):
    node = launch('[worker.count]\nhandler = "basics:count"')
    program = f"""
import asyncio, sys
from supervisord_lite.supervisor import AsyncClient
session = AsyncClient({node.url!r}, "test-token", patience=0).session("count", "s")
print(asyncio.run(session.ask()), asyncio.run(session.ask()), "httpx2" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 2 False\n"
