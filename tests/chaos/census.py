"""Counts what the supervisors hold, to show that it does not grow."""

import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

import psutil


class Census(NamedTuple):
    """Processes are those of whole nodes. The rest is the supervisors' own."""

    processes: int
    threads: int
    descriptors: int
    semaphores: int
    memory: int  # resident KiB


# For each node. Thread pools, connection pools and caches fill on demand, up to their bounds.
# SQLite's page caches account for most of the memory.
_SLACK = Census(processes=0, threads=6, descriptors=8, semaphores=0, memory=8192)
_SETTLING = 3.0  # seconds


def take_census(stage):
    """Waits for the counts, memory aside, to stand still for a few looks.

    The supervisors collect their garbage first. The store's errors leave cycles that hold large
    values, and where a supervisor is between two collections says nothing of a leak.
    """
    for node in stage.nodes:
        node.process.send_signal(signal.SIGURG)  # see inside/sitecustomize.py
    stage.make_whole()
    looks, give_up_at = [], time.monotonic() + _SETTLING
    while len(looks) < 4 or (looks[-1][:-1] != looks[-4][:-1] and time.monotonic() < give_up_at):
        time.sleep(0.05)
        counts = (_count(stage, node) for node in stage.nodes)
        looks.append(Census(*map(sum, zip(*counts, strict=True))))
    return looks[-1]


def growth(start, end, nodes):
    """The names of the counts that are not flat."""
    rows = zip(Census._fields, start, end, _SLACK, strict=True)
    return [name for name, before, after, slack in rows if after > before + slack * nodes]


def semaphores_of(pid):
    """Their files. A semaphore is mapped under a temporary name, so the inode is the link."""
    inodes = _semaphore_inodes(pid)
    return [Path(entry) for entry in os.scandir("/dev/shm") if entry.inode() in inodes]


def _semaphore_inodes(pid):
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {int(line.split()[4]) for line in maps if "/dev/shm/sem." in line}


def _count(stage, node):
    supervisor = psutil.Process(node.process.pid)
    return Census(
        len(stage.family(node)),
        supervisor.num_threads(),
        supervisor.num_fds(),
        len(_semaphore_inodes(supervisor.pid)),
        supervisor.memory_info().rss // 1024,
    )
