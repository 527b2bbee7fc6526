"""Clients that send or read too slowly. Each test waits out the node's 30 s once, for many."""

import contextlib
import itertools
import threading

import psutil
import pytest

from harness import wait_for

from .wire import connect, get, held_by, response_on, rest_of, sending

CONFIG = """
[worker.w]
handler = "basics:echo"

[worker.steps]
handler = "flows:steps"
"""
LARGEST = f"Content-Length: {2**24}\r\n\r\n"
CHUNKED = "Transfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def every_half_second(stack, step):
    """Until the end of the test, or of the connection that the step uses."""
    over = threading.Event()

    def repeat():
        with contextlib.suppress(OSError):
            while not over.wait(0.5):
                step()

    (thread := threading.Thread(target=repeat)).start()
    stack.callback(thread.join)
    stack.callback(over.set)


def trickling(stack, connection, piece=b" "):
    stack.enter_context(connection)
    every_half_second(stack, lambda: connection.sendall(piece))
    return connection


def test_clients_that_stall_or_trickle_are_dropped_and_slow_ones_are_not(launch, stack):
    node = launch(CONFIG)
    (node.folder / "file").write_bytes(bytes(2**23))
    artifact = next(node.stream("steps/s", [["attach", "file"]])).data["url"]
    node.ask("w/large", "x" * 2**23)

    # These begin first, so they would be the first to go.
    slow_upload = trickling(stack, connect(node, CHUNKED), b"400\r\n" + b" " * 1024 + b"\r\n")
    slow_download = stack.enter_context(sending(node, get(artifact)))
    every_half_second(stack, lambda: slow_download.recv(2**13))
    stalled_stream = stack.enter_context(sending(node, get("/sessions/w/large/events")))

    fast_then_slow = connect(node, LARGEST)
    fast_then_slow.sendall(b" " * 15_000_000)
    bodies = [
        stack.enter_context(connect(node, "Content-Length: 10\r\n\r\n[")),
        trickling(stack, connect(node, LARGEST)),
        trickling(stack, fast_then_slow),
        trickling(stack, connect(node, CHUNKED + "1;extension="), b"x"),
        trickling(stack, connect(node, CHUNKED + "1\r\n1\r\n0\r\nTrailer: "), b"x"),
    ]
    refused = stack.enter_context(
        sending(node, b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\n")
    )
    assert response_on(refused).status == 405
    refused.sendall(b"1")
    others = [
        refused,
        stack.enter_context(connect(node)),
        trickling(stack, connect(node), b"\r\n"),
        trickling(stack, connect(node, "X: "), b"x"),
        trickling(stack, connect(node, f"Content-Length: {2**30}\r\n\r\n")),
        stack.enter_context(sending(node, get(artifact))),
        stack.enter_context(sending(node, get("/sessions/w/large/runs"))),
        stack.enter_context(sending(node, get("/sessions/w/large/runs") * 20)),
    ]
    assert [response_on(connection).status for connection in bodies] == [408] * len(bodies)
    wait_for(lambda: not held_by(node, bodies + others))
    kept = [slow_upload, slow_download, stalled_stream]
    assert held_by(node, kept) == kept
    slow_upload.sendall(b"1\r\n1\r\n0\r\n\r\n")
    assert response_on(slow_upload).status == 202


def test_uploads_that_trickle_give_their_memory_up_to_one_that_does_not(launch, stack):
    node, text = launch(CONFIG), "x" * (2**24 - 2)
    for _ in range(40):
        connection = connect(node, LARGEST)
        connection.sendall(b" " * (2**24 - 10_000))
        trickling(stack, connection, b" " * 10)
    assert psutil.Process(node.process.pid).memory_info().rss < 450 * 2**20
    assert node.ask("w/s", "small") == "small"
    # Well before they would be dropped for their pace alone.
    wait_for(lambda: node.post("w/s", text).status_code == 202, timeout=20, longest_pause=0.5)


def test_large_answers_that_nobody_reads_are_bounded_in_memory(launch, stack):
    node = launch(CONFIG)
    node.ask("w/large", "x" * 2**23)
    readers = []
    for _ in range(12):  # one at a time, so that the first is the first to stall
        readers.append(stack.enter_context(sending(node, get("/sessions/w/large/runs"))))
        assert response_on(readers[-1]).status == 200
    wait_for(lambda: "without completing" in node.log, timeout=20)  # as uvicorn puts it
    assert len(rest_of(readers[0])) < 2**23


def test_endless_trailers_are_refused(launch):
    with connect(launch(CONFIG), CHUNKED + "0\r\n") as connection:
        connection.sendall(b"X: y\r\n" * 1_000_000)
        assert response_on(connection).status == 431


def test_a_pipeline_is_answered_in_order_up_to_a_depth(launch):
    node = launch(CONFIG)
    requests = b"".join(get(f"/sessions/w/s{number}") for number in range(100))
    with sending(node, requests) as connection:
        answers = rest_of(connection).split(b"HTTP/1.1 ")[1:]
    assert len(answers) == 32
    assert all(b"w/s%d'" % n in answer for n, answer in zip(itertools.count(), answers))
    assert b"connection: close" in answers[-1]


def test_a_stream_with_a_request_behind_it_ends_when_its_client_leaves(launch):
    node = launch('[worker.w]\nhandler = "basics:chat"\nslow_readers = "pace"\nwindow = 2')
    with sending(node, get("/sessions/w/s/events?follow=1") + get("/healthz")) as connection:
        assert response_on(connection).status == 200
    assert node.ask("w/s") == "generated 20 tokens"
    assert "Traceback" not in node.log
