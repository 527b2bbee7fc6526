"""Budgets, backoffs and timeouts: what spends them, and that they outlast the node."""

import asyncio
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_for
from supervisord_lite.supervisor import Supervisor
from supervisord_lite.supervisor.sessions.dispatch import scheduler
from supervisord_lite.supervisor.sessions.dispatch.process import Process

QUICK = 'restart.backoff = { initial = "1ms", max = "5ms" }\n'
LEASE = {"lease": "2s"}


def worker(handler, keys=QUICK):
    return f'[worker.w]\nhandler = "{handler}"\n{keys}'


def ended(node, message):
    """The run that the message makes, once it has ended."""
    return node.get(f"w/s/runs/{node.post('w/s', message, wait=1).json()['run']}")


@pytest.mark.parametrize("how", ["raise", "kill"])
@pytest.mark.parametrize("progress", ["a fresh id", "a fresh id in a dict"])
def test_a_checkpoint_that_is_merely_new_each_time_is_no_progress(
    launch, either_store, progress, how
):
    keys = 'restart.backoff = { initial = "20ms", jitter = 0 }'
    node = launch(worker("troubled:checkpoints_and_crashes", keys), settings=either_store)
    began = time.monotonic()
    run = ended(node, {"progress": progress, "how": how})
    assert (run["error"]["reason"], run["attempts"]) == ("max_restarts", 6)
    assert time.monotonic() - began >= 0.02 + 0.04 + 0.08 + 0.16


@pytest.mark.parametrize(
    ("progress", "times"),
    [("a number", 1), ("a number in a dict", 1), ("a longer list", 1), ("a fresh id", 2)],
)
def test_a_checkpoint_that_moves_on_ends_a_streak(launch, progress, times):
    node = launch(worker("troubled:checkpoints_and_crashes"))
    run = ended(node, {"progress": progress, "times": times, "until": 12})
    assert (run["status"], run["attempts"]) == ("done", 12)


@pytest.mark.parametrize(
    ("keys", "status", "attempts"),
    [
        ("", "failed", 50),
        ("restart.max_attempts = 3", "failed", 3),
        ('restart.max_attempts = "unlimited"', "done", 60),
        ('restart.max_restarts = "unlimited"', "done", 60),
    ],
)
def test_max_attempts_ends_a_run_whatever_progress_it_makes(
    launch, either_store, keys, status, attempts
):
    node = launch(worker("troubled:checkpoints_and_crashes", QUICK + keys), settings=either_store)
    run = ended(node, {"progress": "a number", "until": 60})
    assert (run["status"], run["attempts"]) == (status, attempts)
    assert status == "done" or "restart.max_attempts" in run["error"]["message"]


@pytest.mark.parametrize("way", ["resume", "replay"])
def test_a_run_that_logs_more_between_its_kills_finishes(launch, either_store, way):
    node = launch(worker("troubled:gets_on"), settings=either_store)
    assert [event.data for event in node.stream("w/s", way)] == [*range(10), None]


def test_events_that_each_attempt_rewinds_are_no_progress(launch):
    run = ended(launch(worker("troubled:gets_on")), "rewind")
    assert (run["error"]["reason"], run["attempts"]) == ("max_restarts", 6)


def test_run_timeout_is_not_started_again_by_a_restart(launch, either_store):
    config = worker("flows:steps", 'run_timeout = "2s"\nstop.timeout = "10ms"')
    node = launch(config, settings=either_store)
    run = node.send("w/s", [["wait", "ever"]])
    wait_for(lambda: node.get(f"w/s/runs/{run}")["status"] != "waiting")
    overdue_at = time.monotonic() + 2
    node.stop()
    wait_for(lambda: time.monotonic() > overdue_at)
    view = node.start().wait_run("w/s", run, "failed")
    assert "run_timeout" in view["error"]["message"]
    assert view["attempts"] <= 1  # with a new timeout, there would have been time for a second


def test_run_timeout_counts_from_the_first_attempt_and_reaches_a_run_in_backoff(
    launch, either_store
):
    keys = 'run_timeout = "1s"\nautostart = false\nrestart.backoff = { initial = "1h", max = "1h" }'
    node = launch(worker("troubled:raises", keys), settings=either_store)
    run = node.send("w/s")
    began = node.rows()["/"]["uptime_s"]
    node.wait_row("/", uptime_s=lambda seconds: seconds > began + 1.1)
    node.cli("start", "w")
    assert [event.data["reason"] for event in node.events("w/s")] == ["deadline"]
    assert node.get(f"w/s/runs/{run}")["attempts"] == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_backoff_is_not_cut_short_by_a_restart(launch, either_store, number):
    keys = 'restart.backoff = { initial = "1h", max = "1h" }'
    node = launch(worker("troubled:raises", keys), settings=either_store)
    run, behind = node.send("w/s"), node.send("w/s")
    assert node.wait_row("/w/sessions/s", state="backoff")["mailbox_len"] == 1
    before = node.get(f"w/s/runs/{run}")
    assert (before["status"], before["waiting_for"], before["attempts"]) == (
        "waiting",
        "backoff",
        2,
    )
    node.stop(number)
    node.touch("mended")
    node.start()
    assert node.ask("w/other") == "mended"
    assert node.get(f"w/s/runs/{run}") == before

    node.http.post("/sessions/w/s/cancel")
    assert [event.data for event in node.events("w/s", run=behind)] == ["mended"]


