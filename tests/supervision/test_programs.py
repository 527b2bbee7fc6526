"""Starting, watching and stopping ordinary commands."""

import os
import pwd
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from supervision.tools import (
    NO_BACKOFF,
    command,
    crash,
    exits,
    lines_of,
    program,
    puppet,
    python_program,
    running,
)

from harness import alive, free_port, need, wait_for
from supervisord_lite.supervisor import Error

WAIT_FOR_GATE = "while [ ! -e gate ]; do sleep 0.02; done"
NOTIFY = """
import os, socket, time
def tell(message):
    address = os.environ["NOTIFY_SOCKET"].replace("@", "\\0")
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(message, address)
"""


def test_each_replica_gets_its_folder_its_variables_and_its_number(make_node):
    script = 'echo "$SUPERVISORD_LITE_INDEX $ADDED $INHERITED $(basename "$PWD")" >> ../seen'
    keys = ["processes = 2", 'directory = "sub"', 'env.ADDED = "a"']
    node = make_node(program("p", script, *keys), env={"INHERITED": "i"})
    (node.folder / "sub").mkdir()
    assert sorted(lines_of(node.start(), "seen", 2)) == ["0 a i sub", "1 a i sub"]


def test_a_program_runs_as_its_user_and_is_still_found(launch):
    need(os.geteuid() == 0, "root")
    script = "echo $(id -u) $(id -G) $HOME; setsid -f sh -c 'echo $$; exec sleep 600'; sleep 600"
    node = launch(program("p", script, 'user = "nobody"', 'directory = "/"'))
    identity, daemon = lines_of(node, ".supervisord-lite/logs/p.log", 2)
    nobody = pwd.getpwnam("nobody")
    assert identity == f"{nobody.pw_uid} {nobody.pw_gid} {nobody.pw_dir}"
    command(node, "stop", "p")
    assert not alive(int(daemon))


def test_status_says_why_a_program_cannot_be_run(launch):
    node = launch(
        f'[program.missing]\ncommand = "no-such-command"\n{NO_BACKOFF}\n'
        f'[program.plain]\ncommand = "./supervisord-lite.toml"\n{NO_BACKOFF}\n'
        + program("lost", "true", 'directory = "nowhere"', NO_BACKOFF)
        + program("stranger", "true", 'user = "no-such-user"', NO_BACKOFF)
    )
    for name in ("missing", "plain", "lost", "stranger"):
        node.wait_row(f"/{name}", state="failed", restarts=5)
    status = node.cli("status")
    assert status.returncode == 1
    assert "can't run 'no-such-command': No such file" in status.stdout
    assert "Permission denied" in status.stdout
    assert "nowhere, does not exist" in status.stdout
    assert "there is no user 'no-such-user'" in status.stdout
    with pytest.raises(Error, match="missing did not start: can't run"):
        command(node, "start", "missing")


def test_a_dependent_waits_for_every_kind_of_readiness(launch):
    tcp, http = free_port(), free_port()
    serve = f"{WAIT_FOR_GATE}; exec {sys.executable} -m http.server -b 127.0.0.1"
    notify = f"{NOTIFY}os.system({WAIT_FOR_GATE!r}); tell(b'STATUS=x\\nREADY=1'); time.sleep(600)"
    gated = {
        "port": program("port", f"{serve} {tcp}", f"ready.port = {tcp}"),
        "http": program("http", f"{serve} {http}", f'ready.http = "http://127.0.0.1:{http}/"'),
        "log": program("log", f"{WAIT_FOR_GATE}; printf 'on 7'; sleep 600", "ready.log = 'on \\d'"),
        "notify": python_program("notify", notify, 'ready = "notify"'),
        "exit": program("exit", WAIT_FOR_GATE, 'ready = "exit"'),
    }
    node = launch(
        "".join(text + puppet(f"after-{n}", f'depends_on = ["{n}"]') for n, text in gated.items())
        + program("timed", "sleep 600", 'ready.after = "200ms"')
    )
    assert node.wait_row("/timed", state="running")["uptime_s"] >= 0.19
    rows = node.rows()
    for name in gated:
        assert rows[f"/{name}"]["state"] == "starting"
        assert rows[f"/{name}"]["note"].startswith("it is waiting for ")
        assert rows[f"/after-{name}"]["note"] == f"it is waiting for {name}"
    wait_for(lambda: f"is not ready yet: it is waiting for port {tcp}\n" in node.log)
    node.touch("gate")
    assert all(running(node, f"/after-{name}") for name in gated)
    assert node.rows()["/port"]["note"] is None


