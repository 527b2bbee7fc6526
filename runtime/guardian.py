"""The guardian: a process that kills a supervisor's children when the supervisor can't.

Its standard input is a pipe that only the supervisor holds open. At end of file the supervisor is
gone, and the guardian kills everything. Each line on the pipe is a deadline on the monotonic clock,
just before the node's lease runs out. If no new line comes by then, the guardian kills the workers.
It learns who the children are from the *register*, a file that the supervisor keeps up to date.
"""

import math
import os
import select
import time

from .families import Families, unpack_founders


def main(register: int, first: int, middle: int, end: int) -> None:
    """Workers have the tags from `first` to `middle`, and other children from there to `end`."""
    workers, everything = range(first, middle), range(first, end)
    deadline = math.inf
    while True:
        wait = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
        if not select.select([0], [], [], wait)[0]:
            kill_all(register, workers, everything)
            deadline = math.inf
        elif lines := os.read(0, 2**16).split():
            deadline = float(lines[-1])
        else:
            return kill_all(register, everything, everything)


def kill_all(register: int, to_kill: range, everything: range) -> None:
    founders = unpack_founders(os.pread(register, os.fstat(register).st_size, 0))
    for pause in Families(everything, founders).kill(to_kill):
        select.select([], [], [], pause)  # time.sleep fails under libfaketime
