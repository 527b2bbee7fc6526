"""Kills what a supervisor started, when that supervisor can't.

It runs as a process of its own, and reads a pipe that only the supervisor holds open. At the
pipe's end it kills everything. Each line is a monotonic time, at which it kills the workers unless
another line has come: by then their node's lease is about to run out.
"""

import math
import os
import select
import sys
import time

from . import kernel

_LONGEST_WAIT = 5.0  # for a process that is stuck in the kernel


def guard(workers: range, everything: range) -> None:
    deadline = math.inf
    while True:
        wait = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
        if not select.select([0], [], [], wait)[0]:
            kill_all(workers)
            deadline = math.inf
        elif lines := os.read(0, 2**16).split():
            deadline = float(lines[-1])
        else:
            return kill_all(everything)


def kill_all(tags: range) -> None:
    give_up_at = time.monotonic() + _LONGEST_WAIT
    while kernel.kill_tagged(tags) and time.monotonic() < give_up_at:
        select.select([], [], [], 0.002)  # time.sleep fails under libfaketime


if __name__ == "__main__":
    first, middle, end = map(int, sys.argv[1:])
    guard(range(first, middle), range(first, end))