def test_a_port_that_a_stranger_holds_is_not_readiness(launch):
    port = free_port()
    serve = f"{sys.executable} -m http.server -b 127.0.0.1 {port}"
    with socket.create_server(("127.0.0.1", port), backlog=1000):
        node = launch(
            program("loops", serve, f"ready.port = {port}", NO_BACKOFF)
            + program("late", f"{WAIT_FOR_GATE}; {serve}", f"ready.port = {port}")
            + puppet("after", 'depends_on = ["loops"]')
        )
        note = node.wait_row("/loops", state="failed")["note"]
        assert note.endswith(f"another process holds port {port}")
        assert node.rows()["/late"]["note"].endswith("which another process holds")
        assert "is ready" not in node.log
    node.touch("gate")
    running(node, "/late")


def test_a_port_that_another_replica_holds_is_readiness(launch):
    port = free_port()
    serve = f"{sys.executable} -m http.server -b 127.0.0.1 {port}"
    script = f'[ "$SUPERVISORD_LITE_INDEX" = 0 ] && {serve}; sleep 600'
    node = launch(program("p", script, f"ready.port = {port}", "processes = 2"))
    running(node, "/p/processes/1", other_than=crash(node, "/p/processes/1"))


def test_dependencies_start_first_and_stop_last(launch):
    node = launch(
        puppet("c", 'depends_on = ["b"]') + puppet("b", 'depends_on = ["a"]') + puppet("a")
    )
    running(node, "/c")
    assert node.stop() == 0
    assert lines_of(node, "journal") == ["+a", "+b", "+c", "-c", "-b", "-a"]


def test_start_brings_up_what_is_needed_even_if_it_had_failed(launch):
    node = launch(
        puppet("db", "autostart = false", 'restart.when = "never"')
        + puppet("web", "autostart = false", 'depends_on = ["db"]')
    )
    assert node.rows()["/db"]["state"] == "stopped"
    command(node, "start", "web")
    command(node, "stop", "web")
    crash(node, "/db")
    node.wait_row("/db", state="failed")
    command(node, "start", "web")
    assert lines_of(node, "journal") == ["+db", "+web", "-web", "+db", "+web"]


def test_a_start_during_a_stop_leaves_it_running(launch):
    script = f"trap '{WAIT_FOR_GATE}; exit' TERM; echo up; sleep 600 & wait"
    keys = ['ready.log = "up"', 'depends_on = ["first"]']
    node = launch(program("p", script, *keys) + puppet("first"))
    old = running(node, "/p")
    command(node, "stop", "first")
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(command, node, "stop", "p")
        node.wait_row("/p", state="stopping")
        starting = pool.submit(command, node, "start", "p")
        running(node, "/first")  # so the start has been taken
        node.touch("gate")
        stopping.result(), starting.result()
    row = node.rows()["/p"]
    assert (row["state"], row["restarts"]) == ("running", 0)
    assert row["pid"] != old


def test_the_stop_signal_goes_to_the_leader_even_if_our_parent_ignored_it(launch):
    config = program("p", "echo up; exec sleep 600", 'stop.signal = "USR1"', 'ready.log = "up"')
    node = launch(config, wrapper=["sh", "-c", 'trap "" USR1; exec "$@"', "sh"])
    running(node, "/p")
    command(node, "stop", "p")
    assert [(e["cause"], e["signal"]) for e in exits(node, "/p")] == [("stopped", "SIGUSR1")]


