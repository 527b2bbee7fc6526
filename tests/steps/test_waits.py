"""Sleeps and signals: parking, waking, and what reaches a parked run."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace

import pytest

from harness import shown, wait_for
from harness.stores import stored
from supervisord_lite.runtime import wire
from supervisord_lite.supervisor.core.records import Step
from supervisord_lite.supervisor.sessions.dispatch.steps import StepRecorder
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.store.schema import SIGNALS, STEPS

APPROVAL = [["step", "plan"], ["emit", "asking"], ["wait", "approval"], ["step", "pay"]]


def test_a_run_waits_with_no_process_keeps_its_session_and_outlasts_the_node(start):
    node = start("mailbox = 1")
    run = node.send("w/s", APPROVAL)
    assert node.wait_run("w/s", run, "parked")["waiting_for"] == "signal:approval"
    behind = node.send("w/s", [["step", "behind"]])
    assert node.ask("w/another", []) == []
    node.kill()
    node.start()
    rows = node.rows()
    assert (rows["/w"]["parked"], rows["/w/sessions/s"]["state"]) == (1, "parked")
    metrics = node.http.get("/metrics").text
    assert 'runs_parked{worker="w"} 1.0' in metrics
    assert 'mailbox_depth{worker="w"} 1.0' in metrics
    answer = node.signal("w/s", "approval", {"ok": True})
    assert (answer.status_code, answer.json()["run"]) == (202, run)
    node.wait_run("w/s", behind, "done")
    found = node.get(f"w/s/runs/{run}")
    assert (found["result"], found["attempts"]) == (["PLAN", {"ok": True}, "PAY"], 1)
    assert node.lines("calls") == ["plan", "pay", "behind"]
    assert [event.event for event in node.events("w/s", run=run)] == ["token", "done"]


def test_a_signal_may_come_early_and_be_repeated_but_not_changed(start):
    node = start()
    assert node.signal("w/s", "go").json()["error"]["reason"] == "no_open_run"
    first, second = node.send("w/s", [["gate", "gate"]]), node.send("w/s", [["wait", "a/b"]])
    assert node.signal("w/s", "a%2Fb", {"x": 1, "y": 2}, run=second).status_code == 202
    assert node.signal("w/s", "a%2Fb", {"y": 2, "x": 1}, run=second).status_code == 202
    changed = node.signal("w/s", "a%2Fb", 0, run=second)
    assert (changed.status_code, changed.json()["error"]["reason"]) == (409, "signal_conflict")
    assert node.signal("w/another", "go", run=first).status_code == 409
    assert node.signal("w/s", "a%00b").json()["error"]["reason"] == "bad_signal_name"
    node.touch("gate")
    assert node.wait_run("w/s", second, "done")["result"] == [{"x": 1, "y": 2}]
    for run in (first, "unknown", "%00"):
        assert node.signal("w/s", "go", run=run).status_code == 409


def test_signals_that_no_one_waits_for_are_limited(start):
    node = start(settings={"limits.signals": 2})
    run = node.send("w/s", [["wait", "go"]])
    node.wait_run("w/s", run, "parked")
    assert [node.signal("w/s", name).status_code for name in ("a", "b", "c", "go")] == [
        202,
        202,
        429,
        202,
    ]


def test_a_restart_neither_shortens_nor_restarts_a_sleep(start):
    node = start()
    run = node.send("w/s", [["sleep", "nap", "2s"]])
    due = node.wait_run("w/s", run, "parked")["runnable_at"]
    node.kill()
    [nap] = node.start().wait_run("w/s", run, "done")["steps"]
    assert nap["times"]["due"] == due
    started, finished = (datetime.fromisoformat(nap["times"][n]) for n in ("started", "finished"))
    assert (finished - started).total_seconds() >= 1.99


@pytest.mark.parametrize("timeout", [0, "10ms", "800ms"])
def test_a_timeout_is_the_same_in_every_attempt(start, timeout):
    node = start()
    run = node.send("w/s", [["try", "wait", "go", timeout], ["gate", "gate"], ["crash", "kill", 1]])
    node.wait_file("at-gate")
    node.signal("w/s", "go", "late")
    node.touch("gate")
    assert node.wait_run("w/s", run, "done")["result"] == ["timeout"]


@pytest.mark.parametrize("how", ["cancel", "deadline", "run_timeout", "delete"])
def test_an_ending_reaches_a_parked_run(start, how):
    node = start('run_timeout = "1s"' * (how == "run_timeout"))
    events = node.stream("w/s", APPROVAL, **({"timeout": "1s"} if how == "deadline" else {}))
    assert next(events).data == "asking"
    if how in ("cancel", "delete"):
        node.wait_row("/w/sessions/s", state="parked")
        node.signal("w/s", "unread")
        node.http.post("/sessions/w/s/cancel") if how == "cancel" else node.http.delete(
            "/sessions/w/s"
        )
    reason = {"cancel": "cancelled", "delete": "deleted"}.get(how, "deadline")
    assert next(events).data["reason"] == reason
    if how == "delete":
        wait_for(lambda: stored(node, STEPS) == stored(node, SIGNALS) == [])
    assert (node.ask("w/s", []), node.rows()["/w"]["parked"]) == ([], 0)


def test_any_of_a_runs_waits_wakes_it(start):
    node = start(config='[worker.w]\nhandler = "durable:any_of"\n')
    run = node.send("w/s", ["yes", "no"])
    node.wait_run("w/s", run, "parked")
    node.signal("w/s", "no", 1)
    assert node.wait_run("w/s", run, "done")["result"] == {"no": 1}


def test_a_run_parks_though_the_cancelled_loser_of_a_race_has_ended_since(start):
    node = start(config='[worker.w]\nhandler = "durable:waits_after_a_race"\n')
    run = node.send("w/s")
    assert node.wait_run("w/s", run, "parked")["waiting_for"] == "signal:go"
    node.signal("w/s", "go", 1)
    assert node.wait_run("w/s", run, "done")["result"] == 1
    assert 'queue_seconds_count{worker="w"} 1.0' in node.http.get("/metrics").text


def test_a_step_that_is_cancelled_as_it_is_stored_gives_its_result_to_the_next_call(start):
    node = start(config='[worker.w]\nhandler = "durable:cancels_a_finished_step"\n')
    assert (node.ask("w/s"), node.lines("calls")) == ("A", ["a"])


def test_waits_that_end_together_are_answered_in_the_order_of_their_replay():
    names, submitted, replies = [f"wait {number}" for number in range(20)], [], []
    recorder = SimpleNamespace(submit=lambda _, reply: submitted.append(reply))
    recorder.has_finished_a_step = False
    channel = SimpleNamespace(control=replies.append)
    steps = StepRecorder(do.Claim("w/s", 1), "run", recorder, channel, 1, lambda: None)
    for name in names:
        steps.take(wire.Wait(1, name))
    steps.flush()
    ended = [Step("run", name, n, "sleep", "done", turn=7) for n, name in enumerate(names)]
    submitted[0](do.Records(ended[::-1]))
    assert [reply.name for reply in replies] == names


def test_a_send_before_a_wait_is_delivered_then_and_once(start):
    node = start(others=True)
    run = node.send("w/s", [["send", "all", "s", 1], ["wait", "go"], ["crash", "kill", 1]])
    node.wait_run("w/s", run, "parked")
    assert node.ask("all/s", 2) == [1, 2]
    node.signal("w/s", "go")
    node.wait_run("w/s", run, "done")
    assert node.ask("all/s", 3) == [1, 2, 3]


def test_a_waiting_run_does_not_hold_up_a_stop_or_trip_the_watchdog(start):
    node = start('watchdog = "300ms"\nstop.timeout = "1h"')
    run = node.send("w/s", APPROVAL)
    node.wait_file("calls")
    assert node.stop() == 0
    node.start().signal("w/s", "approval")
    assert node.wait_run("w/s", run, "done")["attempts"] == 1


@pytest.mark.timeout(400)
def test_a_thousand_runs_wait_at_once_in_one_process_and_outlast_a_kill(start):
    node = start(settings={"sync": "os"})  # or thousands of fsyncs in a row would set its time
    sessions = [f"w/{number}" for number in range(1000)]
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda session: node.send(session, APPROVAL), sessions))
        wait_for(lambda: node.rows()["/w"]["parked"] == 1000, timeout=200, longest_pause=0.5)
        node.kill()
        node.start()
        list(pool.map(lambda session: node.signal(session, "approval", session), sessions))
        ends = list(pool.map(lambda s, run: node.wait_run(s, run, "done"), sessions, runs))
    assert [end["result"][1] for end in ends] == sessions
    assert sorted(node.lines("calls")) == ["pay"] * 1000 + ["plan"] * 1000


BEFORE = """
from durable import words, work

