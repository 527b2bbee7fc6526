"""Quick runs are lined up in their process. Nothing that a user can see may depend on that."""

import json

import pytest

from harness import wait_for
from supervisord_lite.supervisor.cli.remote import call

STEPS = '[worker.w]\nhandler = "flows:steps"\n'
NOTED = [["note", "ran"]]


def send_all(node, messages):
    lines = "\n".join(map(json.dumps, messages))
    return node.http.post("/jobs/w/batch", content=lines).json()["runs"]


def ends(node, runs):
    found = []
    while len(found) < len(runs):
        found += node.http.post("/runs/results", json=runs[len(found) :]).json()["runs"]
    return [run["status"] for run in found]


def with_quick_runs(launch, config=STEPS):
    node = launch(config)
    ends(node, send_all(node, [[]] * 300))
    return node


@pytest.mark.parametrize("how", ["kill", "raise"])
def test_a_crash_is_charged_to_its_own_run_and_none_behind_it_shares_its_process(launch, how):
    node = with_quick_runs(launch)
    (node.folder / "open").touch()
    shows_pid = [["wait", "open"], *NOTED]
    runs = send_all(node, [shows_pid] * 50 + [[["crash", how, 1]]] + [shows_pid] * 50)
    assert ends(node, runs) == ["done"] * 101
    attempts = [node.http.get(f"/runs/{run}").json()["attempts"] for run in runs]
    assert attempts == [1] * 50 + [2] + [1] * 50
    ran, pids = node.lines("ran"), node.lines("at-open")
    assert ran[:50] == runs[:50]
    assert sorted(ran[50:]) == sorted(runs[51:])
    assert set(pids[:50]).isdisjoint(pids[50:])


def test_runs_behind_a_slow_one_go_to_another_process(launch):
    node = with_quick_runs(launch, STEPS + "processes = 2")
    runs = send_all(node, [NOTED] * 20 + [[["wait", "gate"]]] + [NOTED] * 200)
    slow = runs.pop(20)
    assert ends(node, runs) == ["done"] * 220
    node.touch("gate")
    assert ends(node, [slow]) == ["done"]
    assert sorted(node.lines("ran")) == sorted(runs)


def test_runs_that_are_cancelled_behind_a_slow_one_never_execute(launch):
    node = with_quick_runs(launch)
    slow, *rest = send_all(node, [[["wait", "gate"]]] + [NOTED] * 100)
    cancelled = node.http.post("/runs/cancel", json=rest[::2]).json()["runs"]
    assert sorted(cancelled) == sorted(rest[::2])
    node.touch("gate")
    assert ends(node, [slow, *rest]) == ["done"] + ["cancelled", "done"] * 50
    assert sorted(node.lines("ran")) == sorted(rest[1::2])


def test_a_graceful_stop_runs_each_job_once(launch):
    node = with_quick_runs(launch)
    runs = send_all(node, [NOTED] * 1000)
    wait_for(lambda: (node.folder / "ran").exists(), longest_pause=0.001)
    node.stop()
    assert ends(node.start(), runs) == ["done"] * 1000
    assert sorted(node.lines("ran")) == sorted(runs)


def test_each_run_keeps_what_it_printed(launch):
    node = with_quick_runs(launch)
    runs = send_all(node, [[["print", number]] for number in range(100)])
    ends(node, runs)
    config = node.folder / "supervisord-lite.toml"
    logs = [call(config, "show_run", run=run, steps_from=0)["logs"] for run in runs]
    assert [[line["text"] for line in log] for log in logs] == [[str(n)] for n in range(100)]


def test_no_run_is_given_the_state_of_another_session(launch):
    """When one process goes idle, the other's line is broken up with some results still unread."""
    node = with_quick_runs(launch, STEPS + "processes = 2")
    for number in range(15):
        node.ask(f"w/full-{number}", [["add", "secret"]])
    sends = [
        ["send", "w", f"{kind}-{number}", message]
        for number in range(15)
        for kind, message in [("empty", [["note_state"]]), ("full", [["fail", "no"]])]
    ]
    node.ask("w/sender", sends * 30)
    wait_for(lambda: len(node.lines("states")) == 15 * 30)
    assert set(node.lines("states")) == {"{}"}


def test_claims_that_are_given_back_behind_a_slow_run_keep_their_order(launch):
    """The node has claimed runs ahead, at different times, when it finds that one is slow."""
    node = with_quick_runs(launch)
    runs = send_all(node, [NOTED] * 100 + [[["wait", "gate"]]] + [NOTED] * 300)
    slow = runs.pop(100)
    wait_for(lambda: (node.folder / "at-gate").exists())
    running = {"status": "running", "worker": "w"}
    wait_for(lambda: len(node.http.get("/runs", params=running).json()["runs"]) == 1)
    node.touch("gate")
    assert ends(node, [slow, *runs]) == ["done"] * 401
    assert node.lines("ran") == runs