def test_a_program_that_ignores_the_signal_is_killed_after_the_timeout(launch):
    node = launch(
        program(
            "p", "trap '' TERM; echo up; sleep 600", 'stop.timeout = "0.1s"', "ready.log = 'up'"
        )
    )
    running(node, "/p")
    command(node, "stop", "p")
    assert node.rows()["/p"]["last_exit"]["signal"] == "SIGKILL"


def test_a_second_signal_stops_at_once(launch):
    node = launch(
        program("p", "trap '' TERM; echo up; sleep 600", 'stop.timeout = "1h"', "ready.log = 'up'")
    )
    pid = running(node, "/p")
    node.process.terminate()
    node.wait_row("/p", state="stopping")
    assert node.stop(signal.SIGINT) == 0
    assert not alive(pid)


def test_hangs_and_leaks_are_ended_and_named(launch):
    once = 'restart.when = "never"'
    hog = f"{sys.executable} -c 'import time; x = b\"x\" * 10**8; time.sleep(600)' & wait"
    node = launch(
        program("late", "sleep 600", 'ready = "notify"', 'start_timeout = "100ms"', once)
        + program("silent", "sleep 600", 'watchdog = "200ms"', once)
        + program("job", "sleep 600", 'watchdog = "200ms"', 'ready = "exit"', once)
        + program("hog", hog, 'max_memory = "50MB"', once)
    )
    causes = {"late": "start_timeout", "silent": "watchdog", "job": "watchdog", "hog": "max_memory"}
    for name, cause in causes.items():
        assert node.wait_row(f"/{name}", state="failed")["last_exit"]["cause"] == cause


def test_signs_of_life_keep_the_watchdog_off_until_the_program_is_frozen(launch):
    feed = f"{NOTIFY}tell(b'READY=1')\nwhile True: tell(b'WATCHDOG=1'); time.sleep(0.05)"
    port = free_port()
    serve = f"exec {sys.executable} -m http.server -b 127.0.0.1 {port}"
    node = launch(
        python_program("notifies", feed, 'ready = "notify"', "watchdog = 1")
        + program("prints", "while echo .; do sleep 0.05; done", "watchdog = 1")
        + program("answers", serve, f'ready.http = "http://127.0.0.1:{port}"', "watchdog = 1")
    )
    paths = ["/notifies", "/prints", "/answers"]
    for path in paths:
        assert node.wait_row(path, uptime_s=lambda s: s and s > 1.6)["restarts"] == 0
    for path in paths:
        crash(node, path, signal.SIGSTOP)
    for path in paths:
        assert node.wait_row(path, restarts=1)["last_exit"]["cause"] == "watchdog"


def test_restart_replaces_one_replica_at_a_time_and_spends_no_budget(launch):
    node = launch(puppet("p", "processes = 2", "restart.max_restarts = 0"))
    old = {running(node, f"/p/processes/{n}") for n in (0, 1)}
    command(node, "restart", "p")
    assert lines_of(node, "journal")[2:] == ["-p", "+p", "-p", "+p"]
    assert not any(map(alive, old))
    assert node.rows()["/p"]["restarts"] == 0


def test_five_hundred_programs_run_under_a_low_descriptor_limit(launch):
    config = "".join(f'[program.p{n}]\ncommand = "sleep 600"\n' for n in range(500))
    node = launch(config, wrapper=["sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh"])
    wait_for(lambda: node.log.count("is ready") == 500)
    rows = node.rows().values()
    assert [(row["state"], row["restarts"]) for row in rows] == [("running", 0)] * 501
    assert node.stop() == 0
    assert not any(alive(row["pid"]) for row in rows)
