"""Schedules on several nodes that share PostgreSQL."""

import contextlib
import time

import pytest

from harness import need, wait_for
from harness.clocks import FakeClock, seconds
from harness.postgres import Postgres, find_binaries
from harness.stores import commit, message, open_store, stored
from supervisord_lite.supervisor.core.recurrence import Every, fired, replanned
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.store.schema import TICKS

EACH_SECOND = 'cron = "* * * * * *"'


@pytest.fixture
def join(launch, postgres):
    settings = postgres.settings() | {"lease": 3}
    return lambda name, config, **more: launch(config, settings=settings | {"node": name}, **more)


def test_of_two_strikes_for_one_tick_only_the_first_sends(either_store, tmp_path):
    rule, one, other = Every(1), message("w/a"), message("w/b")
    due = replanned("s", rule, None, 0)
    with contextlib.closing(open_store(either_store, tmp_path)) as store:
        commit(store, do.FireTick(None, due), do.FireTick(None, replanned("s", rule, None, 5)))
        commands = [do.FireTick(due, fired(rule, due, 1, sent.run), sent) for sent in (one, other)]
        assert [commit(store, command).outcomes for command in commands] == [[True], [False]]
        assert [run.id for run in store.runs.get([one.run, other.run])] == [one.run]
        assert store.ticks.all() == [commands[0].tick]


def test_each_tick_is_sent_once_whatever_the_nodes_clocks_say(join, worker, tmp_path):
    config = worker.config(EACH_SECOND)
    true, ahead = join("true", config), join("ahead", config, env=FakeClock(tmp_path, 3600).env)
    worker.wait_ticks(len(worker.ticks(true, ahead)) + 5, true, ahead)
    true.kill()
    ticks = worker.wait_ticks(len(worker.ticks(true, ahead)) + 3, true, ahead)
    runs = [ahead.get(f"job/{tick['session']}/runs/{tick['run']}") for tick in ticks]
    sent_at = {run["run"]: seconds(run["times"]["store"]["submitted"]) for run in runs}
    # Two nodes would send within moments of each other, at every tick.
    assert len(sent_at) <= max(sent_at.values()) - min(sent_at.values()) + 2
    assert seconds(worker.row(ahead)["next_at"]) <= time.time() + 1


def test_a_program_ticks_on_each_node(join, program):
    nodes = [join(name, program.config(EACH_SECOND)) for name in "ab"]
    assert all(program.wait_ticks(2, node) for node in nodes)


@pytest.mark.parametrize("change", ["stop", "kill", "reload"])
def test_the_old_rule_holds_until_its_last_node_has_gone(join, worker, change):
    before = worker.config('every = "300ms"\nmessage = "old"')
    after = worker.config('every = "200ms"\nmessage = "new"')
    worker.row(old := join("old", before))
    new = join("new", after)
    assert "every 0.3s" in worker.row(new)["note"]
    ticks = worker.wait_ticks(len(worker.ticks(old, new)) + 5, old, new)
    assert {tick["message"] for tick in ticks} == {"old"}
    if change == "reload":
        old.configure(after)
        old.cli("reload")
    else:
        getattr(old, change)()
    worker.row(new, note=None)
    wait_for(lambda: any(tick["message"] == "new" for tick in worker.ticks(old, new)))


def test_a_node_without_the_schedule_leaves_it_to_one_that_is_down(join, worker):
    keeper = join("keeper", worker.config('every = "1h"'))
    planned = worker.row(keeper)
    keeper.stop()
    other = join("other", worker.config('every = "1h"').replace("schedule.s", "schedule.t"))
    other.wait_row("/job/schedules/t", next_at=bool)
    assert len(stored(other, TICKS)) == 2
    assert worker.row(keeper.start()) == planned


def test_programs_tick_while_the_store_is_away_and_workers_once_it_is_back(launch, worker):
    beat = f"""
        [program.beat]
        command = "sh -c 'printf x >> beats'"
        [schedule.beat]
        program = "beat"
        {EACH_SECOND}
    """
    with contextlib.closing(Postgres(need(find_binaries(), "PostgreSQL's initdb"))) as server:
        node = launch(worker.config(EACH_SECOND) + beat, settings=server.settings())
        worker.wait_ticks(1, node)
        server.stop()
        beats = len(node.wait_file("beats"))
        wait_for(lambda: len(node.wait_file("beats")) >= beats + 2)
        row = node.rows()[worker.path]
        assert row["next_at"] is None and row["note"]
        server.start()
        assert worker.wait_ticks(len(worker.ticks(node)) + 3, node)
