"""On SQLite, waits and delays are unmoved if the wall clock steps between two starts of a node."""

from datetime import datetime

import pytest

from harness import wait_for
from supervisord_lite.supervisor.store import schema, sqlite_clock
from supervisord_lite.supervisor.store.sql import Table
from supervisord_lite.supervisor.store.transfer import store_times

SCRIPT = '[worker.w]\nhandler = "durable:script"\n'
HOUR = 3600


def restart(node, step):
    node.kill()
    node.touch("gate")
    node.step_clock(step)
    return node.start()


def test_a_signal_that_came_in_time_is_taken_after_the_clock_steps_back(launch):
    node = launch(SCRIPT)
    run = node.send("w/s", [["gate", "gate"], ["try", "wait", "go", "10ms"]])
    node.signal("w/s", "go", "early", run=run)
    assert restart(node, -HOUR).wait_run("w/s", run, "done")["result"] == ["early"]


def test_a_signal_that_came_too_late_is_not_taken_after_the_clock_steps_forward(launch):
    node = launch(SCRIPT)
    run = node.send("w/s", [["try", "wait", "go", "2s"]])
    wait_for(lambda: node.get(f"w/s/runs/{run}")["steps"])
    node.send("w/holds-the-process", [["gate", "gate"]])
    node.wait_file("at-gate")
    node.wait_run("w/s", run, "waiting")
    assert node.signal("w/s", "go", "late").status_code == 202
    assert restart(node, HOUR).wait_run("w/s", run, "done")["result"] == ["timeout"]


def test_a_delayed_run_shows_when_it_is_due_by_the_new_clock(launch):
    def due():
        return datetime.fromisoformat(node.get(f"w/s/runs/{run}")["runnable_at"]).timestamp()

    node = launch(SCRIPT)
    run = node.send("w/s", [], delay="4h")
    before = due()
    restart(node, HOUR)
    assert due() - before == pytest.approx(HOUR, abs=1)


def test_a_session_keeps_its_place_in_line_when_the_clock_steps_back(launch):
    node = launch(SCRIPT)
    node.send("w/holds-the-process", [["gate", "gate"]])
    node.wait_file("at-gate")
    runs = {"w/earlier": node.send("w/earlier", [])}
    node.kill()
    node.step_clock(-HOUR)
    runs["w/later"] = node.start().send("w/later", [])
    node.touch("gate")
    earlier, later = (node.wait_run(key, run, "done")["times"] for key, run in runs.items())
    assert earlier["node"]["started"] < later["node"]["started"]


def test_every_stored_time_moves_with_the_clock_unless_it_is_of_the_past():
    """A new column of times must be put in one of the two lists."""
    past = {"sweep_at", "used_at", "submitted", "claimed", "settled", "recorded_at", "refused_at"}
    tables = [one for one in vars(schema).values() if isinstance(one, Table)]
    tables.remove(schema.NODES)  # it is emptied at each start
    times = {(table.name, column) for table in tables for column in store_times(table)}
    moved = {(table.name, column) for table, column, _ in sqlite_clock._TIMERS}
    assert {column for _, column in times - moved} == past
