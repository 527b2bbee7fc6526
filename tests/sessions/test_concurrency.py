"""Many runs in one process, and readers that hold their handler back."""

import asyncio
import contextlib
import os
import signal
import socket

import pytest

from harness import wait_for
from supervisord_lite.supervisor import Supervisor

CROWD = '[worker.w]\nhandler = "flows:crowd"\nconcurrency = 200\n'
STRICT = 'restart = { max_restarts = 1, backoff.initial = "1ms" }\n'
WHOLE = [0, 1, 2, 3, 4, None]


def lines(node, name):
    path = node.folder / name
    return path.read_text().split() if path.exists() else []


@pytest.mark.parametrize("how", ["kill", "raise"])
def test_one_poison_run_among_two_hundred_fails_alone(launch, how):
    node = launch(CROWD + STRICT)
    for number in range(200):
        node.send(f"w/{number}", {"poison": how} if number == 77 else {})
    wait_for(lambda: len(lines(node, "arrived")) == 200)
    node.touch("gate")
    streams = [[event.data for event in node.events(f"w/{number}")] for number in range(200)]
    assert streams.pop(77)[-1]["reason"] == "max_restarts"
    assert streams == [WHOLE] * 199


def test_a_kill_of_a_shared_process_is_charged_to_no_run(launch):
    node = launch(CROWD + "restart.max_restarts = 0")
    for number in range(10):
        node.send(f"w/{number}", {})
    wait_for(lambda: len(lines(node, "arrived")) == 10)
    os.kill(node.rows()["/w/processes/0"]["pid"], signal.SIGKILL)
    node.touch("gate")
    assert [[event.data for event in node.events(f"w/{n}")] for n in range(10)] == [WHOLE] * 10


def test_threads_share_a_process_and_their_large_events_stay_whole(launch):
    node = launch('[worker.w]\nhandler = "flows:steps"\nconcurrency = 4')
    for letter in "abcd":
        node.send(f"w/{letter}", [["wait", "gate"], *[["yield", letter * 400_000]] * 5])
    wait_for(lambda: len(lines(node, "at-gate")) == 4)
    assert len(set(lines(node, "at-gate"))) == 1
    node.touch("gate")
    for letter in "abcd":
        assert [event.data for event in node.events(f"w/{letter}")] == [letter * 400_000] * 5 + [{}]


@pytest.mark.parametrize("handler", ["traced", "traced_async"])
def test_a_paced_reader_holds_its_handler_back_and_no_other(make_node, handler):
    config = f'[worker.w]\nhandler = "flows:{handler}"\nslow_readers = "pace"\nwindow = 3\n'
    node = make_node(config + "concurrency = 2", settings={"listen": "off"})

    async def main():
        async with Supervisor.from_file(node.folder / "supervisord-lite.toml") as embedded:
            seen, backlogs = [], []
            async for event in embedded.session("w", "slow").stream({"n": 7}):
                seen.append(event.data)
                await embedded.session("w", "other").ask({"n": 10})
                await asyncio.sleep(0.4)  # the reader's pace
                [row] = [r for r in await embedded.status() if r["path"] == "/w/sessions/slow"]
                backlogs.append((row["backlog_len"], row["backlog_cap"]))
                assert len(lines(node, "made-slow")) <= event.id + 3
            return seen, backlogs

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(node.handlers)
        seen, backlogs = asyncio.run(main())
    assert seen == [*range(7), None]
    assert max(backlogs) == (3, 3)


def stall(node, session):
    """A reader that never takes anything."""
    reader = socket.socket()
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    reader.connect(("127.0.0.1", node.http.base_url.port))
    head = f"Host: x\r\nAuthorization: {node.http.headers['Authorization']}"
    reader.sendall(f"GET /sessions/{session}/events?follow=1 HTTP/1.1\r\n{head}\r\n\r\n".encode())
    assert reader.recv(12) == b"HTTP/1.1 200"
    return reader


def test_a_disconnect_frees_a_paced_handler_and_the_watchdog_spares_it(launch):
    config = (
        '[worker.w]\nhandler = "flows:traced"\nslow_readers = "pace"\nwindow = 4\nwatchdog = "1s"'
    )
    node = launch(config)
    with stall(node, "w/s"):
        run = node.send("w/s", {"n": 200, "size": 100_000})
        held = node.wait_row("/w/sessions/s", backlog_len=4)
        node.wait_row("/w/processes/0", uptime_s=lambda seconds: seconds > 2.5)
        assert node.get(f"w/s/runs/{run}")["status"] == "running"
        assert node.rows()["/w/processes/0"]["pid"] == held["pid"]
    assert len(list(node.events("w/s"))) == 201


def test_a_paced_reader_that_takes_nothing_is_dropped_in_the_end(launch):
    node = launch('[worker.w]\nhandler = "flows:traced"\nslow_readers = "pace"\nwindow = 4')
    with stall(node, "w/s"):
        assert node.post("w/s", {"n": 200, "size": 100_000}, wait=1).elapsed.total_seconds() > 29


def test_a_lagging_reader_holds_nothing_back_and_misses_nothing(launch, either_store):
    node = launch('[worker.w]\nhandler = "flows:traced"', settings=either_store)
    stream = node.stream("w/s", {"n": 400, "size": 100_000})
    first = next(stream)
    assert node.wait_row("/w/sessions/s", state="idle")["backlog_len"] > 64
    assert [event.id for event in (first, *stream)] == list(range(401))


def test_stalled_readers_are_dropped_once_they_hold_too_much_between_them(launch):
    node = launch('[worker.w]\nhandler = "flows:traced"')
    with contextlib.ExitStack() as stack:
        readers = []
        for number in range(10):
            node.ask(f"w/{number}", {"n": 1, "size": 15_000_000})
            readers.append(stack.enter_context(stall(node, f"w/{number}")))
        node.ask("w/0", {"n": 0})
        node.wait_row("/w/sessions/0", backlog_len=0)
        with readers[0].makefile("rb") as rest:
            assert len(rest.read()) < 15_000_000
    assert [event.id for event in node.events("w/0")] == [0, 1, 2]
