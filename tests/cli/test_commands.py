"""The commands, as they are typed."""

import json
import os
import pty
import shlex
import signal
import subprocess

import pytest
from click.testing import CliRunner
from supervision.tools import group, program, puppet, running, worker

from harness import Node, run_cli
from harness.node import ENV, LAUNCHER
from supervisord_lite.supervisor.cli import main

CONFIG = (
    worker("chat", "basics:chat", "restart.max_restarts = 0")
    + worker("echo", "basics:echo")
    + puppet("webapp")
    + group("web", ["webapp"], "one_for_one")
)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("cli"), CONFIG)
    try:
        yield node.start()
    finally:
        node.close()


def invoke(node, *args, **options):
    """In this process, which is quicker. The launcher has tests of its own."""
    config = str(node.folder / "supervisord-lite.toml")
    return CliRunner().invoke(main, [*args, "-c", config], catch_exceptions=False, **options)


@pytest.mark.parametrize("name", main.commands)
def test_every_command_explains_itself_and_takes_a_file(name):
    result = CliRunner().invoke(main, [name, "--help"])
    assert result.exit_code == 0
    assert "-c, --config FILE" in result.output
    assert f"  {name} " in CliRunner().invoke(main, ["-h"]).output


def test_no_summary_is_cut_short_in_80_columns():
    commands = CliRunner().invoke(main, ["-h"], terminal_width=78).output.partition("Commands:")[2]
    assert "..." not in commands


@pytest.mark.parametrize(("theirs", "ours"), [("tail", "`logs NAME`"), ("shutdown", "TERM")])
def test_a_command_of_supervisorctl_is_refused_with_what_to_do(theirs, ours):
    result = CliRunner().invoke(main, [theirs, "-f", "chat"])
    assert (result.exit_code, ours in result.stderr) == (2, True)


def test_status_draws_the_tree(node):
    pid = running(node, "/webapp")
    result = invoke(node, "status")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert lines[2][:3] == ["├─", "web", "running"]
    assert lines[3][:5] == ["│", "└─", "webapp", "running", str(pid)]


def test_status_as_json_is_what_http_gives(node):
    rows = {row["path"]: row for row in json.loads(invoke(node, "status", "--json").stdout)}
    assert rows.keys() == {row["path"] for row in node.http.get("/debug/actors").json()}
    assert (rows["/webapp"]["parent"], rows["/webapp"]["kind"]) == ("/web", "program")
    process = rows["/echo/processes/0"]
    assert all(process[key] > 0 for key in ("pid", "rss_bytes", "open_files", "threads"))


def test_status_imports_no_server_and_no_event_loop(node):
    result = run_cli("status", cwd=node.folder, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"asyncio", "httpx2", "psutil", "rich", "uvloop", "multiprocessing"})


def test_watch_redraws_a_narrow_terminal_until_ctrl_c(node):
    ours, terminal = pty.openpty()
    env = os.environ | ENV | {"TERM": "xterm", "COLUMNS": "80", "LINES": "50"}
    with (
        os.fdopen(ours, "rb", buffering=0) as screen,
        subprocess.Popen(
            ["env", "--default-signal=INT", LAUNCHER, "status", "--watch"],
            cwd=node.folder,
            env=env,
            stdout=terminal,
        ) as watcher,
    ):
        os.close(terminal)
        seen = b""
        while b"NAME" not in seen:
            seen += screen.read(4096)
        node.ask("echo/watched")
        while b"sessions/watched" not in seen or b"0/64" not in seen:  # the note is whole
            seen += screen.read(4096)
        watcher.send_signal(signal.SIGINT)
        while b"\x1b[?1049l" not in seen:  # it gives the screen back
            seen += screen.read(4096)
    assert watcher.returncode == 0


def test_send_prints_the_events_and_events_prints_them_again(node):
    sent = node.cli("send", "chat", "a", '{"n": 2}')
    assert sent.returncode == 0
    assert sent.stdout == '0 token "tok-0"\n1 token "tok-1"\n2 done "generated 2 tokens"\n'
    assert invoke(node, "events", "chat", "a").stdout == sent.stdout
    assert invoke(node, "events", "chat", "a", "--from", "1", "--text").stdout == "tok-1\n"
    last = invoke(node, "events", "chat", "a", "--from", "2", "--json").stdout
    assert json.loads(last)["data"] == "generated 2 tokens"


def test_send_takes_no_message_a_negative_number_or_standard_input(node):
    assert invoke(node, "send", "echo", "b").stdout == "0 done null\n"
    assert invoke(node, "send", "echo", "b", "-1").stdout == "1 done -1\n"
    assert invoke(node, "send", "echo", "b", "-", input='"é"').stdout == '2 done "é"\n'