@pytest.mark.parametrize("window", ["", 'restart.within = "1h"'], ids=["streak", "window"])
def test_a_budget_is_not_refilled_by_a_restart(launch, either_store, window):
    keys = f"restart.max_restarts = 2\n{QUICK}{window}"
    node = launch(worker("troubled:raises_but_once", keys), settings=either_store | LEASE)
    run = node.send("w/s", 3)
    node.wait_file("stuck")
    node.kill()
    assert [event.event for event in node.start().events("w/s")] == ["failed"]
    assert node.get(f"w/s/runs/{run}")["attempts"] == 4  # the killed one costs nothing


@pytest.mark.parametrize("step", [-7200, 7200])
def test_on_sqlite_a_backoff_keeps_its_length_if_the_clock_steps_between_two_starts(launch, step):
    keys = 'restart.backoff = { initial = "3s", jitter = 0 }'
    node = launch(worker("troubled:raises", keys))
    began = time.monotonic()
    node.send("w/s")
    node.wait_row("/w/sessions/s", state="backoff")
    node.kill()
    node.touch("mended")
    node.step_clock(step)
    assert [event.data for event in node.start().events("w/s")] == ["mended"]
    assert time.monotonic() - began >= 3


def test_each_failed_run_keeps_its_own_traceback(launch, either_store):
    node = launch(worker("troubled:raises"), settings=either_store)
    runs = [ended(node, f"number {number}")["run"] for number in range(5)]
    node.stop()
    shown = node.start().cli("runs", "show", runs[0]).stdout
    assert "raise ValueError(text)" in shown
    assert shown.endswith("ValueError: number 0\n")
    facts = json.loads(node.cli("runs", "show", runs[1], "--json").stdout)
    assert (facts["worker"], facts["session"], facts["attempts"]) == ("w", "s", 6)
    assert facts["last_crash"]["summary"] == "ValueError: number 1"
    assert "troubled.py" not in node.http.get("/sessions/w/s/runs").text


def test_a_run_that_segfaults_keeps_its_last_output_even_if_it_then_succeeds(launch):
    node = launch(worker("flows:steps"))
    run = ended(node, [["crash", "segfault", 1], ["yield", "\x1b[2J"]])["run"]
    shown = node.cli("runs", "show", run).stdout
    assert all(words in shown for words in ("done", "SIGSEGV", "flows.py"))
    assert "\x1b" not in shown
    missing = node.cli("runs", "show", "no such run")
    assert (missing.returncode, "there is no run" in missing.stderr) == (1, True)


def test_the_work_of_retrying_a_dead_processs_runs_is_linear(make_node, either_store, monkeypatch):
    count, looks = 2000, []
    node = make_node(
        worker("troubled:idles", f"concurrency = {count}"),
        settings=either_store | {"listen": "off"},
    )
    for owner, name in (scheduler, "_rank"), (Process, "admits"):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real: looks.append(1) or real(*args))
    monkeypatch.syspath_prepend(node.handlers)

    async def main():
        async with Supervisor.from_file(node.folder / "supervisord-lite.toml") as embedded:
            runs = asyncio.gather(*(embedded.session("w", str(n)).ask() for n in range(count)))
            await asyncio.to_thread(wait_for, lambda: len(node.wait_file("began")) == 2 * count)
            [row] = [row for row in await embedded.status() if row["kind"] == "process"]
            looks.clear()
            os.kill(row["pid"], signal.SIGKILL)
            await runs

    asyncio.run(main())
    assert node.wait_file("began").split() == ["1"] * count + ["2"] * count
    assert count <= len(looks) < 10 * count


SUSPECT = """
    import asyncio, os

    async def reply(ctx, seconds):
        if seconds is None and ctx.attempt <= 3:
            os._exit(1)
        await asyncio.sleep(seconds or 0)
"""


def test_a_suspect_gets_its_turn_on_a_worker_that_is_never_idle(launch):
    keys = 'concurrency = 3\nrestart.backoff = { initial = "500ms", max = "500ms" }'
    node = launch(worker("app:reply", keys), files={"app.py": SUSPECT})
    suspect, over = node.send("w/suspect"), threading.Event()
    wait_for(lambda: node.get(f"w/suspect/runs/{suspect}")["attempts"] >= 3)

    def keep_busy(number):
        while not over.is_set():
            node.ask(f"w/{number}", 0.2 + number / 20)

    with ThreadPoolExecutor(6) as callers:
        calls = callers.map(keep_busy, range(6))
        try:
            found = node.wait_run("w/suspect", suspect, "done")
        finally:
            over.set()
        list(calls)
    assert found["attempts"] == 4
