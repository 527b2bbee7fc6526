"""Keeps track of every child's descendants, so that none outlives its child or this node.

A child and its descendants are a *family*. Each family has a *tag*, a number that its processes
inherit, by which runtime/families.py finds them. This module hands out the tags.

Each child is also written to the *register*, a file in the state folder. If the supervisor dies,
the *guardian* (runtime/guardian.py), a small helper process, reads the register and kills every
family. If the guardian was killed too, the node's next start does so.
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

# A tag packs four fields. From the most significant: the state folder and boot, this start of the
# node, whether the child is a worker, and a serial number.
_SERIALS = 2**21
_STARTS = 2**14
_FOLDERS = 2**26
# A service manager may signal every process, and the guardian has to outlast the supervisor.
_IGNORE_SIGNALS = "trap '' HUP INT TERM"
_AFTER_A_SHORTAGE = 0.1  # seconds to wait after running out of descriptors or processes


class Lineage:
    def __init__(self, identity: str, register: Path, *, leased: bool) -> None:
        """`identity` names the state folder's lock file, and so is the same across restarts.

        `leased` means that the node holds a lease in a shared store. Its guardian then kills the
        workers if the lease is not renewed in time.
        """
        # `Random` hashes its seed. That avoids hashlib, which would page in 2 MiB of OpenSSL.
        folder = random.Random(f"{identity} {kernel.boot_id()}").randrange(_FOLDERS, 2 * _FOLDERS)
        span = 2 * _SERIALS
        self._folder_tags = range(folder * _STARTS * span, (folder + 1) * _STARTS * span)
        first = self._folder_tags.start + random.SystemRandom().randrange(_STARTS) * span
        self._tags = range(first, first + span)
        self._families = Families(self._tags)
        self._register = os.open(register, os.O_RDWR | os.O_CREAT, 0o600)
        self._serials = count()
        self._rows: dict[int, int] = {}  # the register's row for each tag in use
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
        """Registers a child that has just been started, and the pipe that takes its output."""
        started = math.inf
        with contextlib.suppress(OSError):
            started = process.started if (process := kernel.describe(pid)) else started
        founder = Founder(tag, 0 if output is None else os.fstat(output).st_ino, pid, started)
        self._families.add(founder)
        self._write_row(self._rows[tag], founder)

    def members(self) -> dict[int, list[int]]:
        """Returns the pids in each family, by tag. It is empty if processes can't be looked up."""
        with contextlib.suppress(OSError):
            return self._families.members()
        return {}

    def living(self, tag: int) -> list[kernel.Process]:
        with contextlib.suppress(OSError):
            return self._families.living({tag})
        return []

    async def kill_family(self, tag: int) -> None:
        """Kills the family, and frees its tag once all of it is gone."""
        await _kill(self._families, range(tag, tag + 1))
        self._families.remove(tag)
        self._free_rows.append(row := self._rows.pop(tag))
        self._write_row(row, Founder(0))

    async def kill_leftovers(self) -> None:
        """Kills any processes that an earlier node on this state folder left behind.

        That node's guardian may not have finished yet, or may have been killed along with it.
        """
        earlier = unpack_founders(os.pread(self._register, os.fstat(self._register).st_size, 0))
        founders = [_without_stale_pid(one) for one in earlier if one.tag in self._folder_tags]
        await _kill(Families(self._folder_tags, founders), self._folder_tags)
        os.ftruncate(self._register, 0)

    def kill_workers_at(self, deadline: float) -> None:
        """Tells the guardian to kill the workers at this monotonic time. Each call replaces it."""
        self._deadline = deadline
        if self._pipe is not None and self._leased:
            with contextlib.suppress(BrokenPipeError, BlockingIOError):
                os.write(self._pipe, b"%f\n" % deadline)

    async def guard(self) -> None:
        """Keeps a guardian running until this task is cancelled, and then kills every family."""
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
        # With no lease to watch, the guardian waits as a shell and starts Python only once the
        # supervisor has died. A shell takes a fiftieth of Python's memory.
        script = f'{_IGNORE_SIGNALS}; {"" if self._leased else "read _;"} exec "$@"'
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
        # If the disk is full, the family can still be found by its tag.
        with contextlib.suppress(OSError):
            os.pwrite(self._register, record, row * len(record))


def _without_stale_pid(founder: Founder) -> Founder:
    """Clears the founder's pid if that process has gone, as another may have reused the pid.

    The pid is also the id of the founder's session, so a stale one could match a whole session.
    """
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
