"""`?last=1`: a streamed answer with only the run's terminal event."""

import json

from harness import wait_for

CHAT = '[worker.chat]\nhandler = "basics:chat_async"\n'
NDJSON = {"Accept": "application/x-ndjson"}


def asking(node, message, path="/sessions/chat/s", **headers):
    return node.http.stream("POST", f"{path}?last=1", json=message, headers=NDJSON | headers)


def only_record(response):
    (line,) = response.read().split(b"\n")[:-1]
    return json.loads(line)


def test_it_gives_the_terminal_event_alone(launch):
    node = launch(CHAT)
    with asking(node, {"n": 3}, "/jobs/chat") as response:
        record = only_record(response)
    assert (record["id"], record["event"], record["data"]) == (3, "done", ["generated 3 tokens"])
    assert record["run"] == response.headers["X-Run-Id"]
    assert (
        node.http.get(f"/runs/{record['run']}").json()["session"]
        == response.headers["X-Session-Id"]
    )
    with asking(node, {"n": 1}, Accept="text/event-stream") as response:
        assert response.read() == b'id: 1\nevent: done\ndata: "generated 1 tokens"\n\n'


def test_a_long_run_is_named_before_it_ends_and_a_repeat_names_the_same(launch, either_store):
    node = launch(CHAT, settings=either_store)
    message, key = {"pause_at": 1}, {"Idempotency-Key": "k"}
    with asking(node, message, **key) as first, asking(node, message, **key) as repeat:
        run = node.get("chat/s")["run"]
        assert [first.headers["X-Run-Id"], repeat.headers["X-Run-Id"]] == [run, run]
        node.http.post("/sessions/chat/s/cancel")
        assert [only_record(one)["event"] for one in (first, repeat)] == ["cancelled"] * 2
    with asking(node, message, **key) as late:
        assert (late.headers["X-Run-Id"], only_record(late)["event"]) == (run, "cancelled")


def test_a_refusal_has_its_status_and_a_stop_is_told_in_the_stream(launch):
    node = launch(CHAT + "autostart = false\nmailbox = 1")
    with asking(node, None) as accepted:
        wait_for(lambda: node.get("chat/s")["mailbox_len"] == 1)
        with asking(node, None) as refused:
            assert refused.status_code == 429
        node.process.terminate()
        assert only_record(accepted)["error"]["reason"] == "stopping"
