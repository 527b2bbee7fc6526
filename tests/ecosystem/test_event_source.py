"""Chromium's own EventSource, on a page of another origin, with a signed URL and no token."""

import os
import signal
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import wait_for

LISTEN = """url => {
    window.seen = [];
    window.source = new EventSource(url);
    for (const name of ["token", "done"]) {
        source.addEventListener(name, e => seen.push([e.lastEventId, JSON.parse(e.data)]));
    }
}"""
CLOSED = "source.readyState === EventSource.CLOSED"


@pytest.fixture
def origin(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_it_outlives_the_worker_and_the_supervisor_and_then_stops_by_itself(own_node, page, origin):
    node = own_node(allowed_origins=[origin])
    steps = ["a", {"wait": "one"}, "b\r\n\u2028", {"wait": "two"}, "c"]
    link = node.post("talk/s", {"steps": steps, "result": "end"}).json()["events"]
    page.goto(origin)
    page.evaluate(LISTEN, node.url + link)
    wait_for(lambda: page.evaluate("seen.length === 1"))
    os.kill(int(node.wait_file("at-one")), signal.SIGKILL)
    node.touch("one")
    wait_for(lambda: page.evaluate("seen.length === 2"))
    node.kill()
    node.touch("two")
    node.start()
    wait_for(lambda: page.evaluate(CLOSED))
    assert page.evaluate("seen") == [["0", "a"], ["1", "b\r\n\u2028"], ["2", "c"], ["3", "end"]]


def test_a_page_of_an_origin_that_is_not_allowed_reads_nothing(node, page, origin):
    link = node.post("talk/s", {"steps": ["secret"]}).json()["events"]
    page.goto(origin)
    page.evaluate(LISTEN, node.url + link)
    wait_for(lambda: page.evaluate(CLOSED))
    assert page.evaluate("seen") == []