def test_a_failed_run_is_status_1_and_a_dead_letter_that_can_be_retried(node):
    sent = invoke(node, "send", "chat", "c", '{"crash_at": 0, "always": true}')
    assert sent.exit_code == 1
    assert "supervisord-lite runs show " in sent.stderr
    assert "chat/c" in invoke(node, "dead-letters").stdout
    assert invoke(node, "dead-letters", "retry", "--run", "nope").exit_code == 1
    assert invoke(node, "dead-letters", "retry", "chat").stdout.endswith("retried 1\n")
    assert [event.event for event in node.events("chat/c")] == ["failed", "failed"]
    assert invoke(node, "dead-letters", "purge").stdout == "purged 1 failed, 0 refused\n"


def test_send_gives_advice_that_fits_the_mistake(node):
    forgotten = invoke(node, "send", "echo", '{"n": 2}')
    assert (forgotten.exit_code, "SESSION is missing" in forgotten.stderr) == (2, True)
    assert invoke(node, "send", "echo", "[1]", "null").exit_code == 0
    assert invoke(node, "send", "echo", "7").exit_code == 0
    broken = invoke(node, "send", "echo", "s", "{n: 2}")
    assert (broken.exit_code, "own quotes" in broken.stderr) == (2, False)


@pytest.mark.parametrize(
    ("key", "why"),
    [("autostart = false", "w is stopped"), ('depends_on = ["db"]', "it is waiting for db")],
)
def test_send_says_why_it_waits_and_on_ctrl_c_how_to_cancel(launch, key, why):
    never_ready = program("db", "sleep 600", 'ready = "notify"')
    node = launch(worker("w", "basics:echo", key) + never_ready, ready=False)
    with subprocess.Popen(
        ["env", "--default-signal=INT", LAUNCHER, "send", "w", "s"],
        cwd=node.folder,
        env=os.environ | ENV,
        stderr=subprocess.PIPE,
        text=True,
    ) as sender:
        notice = next(line for line in sender.stderr if "is queued" in line)
        sender.send_signal(signal.SIGINT)
        farewell = sender.stderr.read()
    assert why in notice
    assert sender.returncode == 130
    assert node.cli(*shlex.split(farewell.split("`")[1])[1:]).stdout == "cancelled\n"


def test_status_shows_a_repeated_traceback_once(launch):
    node = launch(worker("w", "basics:chat", "restart.backoff.initial = 0", "processes = 2"))
    invoke(node, "send", "w", "s", '{"crash_at": 0, "always": true, "how": "raise"}')
    shown = invoke(node, "status", "w").stdout
    assert (shown.count("Traceback"), "(as above)" in shown) == (1, True)


def test_status_gives_up_on_a_frozen_supervisor(launch, monkeypatch):
    monkeypatch.setattr("supervisord_lite.supervisor.cli.commands.ANSWER_TIMEOUT", 0.05)
    node = launch(puppet("p"))
    node.process.send_signal(signal.SIGSTOP)
    os.waitpid(node.process.pid, os.WUNTRACED)
    result = invoke(node, "status")
    assert (result.exit_code, "does not answer" in result.stderr) == (1, True)


@pytest.mark.parametrize("name", ["chat", "web"])
def test_logs_of_what_never_printed_are_empty_with_no_supervisor(make_node, name):
    result = invoke(make_node(CONFIG), "logs", name)
    assert (result.exit_code, result.output) == (0, "")


def test_cancel_ends_the_current_run(node):
    node.send("chat/d", {"n": 10**6, "delay": 0.01})
    node.wait_row("/chat/sessions/d", state="running")
    assert invoke(node, "cancel", "chat", "d").stdout == "cancelled\n"
    assert list(node.events("chat/d"))[-1].event == "cancelled"
    assert invoke(node, "cancel", "chat", "d").stdout == "nothing to cancel\n"


