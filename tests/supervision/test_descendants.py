"""Descendants are found, counted and ended, however they were started."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time

import psutil
import pytest
from supervision.tools import (
    DAEMONIZE,
    command,
    crash,
    exits,
    lines_of,
    program,
    python_program,
    running,
    wait_until_gone,
)

from harness import alive, need, wait_for
from harness.node import LAUNCHER
from supervisord_lite.runtime import kernel
from supervisord_lite.runtime.families import Families, Founder

TAGS = range(2**50 + os.getpid(), 2**50 + os.getpid() + 1)  # no node's, and no other test's

# It prints the pids of a child, of one in a session of its own, of one with no output, and its own.
BROOD = (
    "sleep 600 & a=$!; setsid -f sh -c 'echo pid $$; exec sleep 600'; "
    "sleep 600 >/dev/null 2>&1 & printf 'pid %s\\n' $a $! $$; wait"
)
AS_NOBODY = {
    "su": ["su", "nobody", "-s", "/bin/sh", "-c", BROOD],
    "su -": ["su", "-", "nobody", "-s", "/bin/sh", "-c", BROOD],
    "runuser": ["runuser", "-u", "nobody", "--", "sh", "-c", BROOD],
}


def brood_of(node):
    def printed():
        return [int(line.split()[-1]) for line in node.log.splitlines() if "| pid " in line]

    wait_for(lambda: len(printed()) >= 4)
    return printed()[:4]


@pytest.mark.parametrize("ending", ["kill the node", "kill both", "kill the program", "stop --now"])
@pytest.mark.parametrize("tool", AS_NOBODY)
def test_what_a_program_starts_through_su_ends_with_it(launch, tool, ending):
    need(os.geteuid() == 0 and shutil.which(AS_NOBODY[tool][0]), f"root, and {tool}")
    node = launch(f"[program.p]\ncommand = {json.dumps(AS_NOBODY[tool])}")
    pids = [*brood_of(node), running(node, "/p")]
    if ending == "kill the node":
        node.kill()
    elif ending == "kill both":
        node.process.send_signal(signal.SIGSTOP)
        children = psutil.Process(node.process.pid).children()
        next(child for child in children if "guardian" in child.cmdline()).kill()
        node.kill()
        node.start()
    elif ending == "kill the program":
        crash(node, "/p")
    else:
        command(node, "stop", "p", now=True)
    wait_until_gone(pids)


@pytest.mark.parametrize("limits", ["-x 100000", "-m 100000000", "-x 100000 -m 100000000"])
def test_they_end_with_a_supervisor_that_has_hard_limits(launch, limits):
    wrapper = ["bash", "-c", f'ulimit {limits}; exec "$@"', "bash"]
    is_taggable = not ("-x" in limits and "-m" in limits)
    node = launch(program("p", f"{DAEMONIZE if is_taggable else ':'}; {BROOD}"), wrapper=wrapper)
    pids = [*brood_of(node), *(lines_of(node, "p.pids") if is_taggable else ())]
    node.kill()
    wait_until_gone(pids)


def test_a_stranger_that_writes_to_a_programs_output_is_left_alone(make_node):
    script = 'read pid; exec sleep 600 > "/proc/$pid/fd/1"'
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, text=True) as stranger:
        try:
            node = make_node(program("p", "exec sleep 600")).start()
            print(running(node, "/p"), file=stranger.stdin, flush=True)
            wait_for(lambda: psutil.Process(stranger.pid).name() == "sleep")
            guardian = psutil.Process(node.process.pid).children()
            node.kill()
            wait_until_gone([process.pid for process in guardian])
            assert alive(stranger.pid)
        finally:
            stranger.kill()


@pytest.mark.parametrize("detach", ["", "setsid -w"], ids=["from a shell", "as cron would"])
@pytest.mark.parametrize("ending", ["kill the node", "stop"])
def test_so_is_a_stranger_that_is_younger_than_the_program(launch, ending, detach):
    node = launch(program("p", "exec sleep 600"))
    first = kernel.describe(running(node, "/p"))
    wait_for(lambda: not first.may_have_started_within(0.01))  # start times come in ticks
    script = f"{detach} sh -c 'echo $$; exec sleep 600 > /proc/{first.pid}/fd/1'; :"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as shell:
        stranger = psutil.Process(int(shell.stdout.readline()))
        try:
            wait_for(lambda: stranger.name() == "sleep")
            if ending == "stop":
                command(node, "stop", "p")
            else:
                guardian = psutil.Process(node.process.pid).children()
                node.kill()
                wait_until_gone([process.pid for process in guardian])
            assert alive(stranger.pid)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                stranger.kill()


def test_so_is_an_orphan_of_an_operators_shell(make_node):
    script = 'read pid; (sleep 600 > "/proc/$pid/fd/1" & echo $!); read _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", script], start_new_session=True, **pipes) as shell:
        try:
            node = make_node(program("p", "exec sleep 600")).start()
            print(running(node, "/p"), file=shell.stdin, flush=True)
            stranger = psutil.Process(int(shell.stdout.readline()))
            wait_for(
                lambda: stranger.name() == "sleep" and not psutil.Process(shell.pid).children()
            )
            command(node, "stop", "p")
            assert alive(stranger.pid)
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


def test_a_daemon_with_no_tag_is_found_when_a_subreaper_has_adopted_it(launch):
    subreaper = (
        "import ctypes, subprocess, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0);"
        "subprocess.run(sys.argv[1:])"
    )
    no_tags = ["bash", "-c", 'ulimit -x 100000 -m 100000000; exec "$@"', "bash"]
    node = launch(program("p", BROOD), wrapper=[sys.executable, "-c", subreaper, *no_tags])
    pids = brood_of(node)
    psutil.Process(running(node, "/p")).parent().terminate()
    wait_until_gone(pids)


@contextlib.contextmanager
def sleeper(**options):
    with subprocess.Popen(["sleep", "600"], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_stranger_that_has_the_pid_of_a_child_that_ended_is_no_member():
    with sleeper(start_new_session=True) as stranger:
        earlier = kernel.describe(stranger.pid).started - 1
        assert not Families(TAGS, [Founder(TAGS[0], 0, stranger.pid, earlier)]).members()


def test_nor_is_what_an_application_starts_while_its_node_is_starting_a_program():
    with kernel.tagging(TAGS[0]), sleeper(), sleeper(start_new_session=True) as child:
        assert Families(TAGS).members() == {TAGS[0]: [child.pid]}


def test_a_daemon_that_forks_just_after_the_processes_were_listed_is_killed(monkeypatch):
    script = "read _; setsid sleep 600 >&- & echo $!"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with kernel.tagging(TAGS[0]):
        parent = subprocess.Popen(["sh", "-c", script], start_new_session=True, **pipes)
    list_processes, daemon = kernel.list_processes, []

    def list_and_let_it_fork():
        listed = list_processes()
        if not daemon:
            daemon.append(int(parent.communicate()[0]))
        return listed

    monkeypatch.setattr(kernel, "list_processes", list_and_let_it_fork)
    for pause in Families(TAGS).kill(TAGS):
        time.sleep(pause)
    if has_survived := alive(daemon[0]):
        os.kill(daemon[0], signal.SIGKILL)
    assert not has_survived


def test_the_children_of_a_supervisor_that_is_itself_a_program_end_with_it(make_node):
    inner = make_node(program("p", f"{DAEMONIZE}; sleep 600"))
    words = json.dumps([str(LAUNCHER), "run", "-c", str(inner.folder / "supervisord-lite.toml")])
    outer = make_node(f'[program.inner]\ncommand = {words}\nrestart.when = "never"').start()
    daemon = lines_of(inner, "p.pids")
    crash(outer, "/inner")
    wait_until_gone(daemon)


def test_they_end_with_an_application_that_has_made_its_own_import_path(launch, tmp_path):
    (package := tmp_path / "vendor" / "supervisord_lite").mkdir(parents=True)
    for name in ("runtime", "supervisor"):
        (package / name).symlink_to(LAUNCHER.parents[1] / name)
    application = f"""
