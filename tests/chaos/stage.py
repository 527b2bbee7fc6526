"""The nodes under test, their store, and the way to find their processes."""

import contextlib
import json
import signal
import time
from pathlib import Path
from random import Random

import psutil

from harness import Node, alive, need, wait_for
from harness.postgres import Postgres, find_binaries
from supervisord_lite.supervisor.cli.remote import call

from .census import semaphores_of
from .history import MAILBOX, MAX_RESTARTS, Note
from .pulses import Pulses, whole_lines

LEASE = 1.5  # seconds

_INSIDE = Path(__file__).with_name("inside")
_LAST_BREATH = 3.0  # seconds; it takes milliseconds on an idle machine
_SIGNS_OF_A_BUG = ("internal error", "Exception in", "never retrieved")
_WORKERS = {
    "solo": 'handler = "inside.actors:plain"\nprocesses = {solos}',
    "threads": """handler = "inside.actors:plain"
concurrency = 4
slow_readers = "pace"
window = 4""",
    "tasks": 'handler = "inside.actors:asynchronous"',
    "tally": 'handler = "inside.actors:tally"',
}
# A process is forgiven as soon as it is ready, so that only runs use their budgets up.
_POLICY = f"""
mailbox = {MAILBOX}
stop.timeout = "2s"
restart.max_restarts = {MAX_RESTARTS}
restart.on_exhausted = "50ms"
restart.backoff = {{ initial = "2ms", max = "10ms", reset_after = 0 }}
"""
_DAEMON = """
[program.daemon]
command = ["sh", "-c", "setsid sleep 3600 & exec sleep 3600"]
"""


def own_postgres(**options):
    return contextlib.closing(Postgres(need(find_binaries(), "PostgreSQL's initdb"), **options))


class Stage:
    """One node on SQLite or, with a `postgres` of its own, three.

    `machines` are those of network.py, one for each node. `settings` are for [supervisor].
    """

    def __init__(self, folder, history, seed, bug, postgres=None, machines=None, **settings):
        self.folder = folder
        self.seed = seed
        self.bug = bug
        self.postgres = postgres
        self.pulses = Pulses(folder / "pulses", history)
        self._notes = folder / "notes"
        self._notes.touch()
        self.history = history
        self._random = Random(seed)
        self._editions = dict.fromkeys(_WORKERS, 0)
        if postgres:
            settings = postgres.settings() | {"lease": LEASE} | settings
        env = {
            "PYTHONPATH": f"{_INSIDE}:{_INSIDE.parent}",
            "CHAOS_PULSES": str(self.pulses.path),
            "CHAOS_NOTES": str(self._notes),
        }
        # Or glibc keeps the memory of large values that were freed, which would look like a leak.
        env["MALLOC_MMAP_THRESHOLD_"] = str(2**17)
        self.nodes = [
            Node(
                home := folder / f"node{number}",
                self._config(),
                settings=settings,
                env={**env, "CHAOS_NODE": str(home), "CHAOS_BUG": bug or ""},
                **({"host": machine.host, "wrapper": machine.inside} if machine else {}),
            )
            for number, machine in enumerate(machines or [None] * (3 if postgres else 1))
        ]
        self.addresses = [node.url.removeprefix("http://") for node in self.nodes]

    def start(self, node):
        node.env["CHAOS_SKEW"] = str(self._random.randint(-7200, 7200))
        return node.start(ready=False)

    def stop(self, node, number):
        """Notes all that is still there a moment later, before a new start could clear it away."""
        semaphores = semaphores_of(node.process.pid)
        if (status := node.stop(number)) != (0 if number == signal.SIGTERM else -number):
            self.history.surprises.append(f"{node.folder.name} ended with status {status}")
        give_up_at = time.monotonic() + _LAST_BREATH
        while self.family(node) and time.monotonic() < give_up_at:
            time.sleep(0.02)
        for process in self.family(node):
            with contextlib.suppress(psutil.Error):
                self.history.survivors.append(f"{process.cmdline()}, {process.status()}")
                process.kill()
        self.history.survivors += [str(path) for path in semaphores if path.exists()]

    def reconfigure(self, node, worker):
        """Changes the file so that the worker needs new processes."""
        self._editions[worker] += 1
        node.configure(self._config())

    def family(self, node):
        """Its living processes, wherever they have been reparented."""
        return [process for process in psutil.process_iter() if self.node_of(process) is node]

    def node_of(self, process):
        """None for any process that is not ours, and so must never be signalled."""
        try:
            home = process.environ().get("CHAOS_NODE")
        except psutil.Error:
            return None
        return next((node for node in self.nodes if str(node.folder) == home), None)

    def make_whole(self):
        """Replaces the workers' processes.

        A forkserver that was killed comes back only when one is needed. And the supervisor keeps
        each one's last job, which may be large.
        """
        for node in self.nodes:
            for name in _WORKERS:
                call(node.folder / "supervisord-lite.toml", "restart", name=name, now=True)
            wait_for(lambda node=node: _is_whole(node), what="every process to be running")

    def read_notes(self):
        lines = whole_lines(self._notes.read_bytes())
        self.history.notes = [Note(*json.loads(line)) for line in lines]

    def close(self):
        for node in self.nodes:
            if node.process and alive(node.process.pid):
                self.stop(node, signal.SIGKILL)
            node.close()
            for line in node.log.splitlines():
                if any(sign in line for sign in _SIGNS_OF_A_BUG):
                    self.history.surprises.append(f"{node.folder.name} logged: {line}")

    def _config(self):
        solos = 1 if self.postgres else 3
        return _DAEMON + "".join(
            f'[worker.{name}]\n{keys.format(solos=solos)}\nenv.EDITION = "{self._editions[name]}"'
            + _POLICY
            for name, keys in _WORKERS.items()
        )


def _is_whole(node):
    return all(
        row["state"] == "running" for row in node.rows().values() if row["kind"] == "process"
    )
