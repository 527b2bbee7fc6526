"""What a busy event loop, whose turns are long, needs of the listener and of a connection."""

import asyncio
import contextlib
import socket

import pytest
import uvloop

from supervisord_lite.supervisor.config import load
from supervisord_lite.supervisor.http.listener import Listener
from supervisord_lite.supervisor.http.responses import answer
from supervisord_lite.supervisor.http.transport import AnswerTransport

REQUEST = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_burst_of_connections_is_served_in_a_few_turns(tmp_path, run):
    (path := tmp_path / "config.toml").write_text('[program.p]\ncommand = "true"')
    config, served = load(path), []

    async def app(scope, receive, send):
        served.append(scope)
        await answer(None)(scope, receive, send)

    async def turns_to_serve(count):
        with socket.create_server(("127.0.0.1", 0)) as bound, contextlib.ExitStack() as clients:
            async with Listener(bound, lambda: config, app, app):
                for _ in range(count):
                    client = clients.enter_context(socket.create_connection(bound.getsockname()))
                    client.sendall(REQUEST)
                turns = 0
                while len(served) < count:
                    await asyncio.sleep(0)
                    turns += 1
                return turns

    assert run(turns_to_serve(200)) <= 15


def test_a_head_goes_with_its_body_or_by_itself_on_the_next_turn():
    class Written(list):
        write = list.append

        def is_closing(self):
            return False

    async def main():
        transport = AnswerTransport(written := Written(), written.is_closing)
        for parts in ([b"head", b"body", b"more"], [b"lone head"]):
            transport.hold_next_write()
            for part in parts:
                transport.write(part)
            await asyncio.sleep(0)
        return written

    assert asyncio.run(main()) == [b"headbody", b"more", b"lone head"]
