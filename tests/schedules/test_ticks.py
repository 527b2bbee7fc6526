"""Schedules on one real node."""

import asyncio
import json
import os
import signal
import time

import pytest

from harness import ROOT, wait_for
from harness.clocks import FakeClock, seconds
from harness.stores import stored
from supervisord_lite.supervisor import Supervisor
from supervisord_lite.supervisor.store.schema import TICKS

OFTEN, HOURLY = 'every = "200ms"', 'every = "1h"'
on_this_machines_clock = pytest.mark.parametrize("target", ["program", "sqlite"], indirect=True)


def test_it_ticks_and_status_shows_the_last_and_the_next(launch, target):
    node = launch(target.config('cron = "* * * * * *"'), settings=target.settings)
    target.wait_ticks(2, node)
    row = target.row(node)
    assert (row["kind"], row["parent"], row["cron"]) == ("schedule", "/job", "* * * * * *")
    assert seconds(row["last_at"]) < seconds(row["next_at"]) <= time.time() + 1
    assert seconds(row["next_at"]) % 1 == 0
    for name in ((), ("job",), ("s",)):
        result = node.cli("status", *name)
        assert result.returncode == 0
        assert "scheduled" in result.stdout and "Z, next 20" in result.stdout
    assert json.loads(node.cli("status", "s", "--json").stdout)[0]["path"] == target.path


def test_ticks_are_skipped_while_the_last_one_runs(launch, target):
    node = launch(target.config(OFTEN, waits=True), settings=target.settings)
    target.wait_ticks(1, node)
    before = target.row(node)
    after = target.row(node, skipped=lambda count: count >= before["skipped"] + 3)
    assert after["last_at"] == before["last_at"]
    assert len(target.ticks(node)) == 1
    assert "skipped" in node.cli("status").stdout
    node.touch("gate")
    target.wait_ticks(3, node)


def test_the_next_tick_outlasts_a_kill_unless_the_rule_changes(launch, target):
    settings = target.settings and target.settings | {"lease": 2}
    node = launch(target.config(HOURLY), settings=settings)
    first = target.row(node)
    assert seconds(first["next_at"]) == pytest.approx(time.time() + 3600, abs=60)
    node.kill()
    assert target.row(node.start()) == first
    node.kill()
    node.configure(target.config('every = "2h"'))
    changed = target.row(node.start(), note=None)
    assert seconds(changed["next_at"]) > seconds(first["next_at"]) + 3600
    assert changed["last_at"] is None and not target.ticks(node)


def test_ticks_that_were_missed_while_down_become_one(launch, target, tmp_path, request):
    node = launch(target.config(HOURLY), settings=target.settings)
    target.row(node)
    node.stop()
    if schema := target.settings.get("schema"):  # the server's clock is shared with other tests
        earlier = "next_at = next_at - 86400, planned_at = planned_at - 86400"
        request.getfixturevalue("postgres").execute(f"UPDATE {schema}.ticks SET {earlier}")
    else:
        node.env = FakeClock(tmp_path, 86400).env
    target.wait_ticks(1, node.start())
    row = target.row(node, last_at=bool)
    assert seconds(row["next_at"]) - seconds(row["last_at"]) == pytest.approx(3600)
    assert (len(target.ticks(node)), row["skipped"]) == (1, 0)


def test_a_reload_adds_changes_and_removes_schedules(launch, target):
    node = launch(target.config(), settings=target.settings)

    def reload(keys):
        node.configure(target.config(keys))
        return node.cli("reload").stdout.strip()

    assert "added schedule.s" in reload(HOURLY)
    first = target.row(node)
    assert reload(HOURLY) == "nothing changed"
    assert target.row(node) == first
    assert reload(OFTEN) == "changed schedule.s"
    target.wait_ticks(2, node)
    assert "removed schedule.s" in reload(None)
    assert target.path not in node.rows()
    if target.kind == "worker":
        wait_for(lambda: not stored(node, TICKS))
    reload(OFTEN.replace("200ms", "1d"))
    assert target.row(node)["last_at"] is None


@on_this_machines_clock
def test_a_suspend_of_days_makes_one_tick(launch, target, tmp_path):
    noon = seconds("2031-06-01T12:00Z")
    clock = FakeClock(tmp_path, noon - time.time())
    node = launch(target.config('cron = "0 3 * * *"\ntimezone = "Asia/Tokyo"'), env=clock.env)
    assert target.row(node)["next_at"].startswith("2031-06-01T18:00:00")
    clock.set(noon + 3 * 86400 - time.time())
    target.wait_ticks(1, node)
    row = target.row(node, last_at=bool)
    assert row["next_at"].startswith("2031-06-04T18:00:00")
    assert (len(target.ticks(node)), row["skipped"]) == (1, 0)


@on_this_machines_clock
@pytest.mark.parametrize("keys", [OFTEN, 'cron = "* * * * * *"'])
def test_it_goes_on_when_a_wrong_clock_is_set_right(launch, target, tmp_path, keys):
    clock = FakeClock(tmp_path, 365 * 86400)
    node = launch(target.config(keys), env=clock.env)
    target.wait_ticks(1, node)
    clock.set(0)
    target.row(node, last_at=lambda at: seconds(at) <= time.time())


