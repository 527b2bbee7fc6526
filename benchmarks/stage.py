"""Starts each side in a temporary folder, on loopback, and ends what it started."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from harness import Node, free_port, wait_for
from harness.postgres import Postgres, find_binaries

SIDES = Path(__file__).parent / "sides"
PEERS = Path(os.environ["PEERS_VENV"]) / "bin"
ENV = {"PYTHONPATH": str(SIDES)}


@contextlib.contextmanager
def folder():
    with tempfile.TemporaryDirectory(prefix="bench-") as path:
        yield Path(path)


def worker(name, handler, *keys):
    return "\n".join([f"[worker.{name}]", f'handler = "work:{handler}"', *keys, ""])


@contextlib.contextmanager
def ours(config, start=True, env=None, **settings):
    with folder() as path:
        node = Node(path, config, settings=settings, env=ENV | (env or {}))
        node.port = node.http.base_url.port
        with contextlib.closing(node):
            yield node.start() if start else node


@contextlib.contextmanager
def postgres(*options):
    with contextlib.closing(Postgres(find_binaries(), *options)) as server:
        yield server


@contextlib.contextmanager
def process(*command, cwd, **env):
    started = subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | ENV | env,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield started
    finally:
        for member in family(started.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        started.wait()


def peer_figures(script, *args):
    with folder() as path:
        command = [PEERS / "python", SIDES / script, *map(str, args)]
        output = subprocess.check_output(command, cwd=path, env=os.environ | ENV, text=True)
    return list(map(float, output.splitlines()[-1].split()))


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def redis_stack(mode):
    """Gives the port and the processes. `mode` is XADDs to a pipeline, or "async"."""
    port, redis_port = free_port(), free_port()
    with folder() as path, contextlib.ExitStack() as stack:

        def start(*command):
            return stack.enter_context(process(*command, cwd=path, REDIS_PORT=str(redis_port)))

        options = f"--bind 127.0.0.1 --port {redis_port} --appendonly yes --appendfsync everysec"
        server = start("redis-server", *options.split(), "--save", "")
        web = start(PEERS / "uvicorn", "redis_gateway:app", "--port", port, "--log-level", "error")
        wait_for(lambda: listening(redis_port))
        jobs = start(PEERS / "python", SIDES / "redis_worker.py", mode)
        wait_for(lambda: listening(port), longest_pause=0.002)
        yield port, [server.pid, web.pid, jobs.pid]


@contextlib.contextmanager
def litserve():
    port = free_port()
    with folder() as path, process(PEERS / "python", SIDES / "litserve_side.py", port, cwd=path):
        wait_for(lambda: listening(port))
        yield port


@contextlib.contextmanager
def supervisord(programs):
    """Gives its process, and the command that asks for its status."""
    with folder() as path:
        sections = "".join(f"[program:{name}]\ncommand={line}\n" for name, line in programs.items())
        (path / "supervisord.conf").write_text(
            f"[supervisord]\nnodaemon=true\nchildlogdir={path}\n"
            f"[unix_http_server]\nfile={path}/socket\n"
            f"[supervisorctl]\nserverurl=unix://{path}/socket\n[rpcinterface:supervisor]\n"
            f"supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n"
            f"{sections}"
        )
        with process(PEERS / "supervisord", "-c", "supervisord.conf", cwd=path) as started:
            yield started, [PEERS / "supervisorctl", "-c", path / "supervisord.conf", "status"]


def family(pid):
    return [root := psutil.Process(pid), *root.children(recursive=True)]


def pss(processes):
    """In MiB."""
    return sum(one.memory_full_info().pss for one in processes) / 2**20
