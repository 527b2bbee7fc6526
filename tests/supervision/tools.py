"""Programs for the tests to supervise, and quick ways to command a node."""

import json
import os
import signal
import sys

from harness import alive, wait_for
from supervisord_lite.supervisor.cli.remote import call

NO_BACKOFF = "restart.backoff.initial = 0"

# Notes its starts and stops in `journal`, and exits with status 0 on USR1 and 3 on USR2.
PUPPET = """
    trap 'echo "-$SUPERVISORD_LITE_NAME" >> journal; exit' TERM
    trap 'exit 0' USR1
    trap 'exit 3' USR2
    echo "+$SUPERVISORD_LITE_NAME" >> journal
    echo up
    sleep 600 & wait
"""

# Leaves a daemon that has a new session, no environment and no descriptors; its pid is in $1.
DAEMONIZE = """env -i setsid -f sh -c "echo \\$\\$ >> $1; exec sleep 600" <&- >&- 2>&-"""


def program(name, script, *lines):
    command = json.dumps(["sh", "-c", script, "sh", f"{name}.pids"])
    return "\n".join([f"[program.{name}]", f"command = {command}", *lines, ""])


def python_program(name, code, *lines):
    command = json.dumps([sys.executable, "-c", code])
    return "\n".join([f"[program.{name}]", f"command = {command}", *lines, ""])


def puppet(name, *lines):
    return program(name, PUPPET, 'ready = { log = "^up$" }', *lines)


def worker(name, handler, *lines):
    return "\n".join([f"[worker.{name}]", f'handler = "{handler}"', *lines, ""])


def group(name, members, strategy, *lines):
    keys = [f"members = {json.dumps(members)}", f'strategy = "{strategy}"']
    return "\n".join([f"[group.{name}]", *keys, *lines, ""])


def command(node, verb, name=None, now=False):
    """As the command line would, without the time that it takes to start."""
    arguments = {"start": {"name": name}, "reload": {}}.get(verb, {"name": name, "now": now})
    return call(node.folder / "supervisord-lite.toml", verb, **arguments)


def running(node, path, other_than=None):
    """The pid, once it is ready."""
    return node.wait_row(path, state="running", pid=lambda pid: pid not in (None, other_than))[
        "pid"
    ]


def crash(node, path, number=signal.SIGKILL):
    os.kill(pid := running(node, path), number)
    return pid


def lines_of(node, name, count=1):
    """The lines of a file in the node's folder, once there are that many."""
    path = node.folder / name
    wait_for(lambda: path.exists() and path.read_text().count("\n") >= count, what=name)
    return path.read_text().splitlines()


def exits(node, path):
    return node.rows(path.split("/")[1])[path]["exits"]


def wait_until_gone(pids):
    wait_for(lambda: not any(map(alive, map(int, pids))), what=f"the end of {pids}")
