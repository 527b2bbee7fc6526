"""`ready.command` and `on_failure`."""

import json

import pytest
from supervision.tools import (
    NO_BACKOFF,
    command,
    crash,
    exits,
    group,
    lines_of,
    program,
    puppet,
    running,
    worker,
)

from harness import alive, wait_for

REPORT = 'echo "$SUPERVISORD_LITE_NAME/$SUPERVISORD_LITE_INDEX $SUPERVISORD_LITE_FAILURE" >> alerts'


def shell(key, script):
    return f"{key} = {json.dumps(['sh', '-c', script])}"


def test_a_program_is_ready_once_its_command_succeeds_in_its_folder_with_its_variables(make_node):
    check = shell("ready.command", 'echo "no $GATE yet"; test -e "$GATE"')
    first = program("db", "sleep 600", check, 'directory = "sub"', 'env.GATE = "gate"')
    node = make_node(first + puppet("app", 'depends_on = ["db"]'))
    (node.folder / "sub").mkdir()
    node.start().wait_row("/db", note=lambda note: "status 1: no gate yet" in (note or ""))
    assert node.rows()["/app"]["pid"] is None
    node.touch("sub/gate")
    assert running(node, "/app")
    assert node.cli("logs", "db").stdout == ""


def test_a_ready_command_that_hangs_ends_with_its_program(launch):
    node = launch(
        program("p", "sleep 600", shell("ready.command", "sleep 600 & echo $! > c; wait"))
    )
    [descendant] = lines_of(node, "c")
    command(node, "stop", "p")
    assert not alive(int(descendant))


def test_a_ready_command_that_is_missing_is_named(launch):
    node = launch(program("p", "sleep 600", 'ready.command = "no-such-check"'))
    row = node.wait_row("/p", note=lambda note: "can't run 'no-such-check'" in (note or ""))
    assert row["state"] == "starting"


def test_the_ready_command_is_the_watchdogs_sign_of_life(launch):
    check = shell("ready.command", "echo >> checks; test ! -e sick")
    node = launch(program("p", "sleep 600", check, "watchdog = 1", 'restart.when = "never"'))
    lines_of(node, "checks", 7)  # more than a period's worth
    assert node.rows()["/p"]["state"] == "running"
    node.touch("sick")
    node.wait_row("/p", state="failed")
    assert exits(node, "/p")[-1]["cause"] == "watchdog"


@pytest.mark.parametrize(
    "policy",
    [
        'restart.when = "never"',
        "restart.max_restarts = 2",
        'restart = { max_restarts = 1, on_exhausted = "1h" }',
    ],
)
def test_on_failure_runs_once_when_a_program_is_given_up(launch, policy):
    hook = shell("on_failure", REPORT)
    others = program("good", "true", hook) + puppet("stopped", hook)
    node = launch(program("p", "exit 3", policy, hook) + others)
    lines_of(node, "alerts")
    assert node.stop() == 0
    assert node.lines("alerts") == ["p/0 it exited with status 3"]


def test_the_node_waits_for_on_failure_before_it_exits(make_node):
    hook = shell("on_failure", f"until [ -e gate ]; do sleep 0.02; done; {REPORT}")
    policy = 'restart = { max_restarts = 0, on_exhausted = "exit" }'
    node = make_node(program("p", "true", 'directory = "missing"', policy, hook)).launch()
    wait_for(lambda: "stopping: p has spent" in node.log)
    node.touch("gate")
    assert node.process.wait(30) == 1
    assert "does not exist" in node.lines("alerts")[0]


def test_a_group_that_fails_reports_each_member(launch):
    members = puppet("a", NO_BACKOFF) + puppet("b")
    config = members + group("g", ["a", "b"], "one_for_all", "restart.max_restarts = 0")
    node = launch(config, settings={"on_failure": ["sh", "-c", REPORT]})
    running(node, "/b")
    crash(node, "/a")
    why = "its group g has spent its restart budget"
    assert sorted(lines_of(node, "alerts", 2)) == [f"a/0 {why}", f"b/0 {why}"]


def test_a_workers_on_failure_is_logged_with_its_own_failure(launch):
    hook = shell("on_failure", 'echo "alert: $SUPERVISORD_LITE_FAILURE"; exit 7')
    node = launch(worker("w", "missing:f", "restart.max_restarts = 0", hook), ready=False)
    wait_for(lambda: "w/0/on_failure failed: it exited with status 7" in node.log)
    assert "alert: can't load: ModuleNotFoundError" in node.cli("logs", "w").stdout