def handler(ctx, message):
    ctx.step("kept", work, "kept")
    ctx.step("removed", words, "removed", 1)
    yield "asking"
    return ctx.wait("go")
"""


def test_a_deploy_may_add_and_remove_steps_under_a_parked_run(start):
    node = start(config='[worker.w]\nhandler = "app:handler"\n', files={"app.py": BEFORE})
    run = node.send("w/s")
    node.wait_run("w/s", run, "parked")
    after = BEFORE.replace('"removed", words, "removed"', '"added", words, "added"')
    (node.folder / "app.py").write_text(after)
    assert node.cli("restart", "w").returncode == 0
    node.signal("w/s", "go", 1)
    assert node.wait_run("w/s", run, "done")["result"] == 1
    assert node.lines("calls") == ["kept", "removed", "added"]
    assert shown(node.events("w/s", run=run)) == ["removed0", "asking", "added0"]


def test_the_command_line_shows_a_parked_run_and_signals_it(launch):
    node = launch('[worker.w]\nhandler = "durable:script"')
    run = node.send("w/s", APPROVAL)
    node.wait_run("w/s", run, "parked")
    status, text = node.cli("status").stdout, node.cli("runs", "show", run).stdout
    assert ("1 parked" in status, "waits for the signal 'approval'" in status) == (True, True)
    assert "parked for the signal 'approval'" in text
    assert [line.split()[:3] for line in text.splitlines()[-2:]] == [
        ["plan", "step", "done"],
        ["approval", "signal", "waiting"],
    ]
    assert run in node.cli("sessions", "signal", "w", "s", "approval", "-1").stdout
    assert node.wait_run("w/s", run, "done")["result"][1] == -1
    late = node.cli("sessions", "signal", "w", "s", "approval")
    assert (late.returncode, "no open run" in late.stderr) == (1, True)
    steps = json.loads(node.cli("runs", "show", run, "--from", 2, "--json").stdout)["steps"]
    assert [step["name"] for step in steps] == ["pay"]
