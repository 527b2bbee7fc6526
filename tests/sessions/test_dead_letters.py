"""A failed run outlasts its events, and hands its idempotency key on to its retry."""

import json

import pytest

from harness import wait_for
from harness.stores import stored
from supervisord_lite.supervisor.store.schema import CHECKPOINTS, CRASHES, RUNS

PAGES = '[worker.w]\nhandler = "flows:pages"\nrestart.max_restarts = 0\n'
STUCK = {"pages": 4, "stuck_at": 2}
KEY = {"Idempotency-Key": "k"}


def listed(node):
    [letters] = json.loads(node.cli("dead-letters", "--json").stdout)
    return [(row["run"], row["reason"]) for row in letters["letters"]]


def fail_and_expire(node):
    run = node.post("w/s", STUCK, KEY, wait=1).json()["run"]
    wait_for(lambda: node.get("w/s")["first_id"] == 3)
    return run


def test_a_dead_letter_outlasts_its_events_with_message_checkpoint_and_traceback(
    launch, either_store
):
    node = launch(PAGES + 'keep_events = "100ms"', settings=either_store)
    run = fail_and_expire(node)
    assert listed(node) == [(run, "max_restarts")]
    view = node.get(f"w/s/runs/{run}")
    assert (view["message"], view["error"]["reason"]) == (STUCK, "max_restarts")
    assert node.http.get(view["events"]).status_code == 410
    assert "RuntimeError: stuck" in node.cli("runs", "show", run).stdout

    node.touch("mended")
    assert "retried 1" in node.cli("dead-letters", "retry", "--run", run).stdout
    wait_for(lambda: node.get("w/s")["next_id"] == 6)
    assert node.get("w/s/state") == {"pages": 4}


def test_the_key_of_a_failed_run_goes_with_its_events(launch):
    node = launch(PAGES + 'keep_events = "100ms"')
    run = fail_and_expire(node)
    assert node.post("w/s", STUCK, KEY).json()["run"] != run


@pytest.mark.parametrize("by", ["keep_failed", "purge", "DELETE"])
def test_a_dead_letter_leaves_nothing_behind_in_the_end(launch, either_store, by):
    config = PAGES + 'keep_events = "100ms"\n'
    node = launch(config, settings=either_store)
    fail_and_expire(node)
    if by == "keep_failed":
        node.configure(config + 'keep_failed = "100ms"')
        node.cli("reload").check_returncode()
    elif by == "purge":
        node.cli("dead-letters", "purge").check_returncode()
    else:
        node.http.delete("/sessions/w/s").raise_for_status()
    wait_for(lambda: not stored(node, RUNS))
    assert listed(node) == stored(node, CHECKPOINTS) == stored(node, CRASHES) == []


def test_a_short_keep_failed_leaves_the_run_with_its_events(launch):
    node = launch(PAGES + 'keep_failed = "100ms"')
    run = node.post("w/s", STUCK, wait=1).json()["run"]
    wait_for(lambda: not listed(node))
    assert node.get(f"w/s/runs/{run}")["error"]["reason"] == "max_restarts"


def test_a_key_gives_the_outcome_of_the_last_retry_and_the_runs_name_each_other(
    launch, either_store
):
    node = launch(PAGES, settings=either_store)
    first = node.post("w/s", STUCK, KEY, wait=1).json()["run"]
    node.cli("dead-letters", "retry").check_returncode()
    second = node.post("w/s", STUCK, KEY, wait=1).json()["run"]
    node.touch("mended")
    node.cli("dead-letters", "retry").check_returncode()
    answer = node.post("w/s", STUCK, KEY, wait=1)
    third = answer.json()["run"]

    assert answer.status_code == 200
    assert [(r["retry_of"], r["run"], r["retried_as"]) for r in node.get("w/s/runs")["runs"]] == [
        (None, first, second),
        (first, second, third),
        (second, third, None),
    ]
    assert node.post("w/s", {"pages": 1}, KEY).status_code == 409
    assert listed(node) == []
