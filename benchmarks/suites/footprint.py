"""What it costs to be there."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import client
import stage
from figures import benchmark, cost, medians, timed

from harness import wait_for
from harness.node import ENV, LAUNCHER

JOB = {"n": 1}
IDLE_SECONDS = 30


def first_answer(port):
    wait_for(lambda: stage.listening(port), longest_pause=0.002)
    client.run(client.fetch(port, client.fresh("w"), JOB)).check(JOB)


@contextlib.contextmanager
def our_stack():
    with (
        stage.ours(stage.worker("w", "stream"), start=False) as node,
        stage.process(LAUNCHER, cwd=node.folder, **ENV | stage.ENV) as started,
    ):
        yield node.port, [started.pid]


def start_and_idle(stack):
    began = time.perf_counter()
    with stack as (port, pids):
        first_answer(port)
        cold = (time.perf_counter() - began) * 1000
        time.sleep(1)
        return cold, stage.pss(member for pid in pids for member in stage.family(pid))


@benchmark
def one_worker():
    ours = sorted(start_and_idle(our_stack()) for _ in range(5))[2]
    theirs = sorted(start_and_idle(stage.redis_stack(100)) for _ in range(5))[2]
    yield cost("cold start to first answer", "ms", ours[0], "Redis stack", theirs[0], 1)
    yield cost("idle memory with one worker, PSS", "MiB", ours[1], "Redis stack", theirs[1], 1.25)


def all_run(status):
    answer = subprocess.run(
        status, capture_output=True, env=os.environ | ENV, text=True, check=False
    )
    return answer.stdout.lower().count("running") >= 50


def time_of(status):
    took, is_right = timed(all_run, status)
    assert is_right
    return took


def idle(pid, status):
    """The CPU and memory of the supervisor's own processes."""
    wait_for(lambda: all_run(status))
    own = [member for member in stage.family(pid) if member.name() != "sleep"]

    def cpu_seconds():
        tasks = (task for member in own for task in Path(f"/proc/{member.pid}/task").iterdir())
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    cpu = (cpu_seconds() - before) / IDLE_SECONDS * 100
    return cpu, stage.pss(own)


@benchmark
def fifty_programs():
    programs = {f"p{number}": "sleep 3600" for number in range(50)}
    config = "".join(f'[program.{name}]\ncommand = "{line}"\n' for name, line in programs.items())

    def status_of(node):
        return [LAUNCHER, "status", "-c", node.folder / "supervisord-lite.toml"]

    with stage.ours(config) as node:
        ours = idle(node.process.pid, status_of(node))
    with stage.supervisord(programs) as (started, status):
        theirs = idle(started.pid, status)
        with stage.ours(config) as node:
            wait_for(lambda: all_run(status_of(node)))
            our_time, their_time = medians(21, lambda: (time_of(status_of(node)), time_of(status)))
    yield cost("50 idle programs, CPU", "%", ours[0], "supervisord", theirs[0], 1)
    yield cost("50 idle programs, PSS", "MiB", ours[1], "supervisord", theirs[1], 1)
    yield cost("`status` of 50 programs", "ms", our_time, "supervisorctl", their_time, 1)