def test_each_tick_is_a_job_unless_it_has_a_session(launch, worker, either_store):
    message = 'message = { on = 2030-01-31, at = 09:00:00, to = ["é", 1.5, true] }'
    named = f'[schedule.named]\nworker = "job"\nsession = "daily"\n{OFTEN}\n{message}'
    node = launch(worker.config(OFTEN) + named, settings=either_store)
    ticks = worker.wait_ticks(6, node)
    jobs = [tick for tick in ticks if tick["session"] != "daily"]
    assert jobs and all((j["session"], j["message"]) == (f"job-{j['run']}", None) for j in jobs)
    sent = next(tick["message"] for tick in ticks if tick["session"] == "daily")
    assert sent == {"on": "2030-01-31", "at": "09:00:00", "to": ["é", 1.5, True]}
    assert node.cli("runs", "show", worker.row(node)["last_run"]).returncode == 0
    assert 'service_ready{service="job"} 1' in node.http.get("/metrics").text


def test_a_tick_waits_for_room_in_a_full_mailbox_and_holds_the_next_back(launch, worker):
    config = worker.config().replace("concurrency = 4", "mailbox = 1")
    node = launch(config)
    node.send("job/full", "wait")
    worker.wait_ticks(1, node)
    node.send("job/full", "second")
    node.configure(f'{config}[schedule.s]\nworker = "job"\nsession = "full"\n{OFTEN}')
    node.cli("reload")
    waiting = worker.row(node, skipped=lambda count: count >= 2)["last_run"]
    node.touch("gate")
    assert worker.wait_ticks(3, node)[2]["run"] == waiting


def test_a_program_rests_between_its_ticks(launch, program, tmp_path):
    others = """
        [program.server]
        command = "sleep 600"
        [group.both]
        members = ["server", "job"]
        strategy = "one_for_all"
    """
    config, clock = program.config(HOURLY) + others, FakeClock(tmp_path)
    node = launch(config, env=clock.env)
    program.row(node)
    assert node.rows()["/job"]["last_exit"] is None
    clock.set(3601)
    ended = node.wait_row("/job", state="stopped", last_exit=bool)
    assert node.cli("status").returncode == 0

    node.configure(config.replace("echo 0", "echo 1"))
    assert node.cli("reload").stdout == "changed job\n"
    server = node.wait_row("/server", state="running")["pid"]
    os.kill(server, signal.SIGKILL)
    node.wait_row("/server", state="running", pid=lambda pid: pid != server)
    assert node.rows()["/job"] == ended
    assert node.cli("start", "job").returncode == 0
    assert program.wait_ticks(2, node) == [0, 1]


def test_a_program_that_has_failed_is_started_at_its_next_tick(launch, program):
    config = program.config(OFTEN).replace("ticks'\"", "ticks; exit 3'\"\nrestart.when = 'never'")
    node = launch(config)
    program.wait_ticks(3, node)
    assert node.wait_row("/job", state="failed")["last_exit"]["code"] == 3


def test_a_tick_starts_again_a_dependency_that_has_failed(launch, program):
    config = program.config(OFTEN).replace("ticks'\"", "ticks'\"\ndepends_on = ['fetch']")
    fetch = "command = 'test -e gate'\nready = 'exit'\nrestart.when = 'never'\nautostart = false"
    node = launch(f"{config}[program.fetch]\n{fetch}")
    node.wait_row("/fetch", last_exit=bool)
    node.touch("gate")
    program.wait_ticks(2, node)


def test_a_tick_clears_the_failure_of_its_programs_group(launch, program):
    config = program.config(OFTEN).replace("ticks'\"", "ticks; test -e gate'\"")
    config = config.replace("[schedule", "restart = { max_restarts = 0 }\n[schedule")
    group = "members = ['job']\nrestart = { max_restarts = 0, on_exhausted = 'fail' }"
    node = launch(f"{config}[group.g]\n{group}")
    node.wait_row("/g", state="failed")
    node.touch("gate")
    program.wait_ticks(len(program.ticks(node)) + 3, node)
    assert node.rows()["/g"]["state"] != "failed"


def test_a_damaged_or_unwritable_file_does_not_stop_programs(launch, program):
    node = launch(program.config(OFTEN))
    program.row(node)
    node.stop()
    state = node.folder / ".supervisord-lite"
    (state / "schedules.json").write_bytes(b"\xff[{")
    (state / ".schedules.json").mkdir()
    program.wait_ticks(len(program.ticks(node)) + 3, node.start())
    assert node.log.count("start afresh") == node.log.count("can't save") == 1


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_embedded_node_ticks(make_node, target, anyio_backend):
    handlers = ROOT / "tests" / "handlers"
    files = {name: (handlers / name).read_text() for name in ("scheduled.py", "basics.py")}
    node = make_node(target.config(OFTEN), settings=target.settings, files=files)
    async with Supervisor.from_file(node.folder / "supervisord-lite.toml") as supervisor:
        await asyncio.to_thread(target.wait_ticks, 2, node)
        [row] = [row for row in await supervisor.status() if row["kind"] == "schedule"]
    assert row["last_at"] < row["next_at"]