def test_stop_start_and_logs_take_a_group(node):
    assert invoke(node, "stop", "web").stdout == "web: stopped\n"
    assert node.rows()["/webapp"]["state"] == "stopped"
    assert invoke(node, "start", "web").stdout == "web: started\n"
    assert invoke(node, "logs", "web").stdout == "up\nup\n"


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["status", "caht"], 1, "the nearest is 'chat'"),
        (["restart", "caht"], 1, "the nearest is 'chat'"),
        (["restart", "zzz"], 1, "nothing is named 'zzz'; there are: webapp, chat"),
        (["logs", "caht"], 1, "the nearest is 'chat'"),
        (["stop", "x" * 100_000], 1, "can't read the request"),
        (["send", "caht", "s"], 1, "caht"),
        (["send", "echo", "s", "hi"], 2, "its own quotes"),
        (["events", "echo", "nobody"], 1, "nobody"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_one_line_on_standard_error(node, args, status, message):
    result = invoke(node, *args)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize("args", [["status"], ["reload"], ["send", "chat", "s"], ["logs", "caht"]])
def test_with_no_supervisor_the_status_is_3(make_node, args):
    result = invoke(make_node(CONFIG), *args)
    assert result.exit_code == 3
    assert "no supervisor is running" in result.stderr


def test_a_parked_run_is_named_to_those_who_send_behind_it_or_signal_another_name(launch):
    node = launch(worker("w", "durable:script"))
    run = node.send("w/s", [["wait", "go"]])
    node.wait_run("w/s", run, "parked")
    command = [LAUNCHER, "send", "w", "s", "[]"]
    with subprocess.Popen(
        command, cwd=node.folder, env=os.environ | ENV, stderr=subprocess.PIPE, text=True
    ) as sender:
        assert f"run {run} is ahead of it, and waits for the signal 'go'" in next(sender.stderr)
        assert (
            "waiting for 'go', and not yet for 'og'" in node.cli("runs", "signal", run, "og").stderr
        )
        assert "id is empty" in node.cli("cancel", "w", "s", "--run", "").stderr
        assert "id is empty" in node.cli("sessions", "signal", "w", "s", "go", "--run", "").stderr
        assert "write true or false" in node.cli("runs", "signal", run, "go", "True").stderr
        assert node.cli("sessions", "signal", "w", "s", "go", "true").stderr == ""
    assert sender.returncode == 0


@pytest.mark.parametrize("words", ["-c FILE stop we", "stop -c FILE we"])
def test_the_shell_completes_names_from_the_file(node, words):
    line = "supervisord-lite " + words.replace("FILE", str(node.folder / "supervisord-lite.toml"))
    env = {"_SUPERVISORD_LITE_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": "4"}
    assert run_cli(cwd="/", env=env).stdout.split() == ["plain,webapp", "plain,web"]


@pytest.mark.parametrize("args", [[], ["check"]])
def test_a_bad_file_is_status_2_and_one_line(make_node, args):
    node = make_node(worker("w", "basics:echo", "mailbx = 1"))
    result = node.cli(*args)
    path = node.folder / "supervisord-lite.toml"
    assert result.returncode == 2
    assert (
        result.stderr == f"error: {path}: worker.w.mailbx: unknown key; the nearest is 'mailbox'\n"
    )


def test_check_names_a_handler_that_is_hidden_by_a_module_in_use(make_node):
    node = make_node('[worker.w]\nhandler = "queue:f"', files={"queue.py": "def f(ctx, m): ..."})
    assert "queue.py has the name of a module that is in use" in node.cli("check").stderr


@pytest.mark.parametrize(
    ("code", "keys", "problem"),
    [
        ("import missing", "", "No module named 'missing'"),
        ("", "", "no attribute 'f'"),
        ("f = 1", "", "can't be called"),
        ("def f(message): ...", "", "handler(ctx, message)"),
        (
            "class f:\n def __init__(self, model): ...\n __call__ = print",
            "options.modle = 1",
            "`options` don't fit",
        ),
        ("import os; os._exit(0)", "", "died while importing"),
        ("import time; time.sleep(600)", 'start_timeout = "100ms"', "longer than start_timeout"),
    ],
)
def test_check_imports_each_handler_in_a_child(make_node, code, keys, problem):
    result = make_node(worker("w", "m:f", keys), files={"m.py": code}).cli("check")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "worker.w.handler" in result.stderr
    assert problem in result.stderr


def test_check_passes_a_good_file_and_warns_of_doubtful_programs(make_node):
    node = make_node(
        worker("w", "basics:echo", 'start_timeout = "365d"')
        + '[program.a]\ncommand = "no-such-command && true"\n'
        + program("b", "true", 'directory = "nowhere"', 'user = "no-such-user"')
    )
    result = node.cli("check")
    assert (result.returncode, result.stdout[-5:]) == (0, ": ok\n")
    keys = [line.split(": ")[1] for line in result.stderr.splitlines()]
    assert keys == ["program.a.command"] * 2 + ["program.b.directory", "program.b.user"]
    assert not (node.folder / ".supervisord-lite").exists()
