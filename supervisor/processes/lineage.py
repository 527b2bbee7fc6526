"""Keeps track of every child's descendants, so that none outlives its child or this node.

runtime/families.py finds them. Here each child gets its tag and is entered in the *register*: a
file from which the guardian, or else the next start, learns who the children were.
"""

import asyncio
import contextlib
import logging
import math
import os
import random
import subprocess
from itertools import count
from pathlib import Path

from supervisord_lite.runtime import guardian, kernel
from supervisord_lite.runtime.families import Families, Founder, unpack_founders

from ..forks import withheld
from .helpers import helper_command
from .waiting import process_end

log = logging.getLogger("supervisord_lite")

# A tag is: the state folder and boot, this start of the node, worker or program, a serial number.
_SERIALS = 2**21
_STARTS = 2**14
_FOLDERS = 2**26
# A service manager may signal every process, and the guardian has to outlast the supervisor.
_DEAF = "trap '' HUP INT TERM"
_AFTER_A_SHORTAGE = 0.1  # seconds to wait when there is no descriptor or process to be had


class Lineage:
    def __init__(self, identity: str, register: Path, *, leased: bool) -> None:
        """`identity` is the same for each node that holds one state folder's lock."""
        # A seed is hashed, and without hashlib, which would page in 2 MiB of OpenSSL.
        folder = random.Random(f"{identity} {kernel.boot_id()}").randrange(_FOLDERS, 2 * _FOLDERS)
        span = 2 * _SERIALS
        self._ancestors = range(folder * _STARTS * span, (folder + 1) * _STARTS * span)
        first = self._ancestors.start + random.SystemRandom().randrange(_STARTS) * span
        self._tags = range(first, first + span)
        self._families = Families(self._tags)
        self._register = os.open(register, os.O_RDWR | os.O_CREAT, 0o600)
        self._serials = count()
        self._rows: dict[int, int] = {}  # of the register, for each tag in use
        self._free_rows: list[int] = []
        self._leased = leased
        self._deadline = math.inf
        self._pipe: int | None = None

    def close(self) -> None:
        os.close(self._register)

    def new_tag(self, *, worker: bool) -> int:
        while True:
            tag = self._tags[next(self._serials) % _SERIALS + (0 if worker else _SERIALS)]
            if tag not in self._rows:
                self._rows[tag] = self._free_rows.pop() if self._free_rows else len(self._rows)
                return tag

    def enter(self, tag: int, pid: int, output: int | None = None) -> None:
        """Notes a child that has just been started, and the pipe that it writes its output to."""
        started = math.inf
        with contextlib.suppress(OSError):
            started = process.started if (process := kernel.describe(pid)) else started
        founder = Founder(tag, 0 if output is None else os.fstat(output).st_ino, pid, started)
        self._families.add(founder)
        self._write_row(self._rows[tag], founder)

    def members(self) -> dict[int, list[int]]:
        """The pids that have each tag. Nothing, while they can't be looked up."""
        with contextlib.suppress(OSError):
            return self._families.members()
        return {}

    def living(self, tag: int) -> list[kernel.Process]:
        with contextlib.suppress(OSError):
            return self._families.living({tag})
        return []

    async def extinguish(self, tag: int) -> None:
        """Kills the family, and frees its tag once all of it is gone."""
        await _kill(self._families, range(tag, tag + 1))
        self._families.remove(tag)
        self._free_rows.append(row := self._rows.pop(tag))
        self._write_row(row, Founder(0))

    async def clear_remains(self) -> None:
        """An earlier node's guardian may still be at work, or may have been killed with it."""
        earlier = unpack_founders(os.pread(self._register, os.fstat(self._register).st_size, 0))
        founders = [_if_still_there(one) for one in earlier if one.tag in self._ancestors]
        await _kill(Families(self._ancestors, founders), self._ancestors)
        os.ftruncate(self._register, 0)

    def kill_workers_at(self, deadline: float) -> None:
        """Has the guardian do so at this monotonic time, unless it is told otherwise by then."""
        self._deadline = deadline
        if self._pipe is not None and self._leased:
            with contextlib.suppress(BrokenPipeError, BlockingIOError):
                os.write(self._pipe, b"%f\n" % deadline)

    async def guard(self) -> None:
        """Keeps a guardian running until it is cancelled, and then kills all that is left."""
        try:
            while True:
                with contextlib.suppress(OSError):
                    await self._run_guardian()
                await asyncio.sleep(_AFTER_A_SHORTAGE)
        finally:
            await _kill(self._families, self._tags)

    async def _run_guardian(self) -> None:
        numbers = self._register, self._tags.start, self._tags[_SERIALS], self._tags.stop
        command = helper_command(guardian, *numbers)
        # With no lease to watch it is a shell until it is needed: a fiftieth of Python's memory.
        script = f'{_DEAF}; {"" if self._leased else "read _;"} exec "$@"'
        with subprocess.Popen(
            ("/bin/sh", "-c", script, "guardian", *command),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[self._register],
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

    def _write_row(self, row: int, founder: Founder) -> None:
        record = founder.pack()
        with contextlib.suppress(OSError):  # on a full disk, the tag alone has to do
            os.pwrite(self._register, record, row * len(record))


def _if_still_there(founder: Founder) -> Founder:
    """By now its pid, which is also its session's id, may be a stranger's."""
    process = kernel.describe(founder.pid)
    return founder if process and process.started == founder.started else founder._replace(pid=0)


async def _kill(families: Families, tags: range) -> None:
    for tries in count():
        try:
            for pause in families.kill(tags):
                await asyncio.sleep(pause)
        except OSError as error:
            if not tries:
                log.warning("waiting until processes can be looked up: %s", error.strerror)
            await asyncio.sleep(_AFTER_A_SHORTAGE)
        else:
            return