import asyncio, sys
sys.path += {[str(package.parent), sysconfig.get_path("purelib")]}
from supervisord_lite.supervisor import Supervisor
async def main():
    async with Supervisor.from_file("supervisord-lite.toml"):
        print("try: ", flush=True)
        await asyncio.Event().wait()
asyncio.run(main())"""
    wrapper = [os.path.realpath(sys.executable), "-c", application]
    node = launch(program("p", "echo $$ > $1; exec sleep 600"), wrapper=wrapper)
    pids = lines_of(node, "p.pids")
    node.kill()
    wait_until_gone(pids)


def test_a_stop_gives_the_program_behind_a_wrapper_script_its_time(launch):
    app = "trap 'until [ -e gate ]; do sleep 0.01; done; echo saved > saved; exit' TERM"
    script = f'sh -c "{app}; echo up; sleep 600 & wait"; echo never'
    node = launch(program("p", script, 'ready.log = "up"', 'stop.timeout = "10m"'))
    wrapper = running(node, "/p")
    node.process.terminate()
    wait_until_gone([wrapper])
    node.touch("gate")
    assert node.process.wait(30) == 0
    assert (node.folder / "saved").read_text() == "saved\n"


def test_a_descendant_that_ignores_the_stop_is_killed_after_the_timeout(launch):
    script = """sh -c "trap '' TERM; echo \\$\\$ > $1; exec sleep 600" & wait"""
    node = launch(program("p", script, 'stop.timeout = "200ms"'))
    [pid] = lines_of(node, "p.pids")
    command(node, "stop", "p")
    assert not alive(int(pid))


def test_memory_and_cpu_count_descendants(launch):
    hog = "hoard = b'x' * 160_000_000\nwhile True: pass"
    node = launch(program("p", f'{sys.executable} -c "{hog}" & wait'))
    node.wait_row("/p", rss_bytes=lambda size: (size or 0) > 160_000_000)
    node.wait_row("/p", cpu_percent=lambda percent: percent > 2)
    wait_for(lambda: max(node.rows("p")["/p"]["samples"]["rss_bytes"], default=0) > 160_000_000)


def test_the_first_max_memory_may_come_with_a_reload(launch):
    node = launch(config := program("p", "sleep 600", 'restart.when = "never"'))
    node.configure(f'{config}max_memory = "1KB"')
    command(node, "reload")
    assert wait_for(lambda: exits(node, "/p"))[0]["cause"] == "max_memory"


def test_max_memory_counts_what_forks_share_once(launch):
    forks = (
        "import os, time\nhoard = b'x' * 100_000_000\nos.fork(), os.fork()\n"
        "while not os.path.exists('grow'): time.sleep(0.01)\n"
        "more = b'y' * 100_000_000\ntime.sleep(600)"
    )
    leak = "import time; hoard = b'x' * 100_000_000; time.sleep(600)"
    never = 'restart.when = "never"'
    node = launch(
        python_program("forks", forks, 'max_memory = "250MB"', never)
        + python_program("leak", leak, 'max_memory = "50MB"', never, "autostart = false")
    )
    node.wait_row("/forks", rss_bytes=lambda size: (size or 0) > 400_000_000)
    for _ in range(2):  # each takes a check of all the limits
        command(node, "start", "leak")
        node.wait_row("/leak", state="failed")
    assert node.rows()["/forks"]["state"] == "running"
    node.touch("grow")
    node.wait_row("/forks", state="failed")
    assert exits(node, "/forks")[0]["cause"] == "max_memory"
