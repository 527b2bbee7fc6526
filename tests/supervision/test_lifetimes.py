"""Nothing outlives the supervisor, and the supervisor outlives everything else."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from chaos.census import semaphores_of
from supervision.tools import (
    DAEMONIZE,
    NO_BACKOFF,
    command,
    crash,
    exits,
    lines_of,
    program,
    puppet,
    running,
    wait_until_gone,
    worker,
)

from harness import alive, need, wait_for

FAMILY = f"{DAEMONIZE}; sleep 600 & echo $! >> $1; echo $$ >> $1; wait"
HANDLERS = {
    "family.py": f"""
        import ctypes, multiprocessing, os, subprocess

        def spawn(ctx, message):
            subprocess.Popen(["sh", "-c", {FAMILY!r}, "sh", "w.pids"])

        def spawn_and_hold_the_gil(ctx, message):
            spawn(ctx, message)
            ctypes.PyDLL(None).sleep(600)

        def square_in_a_pool(ctx, method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.apply(pow, (7, 2))
    """
}


def descendants(node):
    return psutil.Process(node.process.pid).children(recursive=True)


def helper(node, word):
    """The supervisor's own child with this word in its command line."""

    def find():
        for child in psutil.Process(node.process.pid).children():
            if alive(child.pid) and word in " ".join(child.cmdline()):
                return child
        return None

    return wait_for(find, what=word)


@pytest.fixture
def families(launch):
    """A program and a worker, each with a child and a daemon. Gives the node and those pids."""

    def start(handler):
        node = launch(program("p", FAMILY) + worker("w", f"family:{handler}"), files=HANDLERS)
        node.send("w/s")
        return node, [int(pid) for name in "pw" for pid in lines_of(node, f"{name}.pids", 3)]

    return start


@pytest.mark.parametrize("guardian", ["first", "replaced"])
def test_kill_9_of_the_supervisor_ends_every_descendant(families, guardian):
    node, pids = families("spawn_and_hold_the_gil")
    if guardian == "replaced":
        (first := helper(node, "guardian")).kill()
        wait_until_gone([first.pid])
        helper(node, "guardian")
    pids += [process.pid for process in descendants(node)]
    assert len(set(pids)) >= 9
    node.kill()
    wait_until_gone(pids)


def test_kill_9_of_the_supervisor_ends_a_forkserver_that_is_frozen(launch):
    node = launch(worker("w", "basics:echo"))
    (forkserver := helper(node, "forkserver")).suspend()
    wait_for(lambda: forkserver.status() == psutil.STATUS_STOPPED)
    node.kill()
    wait_until_gone([forkserver.pid])


def test_the_next_start_clears_up_when_the_guardian_was_killed_too(launch):
    node = launch(program("p", FAMILY))
    pids = [int(pid) for pid in lines_of(node, "p.pids", 3)]
    node.process.send_signal(signal.SIGSTOP)
    helper(node, "guardian").kill()
    node.kill()
    assert all(map(alive, pids))
    node.start()
    assert not any(map(alive, pids))


def test_stop_and_a_crash_each_end_children_and_daemons(families):
    node, pids = families("spawn")
    node.wait_row("/w", handled=1)
    command(node, "stop", "w")
    assert [alive(pid) for pid in pids] == [True] * 3 + [False] * 3
    running(node, "/p", other_than=crash(node, "/p"))
    assert not any(map(alive, pids))
    again = lines_of(node, "p.pids", 6)
    command(node, "stop", "p")
    assert not any(alive(int(pid)) for pid in again)


def test_a_program_that_puts_itself_in_the_background_is_told_so(launch):
    node = launch(program("p", "setsid sleep 600 & echo $! > $1"))
    wait_for(lambda: "keep it in the foreground" in node.log)
    assert not alive(int(node.wait_file("p.pids")))


def test_ctrl_c_is_one_quiet_stop_that_lets_a_run_finish(launch):
    node = launch(worker("w", "basics:count") + puppet("p"))
    node.send("w/s", {"gate": "gate"})
    node.wait_file("at-gate"), running(node, "/p")
    pids = [process.pid for process in descendants(node)]
    os.killpg(node.process.pid, signal.SIGINT)
    node.wait_row("/w", state="stopping")
    node.touch("gate")
    assert node.process.wait(30) == 0
    wait_until_gone(pids)
    assert not [word for word in ("Traceback", "leaked", "arning") if word in node.log]
    assert node.start().get("w/s/state") == {"n": 1}
    assert len(lines_of(node, "at-gate")) == 1


def test_a_handler_may_use_multiprocessing(launch):
    node = launch(worker("w", "family:square_in_a_pool"), files=HANDLERS)
    assert [node.ask("w/s", method) for method in ("fork", "spawn", "forkserver")] == [49] * 3


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_workers_outlive_their_forkserver_and_are_still_replaced(launch, number):
    node = launch(worker("w", "basics:pid"))
    first, server = node.ask("w/s"), helper(node, "forkserver")
    server.send_signal(number)
    assert node.ask("w/s") == first
    os.kill(first, signal.SIGKILL)
    assert running(node, "/w/processes/0", other_than=first) == node.ask("w/s")
    assert not alive(server.pid)


def from_a_folder_of_its_own(node, script):
    """A wrapper that runs the launcher in `elsewhere`, after the script."""
    (node.folder / "elsewhere").mkdir()
    node.env["SUPERVISORD_LITE_CONFIG"] = str(node.folder / "supervisord-lite.toml")
    return ["sh", "-c", f'cd elsewhere; {script}; exec "$@"', "sh"]


def test_a_forkserver_is_replaced_after_the_current_folder_was_deleted(make_node):
    node = make_node(worker("w", "basics:pid", "restart.max_restarts = 1"))
    node.wrapper = from_a_folder_of_its_own(node, "true")
    first = node.start().ask("w/s")
    assert psutil.Process(node.process.pid).cwd() == str(node.folder / "elsewhere")
    (node.folder / "elsewhere").rmdir()
    (server := helper(node, "forkserver")).kill()
    wait_until_gone([server.pid])
    os.kill(first, signal.SIGKILL)
    assert running(node, "/w/processes/0", other_than=first) == node.ask("w/s")


def test_it_starts_in_a_folder_that_was_deleted(make_node):
    node = make_node(puppet("p"))
    node.wrapper = from_a_folder_of_its_own(node, "rmdir ../elsewhere")
    assert running(node.start(), "/p")


def test_threads_descriptors_and_semaphores_stay_flat_across_kills(launch):
    node = launch(worker("w", "basics:chat", 'restart.max_restarts = "unlimited"', NO_BACKOFF))
    supervisor, server = psutil.Process(node.process.pid), helper(node, "forkserver")

    def crash_runs(count):
        for _ in range(count):
            node.ask("w/s", {"n": 2, "crash_at": 1, "ballast": "x" * 100_000})

    def held():
        semaphores = Path(f"/proc/{supervisor.pid}/maps").read_text().count("/dev/shm/sem.")
        return supervisor.num_threads(), supervisor.num_fds(), server.num_fds(), semaphores

    crash_runs(5)
    before = held()
    crash_runs(60)
    # The margin is for the store's reading threads, which start as they are needed.
    wait_for(lambda: all(now <= was + 8 for now, was in zip(held(), before, strict=True)))
    assert node.rows()["/w"]["restarts"] == 65
    assert len(exits(node, "/w/processes/0")) == 20


def test_a_second_supervisor_is_refused_and_a_dead_one_is_no_obstacle(launch):
    node = launch(puppet("p"))
    second = node.cli("run")
    assert second.returncode == 1
    assert f"another supervisor (pid {node.process.pid})" in second.stderr
    pid = running(node, "/p")
    node.kill()
    assert running(node.start(), "/p") != pid
    assert (node.folder / ".supervisord-lite").stat().st_mode & 0o777 == 0o700


def test_a_shared_folder_is_not_taken_over_as_the_state_folder(make_node):
    node = make_node(puppet("p"), settings={"state_dir": "."})
    node.folder.chmod(0o755)
    result = node.cli("run")
    assert (result.returncode, node.folder.stat().st_mode & 0o777) == (1, 0o755)
    assert "a folder of its own" in result.stderr


def test_long_paths_with_spaces_and_accents_work(launch, tmp_path):
    folder = tmp_path / ("très long dossier " * 8) / ("ü" * 100)
    node = launch(
        worker("w", "basics:echo") + puppet("p"), folder=folder, env={"TMPDIR": str(folder)}
    )
    assert node.cli("send", "w", "s", "7").stdout == "0 done 7\n"
    assert running(node, "/p")


@pytest.mark.parametrize("jump", ["+1h", "-1h"])
def test_a_jump_of_the_wall_clock_changes_no_timer(launch, tmp_path, jump):
    library = need(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None), "faketime")
    (clock := tmp_path / "clock").write_text("+0")
    env = {"LD_PRELOAD": str(library), "FAKETIME_TIMESTAMP_FILE": str(clock)}
    env |= {"FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    node = launch(
        program("patient", "exit 1", 'restart.backoff = { initial = "10m", max = "10m" }')
        + puppet("prompt", 'restart.backoff.initial = "500ms"')
        + worker("w", "basics:chat_async", 'watchdog = "10m"'),  # faketime breaks time.sleep
        env=env,
    )
    node.send("w/s", {"pause_at": 1})
    node.wait_file("at-gate"), node.wait_row("/patient", state="backoff")
    running(node, "/prompt", other_than=crash(node, "/prompt"))
    second = crash(node, "/prompt")
    node.wait_row("/prompt", restarts=2)
    (draft := tmp_path / "draft").write_text(jump)
    draft.replace(clock)
    running(node, "/prompt", other_than=second)
    rows = node.rows()
    assert (rows["/patient"]["state"], rows["/patient"]["restarts"]) == ("backoff", 2)
    assert rows["/w"]["restarts"] == 0
    assert 0 < rows["/w/processes/0"]["uptime_s"] < 600
    crash(node, "/prompt")
    times = [node.wait_row("/prompt", restarts=3)["last_exit"], rows["/prompt"]["last_exit"]]
    assert times[0]["at"][:13] != times[1]["at"][:13], "the clock did not jump"


