"""Signals as platforms, terminals and people send them."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
from supervision.tools import (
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

from harness import wait_for
from harness.node import ENV, LAUNCHER

# Like an init or `uv run`, it passes TERM on to the command that it runs.
PASSES_ON = ["sh", "-c", '"$@" & trap "kill $!" TERM; wait; wait $!', "sh"]


def terminate_all(node):
    root = psutil.Process(node.process.pid)
    for process in [*reversed(root.children(recursive=True)), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()


@pytest.mark.parametrize("wrapper", [[], PASSES_ON], ids=["alone", "wrapped"])
@pytest.mark.parametrize("handler", ["chat", "chat_async"])
def test_runs_drain_when_term_goes_to_every_process(launch, handler, wrapper):
    node = launch(worker("w", f"basics:{handler}", 'stop.timeout = "10m"'), wrapper=wrapper)
    run = node.send("w/s", {"pause_at": 3})
    node.wait_file("at-gate")
    terminate_all(node)
    node.wait_row("/w", state="stopping")
    node.touch("gate")
    assert node.process.wait(30) == 0
    found = node.start().get(f"w/s/runs/{run}")
    assert (found["status"], found["attempts"]) == ("done", 1)


def test_a_run_whose_subprocess_gets_that_term_is_not_charged(launch):
    node = launch(worker("w", "careless:wait_for_a_subprocess", "restart.max_restarts = 0"))
    node.send("w/s")
    subprocess_pid = int(node.wait_file("subprocess"))
    node.process.terminate()
    node.wait_row("/w", state="stopping")
    os.kill(subprocess_pid, signal.SIGTERM)
    assert node.process.wait(30) == 0
    assert list(node.start().events("w/s"))[-1].event == "done"


def test_term_to_one_worker_process_replaces_it_once_its_run_has_ended(launch):
    node = launch(worker("w", "basics:chat_async"))
    run = node.send("w/s", {"pause_at": 3})
    os.kill(pid := int(node.wait_file("at-gate")), signal.SIGTERM)
    node.touch("gate")
    running(node, "/w/processes/0", other_than=pid)
    assert list(node.events("w/s"))[-1].event == "done"
    assert node.get(f"w/s/runs/{run}")["attempts"] == 1
    assert exits(node, "/w/processes/0")[0]["message"] == "it was sent SIGTERM"


def test_a_process_that_was_sent_term_has_stop_timeout(launch):
    node = launch(worker("w", "basics:chat_async", 'stop.timeout = "100ms"'))
    node.send("w/s", {"pause_at": 3})
    os.kill(int(node.wait_file("at-gate")), signal.SIGTERM)
    assert len(set(lines_of(node, "at-gate", 2))) == 2


@pytest.mark.parametrize("ending", ["term", "restart --now"])
def test_an_old_process_whose_run_hangs_can_be_ended(launch, ending):
    node = launch(worker("w", "basics:chat_async", 'stop.timeout = "10m"'))
    node.send("w/s", {"pause_at": 3})
    old = int(node.wait_file("at-gate"))
    node.configure(worker("w", "basics:chat_async", 'stop.timeout = "100ms"'))
    command(node, "reload")
    command(node, "restart", "w")
    if ending == "term":
        os.kill(old, signal.SIGTERM)
    else:
        command(node, "restart", "w", now=True)
    wait_until_gone([old])
    node.touch("gate")
    assert list(node.events("w/s"))[-1].event == "done"


def test_a_backoff_is_called_off_while_a_stop_waits_for_dependents(launch):
    slow = program(
        "web", "trap '' TERM; exec sleep 600", 'depends_on = ["db"]', "stop.timeout = 600"
    )
    node = launch(puppet("db", 'restart.backoff.initial = "30s"') + slow)
    pid = running(node, "/web")
    running(node, "/db", other_than=crash(node, "/db"))  # the first restart has no backoff
    crash(node, "/db")
    node.wait_row("/db", state="backoff")
    wait_for(lambda: psutil.Process(pid).name() == "sleep")
    node.process.terminate()
    node.wait_row("/web", state="stopping")
    assert node.rows()["/db"]["state"] == "stopped"
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(("handler", "at_once"), [("chat", 1), ("chat", 2), ("chat_async", 2)])
def test_a_run_whose_process_is_sent_int_is_retried(launch, handler, at_once):
    node = launch(worker("w", f"basics:{handler}", f"concurrency = {at_once}"))
    node.send("w/s", {"pause_at": 3})
    os.kill(int(node.wait_file("at-gate")), signal.SIGINT)
    assert len(set(lines_of(node, "at-gate", 2))) == 2
    node.touch("gate")
    assert list(node.events("w/s"))[-1].event == "done"


def test_a_program_inherits_no_blocked_or_ignored_signal(launch):
    spoil = (
        "import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]);"
        "[signal.signal(number, signal.SIG_IGN) for number in (1, 2, 3, 10, 14, 20, 28)];"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    config = '[program.p]\ncommand = "grep -E ^Sig(Blk|Ign) /proc/self/status"'
    node = launch(config, wrapper=[sys.executable, "-c", spoil])
    masks = [int(line.split()[1], 16) for line in lines_of(node, ".supervisord-lite/logs/p.log", 2)]
    assert [mask & 0x7FFFFFFF for mask in masks] == [0, 0]  # the C library keeps two for itself


def test_it_runs_with_its_standard_streams_closed(make_node):
    closed = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    config = worker("w", "careless:describe") + puppet("p")
    node = make_node(config, wrapper=closed).launch()
    lines_of(node, "journal")
    assert node.ask("w/s")["stdin"] == ""
    assert node.stop() == 0


@pytest.fixture
def in_a_terminal(make_node):
    """Gives a node that runs in the foreground of a terminal, and the terminal's other side."""

    def start(config, *wrapper):
        node = make_node(config)
        window, tty = pty.openpty()
        node.process = subprocess.Popen(
            [*wrapper, LAUNCHER, "run"],
            cwd=node.folder,
            env=os.environ | ENV,
            preexec_fn=lambda: os.login_tty(tty),
        )
        os.close(tty)
        shown = b""
        while b"try: " not in shown:
            shown += os.read(window, 4096)
        return node, window, shown.decode()

    return start


