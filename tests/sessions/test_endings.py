"""Cancels, deadlines and DELETE: every run ends exactly once."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from harness import alive, wait_for

CHAT = '[worker.chat]\nhandler = "basics:chat"\n'
STEPS = '[worker.w]\nhandler = "flows:steps"\n'
COUNT = '[worker.n]\nhandler = "basics:count"\n'


def cancel(node, session, **params):
    return node.http.post(f"/sessions/{session}/cancel", params=params).json()["cancelled"]


def test_what_the_client_saw_stays_and_one_cancelled_follows(launch, either_store):
    node = launch(CHAT, settings=either_store)
    stream = node.stream("chat/s", {"n": 10**6, "delay": 0.002})
    seen = list(islice(stream, 5))
    assert cancel(node, "chat/s")
    seen += stream
    assert [event.event for event in seen] == ["token"] * (len(seen) - 1) + ["cancelled"]
    assert seen[-1].data.keys() == {"run", "reason", "message"}
    assert list(node.events("chat/s")) == seen
    assert not cancel(node, "chat/s")
    assert node.rows()["/chat"]["restarts"] == 0


@pytest.mark.parametrize("handler", ["flood", "flood_async"])
def test_a_cancel_gets_through_a_flood_and_finally_may_checkpoint(launch, handler):
    node = launch(f'[worker.w]\nhandler = "flows:{handler}"\nstop.timeout = "1h"')
    run = node.send("w/s")
    wait_for(lambda: node.get("w/s")["next_id"] > 1000)
    assert cancel(node, "w/s")
    wait_for(lambda: node.get(f"w/s/runs/{run}")["status"] == "cancelled")
    assert node.get("w/s/state") == {"cleaned_up": True}


def test_a_task_that_never_awaits_does_not_hold_up_the_others(launch):
    node = launch('[worker.w]\nhandler = "flows:flood_async"')
    node.send("w/flood")
    assert [event.data for event in node.stream("w/other", "hello")] == ["hello", None]


@pytest.mark.parametrize("handler", ["polls", "sleeps"])
def test_a_silent_step_sees_the_cancel(launch, handler):
    node = launch(f'[worker.w]\nhandler = "flows:{handler}"\nstop.timeout = "1h"')
    stream = node.stream("w/s")
    next(stream)
    cancel(node, "w/s")
    assert [event.event for event in stream] == ["cancelled"]


def test_a_handler_that_ignores_a_cancel_is_killed_and_the_next_run_is_clean(launch):
    node = launch(STEPS + 'processes = 2\nstop.timeout = "100ms"\nrestart.max_restarts = 0')
    with ThreadPoolExecutor() as pool:
        first = pool.submit(node.post, "w/s", [["add", "lost"], ["wait", "ever"]], wait=1)
        pid = int(node.wait_file("at-ever"))
        cancel(node, "w/s")
        assert node.ask("w/s", [["add", "n"]]) == {"n": 1}
        assert not alive(pid)
        assert first.result().status_code == 409


def test_nothing_of_a_cancelled_run_reaches_the_next_in_its_process(launch):
    node = launch(STEPS)
    node.send("w/a", [["wait", "gate"], ["add", "late"], ["yield", "late"], ["yield", "later"]])
    node.wait_file("at-gate")
    cancel(node, "w/a")
    second = node.send("w/a", [["yield", "mine"]])
    node.touch("gate")
    assert [event.data for event in node.events("w/a", run=second)] == ["mine", {}]


def test_a_cancel_that_was_acknowledged_wins_over_done_and_survives_a_kill(launch):
    node = launch(COUNT + 'stop.timeout = "1h"')
    for session, gate in (("a", "first"), ("b", "second")):
        node.send(f"n/{session}", {"gate": gate})
        node.wait_file(f"at-{gate}")
        assert cancel(node, f"n/{session}")
        node.touch("first")
    node.kill()
    node.start()
    for session in "ab":
        assert [event.event for event in node.events(f"n/{session}")] == ["cancelled"]
        assert node.get(f"n/{session}/state") == {}


def test_cancels_that_race_with_quick_runs_leave_state_and_log_in_step(launch, either_store):
    node = launch(COUNT + "mailbox = 1000", settings=either_store)

    def send_and_cancel(number):
        run = node.send("n/s")
        return run if number % 3 == 0 and cancel(node, "n/s", run=run) else None

    with ThreadPoolExecutor(8) as pool:
        cancelled = set(pool.map(send_and_cancel, range(300))) - {None}
    events = list(node.events("n/s"))
    assert {event.data["run"] for event in events if event.event == "cancelled"} == cancelled
    assert [e.data for e in events if e.event == "done"] == list(range(1, 301 - len(cancelled)))


def test_a_waiting_run_can_end_while_another_streams(launch, either_store):
    node = launch(CHAT, settings=either_store)
    first = node.send("chat/s", {"n": 4, "pause_at": 2})
    wait_for(lambda: node.get("chat/s")["next_id"] == 2)
    second = node.send("chat/s")
    assert cancel(node, "chat/s", run=second)
    assert node.post("chat/s", wait=1, timeout="20ms").json()["error"]["reason"] == "deadline"
    node.touch("gate")
    assert [event.id for event in node.events("chat/s", run=first)] == [0, 1, 4, 5, 6]
    assert [(e.id, e.event) for e in node.events("chat/s", run=second)] == [(2, "cancelled")]


@pytest.mark.parametrize(
    ("setting", "params"), [("", {"timeout": "1s"}), ('run_timeout = "200ms"', {})]
)
def test_an_overdue_run_fails_at_once_and_the_next_waits_for_its_attempt(launch, setting, params):
    node = launch(STEPS + f'processes = 2\nstop.timeout = "1h"\n{setting}')
    response = node.post(
        "w/s", [["wait", "gate"], ["add", "late"], ["note", "order"]], wait=1, **params
    )
    assert (response.status_code, response.json()["error"]["reason"]) == (500, "deadline")
    second = node.send("w/s", [["note", "order"]])
    node.ask("w/other", [])
    node.touch("gate")
    assert [event.data for event in node.events("w/s", run=second)] == [{}]
    assert node.wait_file("order").split() == [response.json()["run"], second]


def test_a_deadline_in_the_past_never_runs(launch):
    node = launch(STEPS)
    response = node.http.post(
        "/sessions/w/s?wait=1&deadline=2001-01-01T01:00:00+01:00", content="[]"
    )
    assert response.json()["error"]["reason"] == "deadline"
    assert node.get("w/s/runs")["runs"][0]["attempts"] == 0


def test_a_deadline_survives_a_restart(launch):
    node = launch(STEPS + "autostart = false")
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=1)
    node.send("w/s", [], deadline=soon.isoformat())
    node.kill()
    assert [event.data["reason"] for event in node.start().events("w/s")] == ["deadline"]


def test_delete_cancels_and_forgets_and_ids_go_on(launch, either_store):
    node = launch('[worker.w]\nhandler = "flows:polls"\n' + COUNT, settings=either_store)
    key = {"Idempotency-Key": "k"}
    node.post("n/s", {"by": 5}, key, wait=1)
    node.send("w/s")
    node.send("w/s")
    stream = node.events("w/s")
    next(stream)
    assert [node.http.delete(f"/sessions/{s}").status_code for s in ("w/s", "n/s")] == [204, 204]
    assert [event.event for event in stream] == ["cancelled", "cancelled"]
    for path in ("", "/state", "/runs", "/events"):
        assert node.http.get(f"/sessions/n/s{path}").status_code == 404
    assert node.post("n/s", {"by": 1}, key, wait=1).json()["result"] == 1
    assert list(node.events("n/s")) == [(1, "done", 1)]
    assert len(node.get("n/s/runs")["runs"]) == 1
    assert node.http.get("/sessions/n/s/events?from=0").status_code == 410


def test_a_cancel_that_was_acknowledged_wins_over_a_refused_send(launch):
    node = launch(STEPS)
    node.send("w/s", [["wait", "gate"], ["send", "nobody", "s", 1], ["checkpoint"]])
    node.wait_file("at-gate")
    assert cancel(node, "w/s")
    node.touch("gate")
    assert [event.event for event in node.events("w/s")] == ["cancelled"]


@pytest.mark.parametrize("by", ["cancel", "deadline"])
def test_a_run_that_is_stopped_before_it_began_never_begins(launch, either_store, by):
    node = launch(STEPS, settings=either_store)
    for _ in range(50):  # so that the node expects runs to be quick, and claims ahead
        node.ask("w/warm", [])
    node.send("w/busy", [["wait", "gate"]])
    node.wait_file("at-gate")
    noted, limit = [["note", "ran"]], {"timeout": "20ms"} if by == "deadline" else {}
    first, second = node.send("w/s", noted), node.send("w/s", noted, **limit)
    third, alone = node.send("w/s", noted), node.send("w/alone", noted, **limit)
    for session, run in ("w/s", second), ("w/alone", alone):
        assert by == "deadline" or cancel(node, session, run=run)
        [end] = node.events(session, run=run)
        assert end.data["reason"] == by.replace("cancel", "cancelled")
    node.touch("gate")
    assert node.ask("w/s", []) == node.ask("w/alone", []) == {}
    assert node.wait_file("ran").split() == [first, third]
    assert [run["attempts"] for run in node.get("w/s/runs")["runs"]] == [1, 0, 1, 1]
    assert by == "deadline" or node.get(f"w/alone/runs/{alone}")["attempts"] == 0


def test_a_kill_of_the_node_repeats_at_most_the_run_that_was_under_way(launch, either_store):
    node = launch(STEPS + "mailbox = 1000\nautostart = false", settings=either_store | {"lease": 2})
    runs = [node.send("w/s", [["note", "ran"]]) for _ in range(300)]
    node.cli("start", "w")
    wait_for(lambda: len(node.wait_file("ran").split()) > 100, longest_pause=0.001)
    node.kill()
    node.start().cli("start", "w")
    node.ask("w/s", [])
    ran = node.wait_file("ran").split()
    assert list(dict.fromkeys(ran)) == runs
    assert len(ran) <= len(runs) + 1
