"""A node runs, and keeps its promises, where the kernel is not quite Linux."""

import os
import resource
import shutil
import subprocess
import textwrap

import psutil
from supervision.tools import (
    DAEMONIZE,
    crash,
    lines_of,
    program,
    python_program,
    running,
    wait_until_gone,
    worker,
)

from harness import wait_for
from harness.node import ENV, LAUNCHER

WORKERS = worker("w", "basics:chat") + worker("forked", "basics:chat", 'preload = ["basics"]')

# It runs inside the sandbox, as nothing there can be reached from outside.
IN_THE_SANDBOX = """
    set -e
    "$0" run > log 2>&1 &
    until grep -q "try: " log; do kill -0 $! || { cat log; exit 1; }; sleep 0.1; done
    "$0" send w s '{"crash_at": 5}' --text
    "$0" send forked s '{}' --text
    if grep "can't share" log; then exit 1; fi
    "$0" status
    until [ -s p.pids ]; do sleep 0.1; done
    kill -9 $!
    while grep -qs ") [RS]" /proc/$(cat p.pids)/stat; do sleep 0.1; done
    echo "the daemon is gone"
"""


def test_under_gvisor(make_node):
    """Where runsc can't start, a hard limit stands in for gVisor's refusal to set that limit."""
    sandbox = ["runsc", "--network=none", "--ignore-cgroups", "do"]
    if not shutil.which("runsc") or subprocess.run([*sandbox, "true"], check=False).returncode:
        sandbox = ["bash", "-c", 'ulimit -x 0; exec "$@"', "bash"]
    node = make_node(WORKERS + program("p", f"{DAEMONIZE}; sleep 600"))
    command = [*sandbox, "sh", "-c", textwrap.dedent(IN_THE_SANDBOX), LAUNCHER]
    output = subprocess.check_output(command, cwd=node.folder, env=os.environ | ENV, text=True)
    assert "".join(f"tok-{number}" for number in range(20)) in output
    assert output.endswith("the daemon is gone\n")


# Every Python process of the node imports it. psutil and the standard library have chosen their
# platform by then, and stand in for their own ports.
LIKE_MACOS = """
    import asyncio, ctypes, fcntl, multiprocessing.queues, os, resource, socket, subprocess, sys
    import sysconfig, time, urllib.request, psutil, uvloop

    sysconfig.get_config_vars()
    sys.platform = "darwin"
    del os.posix_fallocate, resource.prlimit, fcntl.F_SETSIG, fcntl.F_SETPIPE_SZ
    del socket.SO_PASSCRED, socket.SOCK_NONBLOCK, time.CLOCK_BOOTTIME

    def refuse(event, arguments):
        if event in ("socket.bind", "socket.connect") and isinstance(arguments[1], str):
            if arguments[1].startswith(("\\0", "/proc")) or len(arguments[1]) > 103:
                raise OSError("no such address on macOS")
        elif event in ("open", "os.listdir", "os.scandir") and str(arguments[0])[:5] == "/proc":
            if "psutil" not in sys._getframe(1).f_code.co_filename:
                raise FileNotFoundError(arguments[0])

    sys.addaudithook(refuse)
"""
NOTIFY = """
import os, signal, socket, subprocess
print(subprocess.Popen(["sleep", "600"]).pid, file=open("p.pids", "a"), flush=True)
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", os.environ["NOTIFY_SOCKET"])
signal.pause()"""


def test_without_the_calls_that_only_linux_has(make_node, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(textwrap.dedent(LIKE_MACOS))
    config = WORKERS + python_program("p", NOTIFY, 'ready = "notify"')
    env = {"PYTHONPATH": f"{site}:{ENV['PYTHONPATH']}"}
    node = make_node(config, folder=tmp_path / ("long" * 40), env=env).start()
    assert node.cli("send", "w", "s", '{"crash_at": 5}').stdout.count(" token ") == 20
    running(node, "/p", other_than=crash(node, "/p"))
    wait_until_gone(lines_of(node, "p.pids")[:1])
    assert node.cli("status").returncode == 0
    assert psutil.Process(running(node, "/forked/processes/0")).parent().ppid() != node.process.pid
    family = [process.pid for process in psutil.Process(node.process.pid).children(recursive=True)]
    node.kill()
    wait_until_gone(family)


def test_only_one_module_has_such_calls():
    signs = "/proc/", "prlimit", "posix_fallocate", "SO_PASSCRED", "SOCK_NONBLOCK", "F_SET", "epoll"
    sources = (
        p for f in ("runtime", "supervisor") for p in (LAUNCHER.parents[1] / f).rglob("*.py")
    )
    assert [p.name for p in sources if any(sign in p.read_text() for sign in signs)] == [
        "kernel.py"
    ]


def test_processes_are_replaced_once_a_shortage_of_descriptors_is_over(launch):
    patient = 'restart = { max_restarts = "unlimited", backoff.max = "50ms" }'
    node = launch(worker("w", "basics:pid", patient) + program("p", "sleep 600", patient))
    old = [node.ask("w/s"), running(node, "/p")]
    limits = resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    for child in psutil.Process(node.process.pid).children(recursive=True):
        child.kill()
    wait_for(lambda: "Too many open files" in node.log)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, limits)
    assert node.ask("w/s") == running(node, "/w/processes/0", other_than=old[0])
    assert running(node, "/p", other_than=old[1])
