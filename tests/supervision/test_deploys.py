"""`restart` and `reload`."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from supervision.tools import command, lines_of, program, puppet, running, worker

from harness import alive, free_port, wait_for
from supervisord_lite.supervisor import Error

APP = """
import basics
def reply(ctx, message):
    return [VERSION, ctx.attempt, basics.count(ctx, message)]
"""


def app(version):
    return APP.replace("VERSION", str(version))


def test_a_rolling_restart_under_load_fails_and_repeats_no_run(launch):
    node = launch(worker("w", "app:reply", "processes = 2", "spares = 1"), files={"app.py": app(0)})
    enough = threading.Event()

    def load(session):
        replies = []
        while not enough.is_set():
            replies.append(node.ask(f"w/{session}"))
        return replies

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(load, session) for session in "abcd"]
        try:
            for version in range(1, 4):
                (node.folder / "app.py").write_text(app(version))
                command(node, "restart", "w")
                assert node.ask("w/probe")[0] == version
        finally:
            enough.set()
    for replies in (client.result() for client in clients):
        assert [reply[1:] for reply in replies] == [[1, n + 1] for n in range(len(replies))]
    assert node.rows()["/w"]["restarts"] == 0


def test_an_old_process_finishes_its_run_unless_the_restart_is_now(launch):
    node = launch(worker("w", "app:reply"), files={"app.py": app(0)})
    for version, now, expected in [(1, False, [0, 1, 1]), (2, True, [2, 2, 2])]:
        run = node.send("w/s", {"gate": f"gate{version}"})
        old = int(node.wait_file(f"at-gate{version}"))
        (node.folder / "app.py").write_text(app(version))
        command(node, "restart", "w", now=now)
        wait_for(lambda: alive(old) != now)  # noqa: B023
        node.touch(f"gate{version}")
        assert [event.data for event in node.events("w/s", run=run)] == [expected]


def test_the_old_code_goes_on_serving_when_the_new_does_not_load(launch):
    node = launch(worker("w", "app:reply"), files={"app.py": app(1)})
    pid = running(node, "/w/processes/0")
    (node.folder / "app.py").write_text("def reply(:")
    result = node.cli("restart", "w")
    assert result.returncode == 1
    assert "SyntaxError" in result.stderr
    assert (node.ask("w/s")[0], running(node, "/w/processes/0")) == (1, pid)


def test_messages_wait_for_a_stopped_worker(launch):
    node = launch(worker("w", "basics:count"))
    command(node, "stop", "w")
    node.send("w/s")
    assert node.http.get("/readyz").status_code == 503
    command(node, "start", "w")
    assert node.ask("w/s") == 2


def test_a_reload_touches_only_what_changed(launch):
    same = puppet("same") + worker("w", "basics:pid")
    node = launch(
        same
        + puppet("edited")
        + puppet("gone")
        + puppet("retuned")
        + puppet("enabled", "autostart = false")
    )
    paths = ["/same", "/w/processes/0", "/retuned", "/edited", "/gone"]
    before = [running(node, path) for path in paths]
    node.configure(
        same
        + "processes = 2\n"
        + puppet("edited", 'env.A = "1"', 'depends_on = ["new"]')
        + puppet("new")
        + puppet("retuned", "restart.max_restarts = 9")
        + puppet("enabled")
    )
    changes = {what: set(names) for what, names in command(node, "reload").items()}
    assert changes == {
        "added": {"new"},
        "changed": {"w", "edited", "retuned", "enabled"},
        "removed": {"gone"},
    }
    assert [alive(pid) for pid in before] == [True, True, True, False, False]
    assert all(running(node, path) for path in ("/new", "/edited", "/enabled", "/w/processes/1"))
    assert "/gone" not in node.rows()
    assert node.cli("reload").stdout == "nothing changed\n"


def test_hup_reloads_and_a_bad_file_changes_nothing(launch):
    node = launch(puppet("a"))
    pid = running(node, "/a")
    node.configure(puppet("b", "proceses = 2"))
    node.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "the reload failed" in node.log)
    assert node.cli("reload").returncode == 2
    node.settings["sync"] = "os"
    node.configure(puppet("b"))
    with pytest.raises(Error, match=r"supervisor\.sync.*restart the supervisor"):
        command(node, "reload")
    assert (list(node.rows()), running(node, "/a")) == (["/", "/a"], pid)
    del node.settings["sync"]
    node.configure(puppet("b"))
    node.process.send_signal(signal.SIGHUP)
    assert lines_of(node, "journal", 3) == ["+a", "-a", "+b"]


def test_a_worker_keeps_its_old_handler_until_a_reload_can_load_the_new(launch):
    node = launch(worker("w", "basics:echo"))
    node.configure(worker("w", "app:reply", "processes = 2"))
    with pytest.raises(Error, match="No module named 'app'"):
        command(node, "reload")
    running(node, "/w/processes/1")
    assert node.ask("w/s", "old") == "old"
    (node.folder / "app.py").write_text(app(7))
    assert command(node, "reload")["changed"] == ["w"]
    assert node.ask("w/s")[0] == 7


def test_a_program_that_fails_with_its_new_command_goes_back_to_the_old(launch):
    once = 'restart.when = "never"'
    node = launch(puppet("p", once))
    running(node, "/p")
    node.configure(program("p", "exit 4", 'ready.log = "up"', once))
    with pytest.raises(Error, match="p did not start: it exited with status 4"):
        command(node, "reload")
    assert node.rows()["/p"]["state"] == "running"
    assert lines_of(node, "journal") == ["+p", "-p", "+p"]


def test_a_reload_can_bring_the_first_worker_and_turn_it_into_a_program(launch):
    node = launch(puppet("p"), settings={"listen": "off"})
    node.configure(worker("p", "basics:echo"))
    command(node, "reload")
    assert node.cli("send", "p", "s", "1").stdout == "0 done 1\n"
    node.configure(puppet("p"))
    command(node, "reload")
    assert node.wait_row("/p", state="running")["kind"] == "program"


def test_a_reload_whose_store_cannot_be_opened_removes_nothing(launch):
    store = f"postgresql://127.0.0.1:{free_port()}/nothing"
    node = launch(puppet("p"), settings={"store": store, "listen": "off"})
    pid = running(node, "/p")
    node.configure(worker("w", "basics:echo"))
    with pytest.raises(Error):
        command(node, "reload")
    assert running(node, "/p") == pid
