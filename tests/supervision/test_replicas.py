"""The processes of one worker: their indexes, and their turns at being recycled."""

import asyncio

import pytest
from supervision.tools import NO_BACKOFF, command, crash, lines_of, running, worker

from supervisord_lite.supervisor import Supervisor
from supervisord_lite.supervisor.processes.replica import Replica

FILES = {
    "model.py": """
        import os
        from basics import note, wait_at

        class Model:
            def __init__(self):
                note("loads", os.environ["SUPERVISORD_LITE_INDEX"])
                wait_at("may-load")
                note("loaded", f"{os.getpid()} {os.environ['SUPERVISORD_LITE_INDEX']}")

            def __call__(self, ctx, message):
                return os.getpid()
    """,
    "may-load": "",
}


def indexes(node, *seats):
    pids = [running(node, f"/w/{seat}") for seat in seats]
    loaded = dict(map(int, line.split()) for line in lines_of(node, "loaded"))
    return [loaded[pid] for pid in pids]


def test_no_two_processes_share_an_index_whichever_takes_over(launch):
    node = launch(worker("w", "model:Model", "processes = 2", "spares = 1"), files=FILES)
    seats = "processes/0", "processes/1", "spares/0"
    first, second, spare = indexes(node, *seats)  # a spare that loads first takes a seat
    assert sorted([first, second, spare]) == [0, 1, 2]
    running(node, "/w/processes/1", other_than=crash(node, "/w/processes/1"))
    assert indexes(node, *seats) == [first, spare, second]
    node.configure(worker("w", "model:Model", "processes = 3", "spares = 1"))
    command(node, "reload")
    assert sorted(indexes(node, *seats, "processes/2")) == [0, 1, 2, 3]
    node.configure(worker("w", "model:Model", "processes = 2"))
    command(node, "reload")
    command(node, "restart", "w")
    assert sorted(indexes(node, *seats[:2])) == [0, 1]


def test_processes_that_reach_max_runs_are_recycled_one_at_a_time(launch):
    node = launch(worker("w", "model:Model", "processes = 3", "max_runs = 2"), files=FILES)
    first = {running(node, f"/w/processes/{number}") for number in range(3)}
    (node.folder / "may-load").unlink()
    assert {node.ask(f"w/s{number}") for number in range(20)} <= first
    states = [row["state"] for path, row in node.rows().items() if "/processes/" in path]
    assert sorted(states) == ["running", "running", "starting"]
    overdue = node.ask("w/s")
    node.touch("may-load")
    lines_of(node, "loaded", 5)
    assert node.ask("w/s") != overdue


def test_with_max_runs_of_one_no_process_has_a_second_run(launch):
    node = launch(worker("w", "model:Model", "processes = 3", "max_runs = 1"), files=FILES)
    assert len({node.ask("w/s") for _ in range(12)}) == 12


def test_an_attempt_that_raises_counts_toward_max_runs(launch):
    app = "import os, basics\ndef reply(ctx, message):\n  basics.note('pids', os.getpid())\n  1 / 0"
    keys = "max_runs = 1", 'on_exception = "keep"', "restart.max_restarts = 2", NO_BACKOFF
    node = launch(worker("w", "app:reply", *keys), files={"app.py": app})
    assert node.post("w/s", wait=1).json()["error"]["reason"] == "max_restarts"
    assert len(set(lines_of(node, "pids", 3))) == 3


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_start_does_not_look_at_each_other_process(
    tmp_path, monkeypatch, caplog, anyio_backend
):
    count, looks = 24, []
    caplog.set_level("INFO", "supervisord_lite")

    def counted(replica, name):
        if name == "state":
            looks.append(replica)
        return object.__getattribute__(replica, name)

    path = tmp_path / "supervisord-lite.toml"
    config = worker("w", "operator:is_", f"processes = {count}", "spares = 1")
    path.write_text(f'[supervisor]\nlisten = "off"\n{config}')
    monkeypatch.setattr(Replica, "__getattribute__", counted, raising=False)
    async with Supervisor.from_file(path), asyncio.timeout(60):
        while caplog.text.count(") is ready") < count + 1:  # `status` would look at them all
            await asyncio.sleep(0.01)
    assert count < len(looks) < 30 * count