def test_closing_its_terminal_stops_it_but_a_hup_before_that_reloads(in_a_terminal):
    node, window, _ = in_a_terminal(puppet("p"))
    node.configure(puppet("p") + puppet("added"))
    node.process.send_signal(signal.SIGHUP)
    running(node, "/added")
    os.close(window)
    assert node.process.wait(30) == 0
    assert sorted(lines_of(node, "journal", 4))[2:] == ["-added", "-p"]


def test_under_nohup_it_outlasts_its_terminal(in_a_terminal):
    node, window, _ = in_a_terminal(puppet("p"), "sh", "-c", 'trap "" HUP; exec "$@"', "sh")
    node.configure(puppet("p") + puppet("added"))
    os.close(window)
    assert running(node, "/added")
    assert node.rows()["/"]["state"] == "running"


def test_a_sign_in_link_is_shown_on_a_terminal_and_never_logged(in_a_terminal, launch):
    node, window, shown = in_a_terminal(worker("w", "basics:echo"))
    assert f"dashboard: {node.url}/?key=" in shown
    os.close(window)
    log = launch(worker("w", "basics:echo")).log
    assert "key=" not in log
    assert "supervisord-lite dashboard -c supervisord-lite.toml" in log


def test_the_guardian_outlasts_a_term_to_every_process(launch):
    node = launch(program("p", "trap '' TERM; echo $$ > $1; exec sleep 600", "stop.timeout = 600"))
    pids = lines_of(node, "p.pids")
    node.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(node.process.pid).status() == psutil.STATUS_STOPPED)
    terminate_all(node)
    node.kill()
    wait_until_gone(pids)