@pytest.fixture
def as_pid_1():
    wrapper = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    works = subprocess.run(["sh", "-c", '"$@" true', "sh", *wrapper], check=False).returncode == 0
    return need(works and wrapper, "unshare, with PID namespaces")


def test_as_pid_1_it_reaps_orphans_and_stops_on_term(launch, as_pid_1):
    orphans = "for i in 1 2 3; do (sleep 601 &); done; echo up; exec sleep 600"
    config = program("p", orphans, 'ready.log = "up"') + worker("w", "basics:chat")
    node = launch(config, wrapper=as_pid_1)
    assert node.ask("w/s", {"crash_at": 3}) == "generated 20 tokens"
    [init] = psutil.Process(node.process.pid).children()
    wait_for(lambda: [child.name() for child in init.children()].count("sleep") == 3)
    for orphan in [child for child in init.children() if child.name() == "sleep"]:
        orphan.kill()
    wait_for(lambda: len(init.children()) == 1, what="the orphans to be reaped")
    init.terminate()
    assert node.process.wait(30) == 0


def test_as_pid_1_a_spent_budget_ends_the_container(launch, as_pid_1):
    node = launch(program("p", "exit 1", NO_BACKOFF), wrapper=as_pid_1)
    assert node.process.wait(30) == 1
    assert "p has spent its restart budget" in node.log


def test_systemd_hears_ready_watchdog_and_stopping_and_children_cannot_reach_it(launch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")
        systemd.settimeout(30)
        env = {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode(), "WATCHDOG_USEC": "900000"}
        node = launch(program("p", 'echo "[$NOTIFY_SOCKET]" > seen; sleep 600'), env=env)
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        assert node.wait_file("seen") == "[]\n"
        node.process.terminate()
        while (message := systemd.recv(99)) == b"WATCHDOG=1":
            pass
        assert message == b"STOPPING=1"


def test_a_node_has_no_named_semaphore_to_leave_behind(launch):
    node = launch(worker("w", "basics:echo"))
    assert node.ask("w/s", "x" * 100_000) == "x" * 100_000
    assert semaphores_of(node.process.pid) == []
