"""Tags every child, so that all its descendants can be found and none outlives this node."""

import asyncio
import contextlib
import hashlib
import math
import os
import secrets
import subprocess
import sys
from collections import defaultdict
from itertools import count

from supervisord_lite.runtime import guardian, kernel

from ..forks import withheld
from .waiting import process_end

# A tag is: the state folder, this start of the node, worker or program, and a serial number.
_SERIALS = 2**21
_STARTS = 2**14
_FOLDERS = 2**26
# The guardian is a shell until it is needed, which takes a fiftieth of Python's memory.
_WAIT_IN_SHELL = ("/bin/sh", "-c", 'read _; exec "$@"', "guardian")


class Lineage:
    def __init__(self, identity: str, *, leased: bool) -> None:
        """`identity` is the same for each node that holds one state folder's lock."""
        folder = int.from_bytes(hashlib.sha256(identity.encode()).digest()) % _FOLDERS + _FOLDERS
        span = 2 * _SERIALS
        self._ancestors = range(folder * _STARTS * span, (folder + 1) * _STARTS * span)
        first = self._ancestors.start + secrets.randbelow(_STARTS) * span
        self._tags = range(first, first + span)
        self._serials = count()
        self._in_use: set[int] = set()
        self._leased = leased
        self._deadline = math.inf
        self._pipe: int | None = None

    def new_tag(self, *, worker: bool) -> int:
        while True:
            tag = self._tags[next(self._serials) % _SERIALS + (0 if worker else _SERIALS)]
            if tag not in self._in_use:
                self._in_use.add(tag)
                return tag

    async def extinguish(self, tag: int) -> int:
        """Kills all that bear the tag, and returns how many there were once they are gone."""
        found = await _kill_all(range(tag, tag + 1))
        self._in_use.discard(tag)
        return found

    async def clear_remains(self) -> None:
        """An earlier node's guardian may still be at work, or may have been killed with it."""
        await _kill_all(self._ancestors)

    def members(self) -> dict[int, list[int]]:
        """The pids that bear each tag."""
        found = defaultdict(list)
        for pid, tag in kernel.tagged(self._tags):
            found[tag].append(pid)
        return found

    def kill_workers_at(self, deadline: float) -> None:
        """Has the guardian do so at this monotonic time, unless it is told otherwise by then."""
        self._deadline = deadline
        if self._pipe is not None and self._leased:
            with contextlib.suppress(BrokenPipeError, BlockingIOError):
                os.write(self._pipe, b"%f\n" % deadline)

    async def guard(self) -> None:
        """Keeps a guardian running until it is cancelled."""
        bounds = self._tags.start, self._tags[_SERIALS], self._tags.stop
        command = (sys.executable, "-P", "-m", guardian.__name__, *map(str, bounds))
        while True:
            with subprocess.Popen(
                command if self._leased else _WAIT_IN_SHELL + command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            ) as process:
                assert process.stdin
                self._pipe = process.stdin.fileno()
                os.set_blocking(self._pipe, False)
                self.kill_workers_at(self._deadline)
                try:
                    with withheld(self._pipe):
                        await process_end(process.pid)
                finally:
                    self._pipe = None
                    process.kill()
                    if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                        guardian.kill_all(self._tags)
            await asyncio.sleep(0.01)


async def _kill_all(tags: range) -> int:
    found = alive = kernel.kill_tagged(tags)
    delay = 0.0005
    while alive and delay < 5:  # one that is stuck in the kernel will run no more of its own code
        await asyncio.sleep(delay)
        alive, delay = kernel.kill_tagged(tags), delay * 1.5
    return found
