"""Finds and kills all the descendants of a supervisor's children.

A child and its descendants are a *family*, identified by a number called its *tag*. Without
privileges there is no single mark that every descendant keeps, so a process is a member if any of
these is true:

- It has the tag in a resource limit. That survives a daemon's double fork, `setsid`, closed
  descriptors and cleared environment, but `su`, `runuser` and `sudo` reset it.
- It is an orphan, and its output goes to the child's pipe. Any process can open that pipe through
  /proc, so one that still has its own parent is classified by that parent instead.
- Its session's leader, or its parent, is the child or a member.

A process is classified only once, when it is first seen. So it stays a member when its parent dies,
and a scan of the process table costs little more than listing it.
"""

import contextlib
import os
import signal
import struct
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from . import kernel
from .kernel import Process

# Cleaners are helper processes that wait for the rest of their family to die, and then remove what
# it left, such as joblib's and PyTorch's files in /dev/shm. These strings identify their command
# lines.
_CLEANERS = (b".resource_tracker import main", b"torch_shm_manager", b"_lite.runtime.guardian")
_TIME_TO_CLEAN = 2.0  # seconds before cleaners are killed too
_LONGEST_WAIT = 5.0  # seconds; a killed process that is stuck in the kernel runs no more code
_MOST_RESCANS = 5  # a limit is needed, since a busy machine always has a new process
_RECORD = struct.Struct("qqqd")


class Founder(NamedTuple):
    """The supervisor's child from which a family descends. It is a session leader."""

    tag: int
    pipe: int = 0  # the inode of the pipe that its output goes to
    pid: int = 0
    started: float = 0

    def pack(self) -> bytes:
        return _RECORD.pack(*self)


def unpack_founders(records: bytes) -> list[Founder]:
    whole = records[: len(records) - len(records) % _RECORD.size]
    return [Founder(*fields) for fields in _RECORD.iter_unpack(whole) if fields[0]]


class _Classification(NamedTuple):
    incarnation: int | None
    started: float
    tag: int | None  # None: the process is in no family


class Families:
    """Tracks the families whose tags are in a range.

    Any method may raise OSError when file descriptors run out.
    """

    def __init__(self, tags: range, founders: Iterable[Founder] = ()) -> None:
        self._tags = tags
        self._founders = {founder.tag: founder for founder in founders}
        self._classified: dict[int, _Classification] = {}
        self._listed: set[int] = set()  # the pids in the last scan

    def add(self, founder: Founder) -> None:
        self._founders[founder.tag] = founder
        # An earlier scan may have put the pid in its parent's family.
        self._classified.pop(founder.pid, None)

    def remove(self, tag: int) -> None:
        self._founders.pop(tag, None)

    def members(self) -> dict[int, list[int]]:
        """Returns the pids of each family by its tag, zombies included."""
        self._scan()
        found = defaultdict(list)
        for pid, entry in self._classified.items():
            if entry.tag is not None:
                found[entry.tag].append(pid)
        return found

    def living(self, tags: Container[int]) -> list[Process]:
        """Returns the members of these families, except zombies and cleaners."""
        return [one for one in self._of(tags) if not one.is_zombie and not _is_cleaner(one)]

    def kill(self, tags: Container[int]) -> Iterator[float]:
        """Kills these families. Until they are gone, it yields seconds for the caller to sleep."""
        began, pause = time.monotonic(), 0.0005
        rescans = 0
        while (waited := time.monotonic() - began) < _LONGEST_WAIT:
            alive = False
            for process in self._of(tags):
                spared = waited < _TIME_TO_CLEAN and _is_cleaner(process)
                # Zombies are signalled too, since their other threads may still be running.
                reached = send_signal(process, signal.SIGCONT if spared else signal.SIGKILL)
                alive |= reached and not process.is_zombie
            if alive:
                yield (pause := min(pause * 1.5, 0.05))
            elif rescans < _MOST_RESCANS and set(kernel.list_processes()) - self._listed:
                rescans += 1  # a member may have forked and ended since it was listed
            else:
                return

    def _of(self, tags: Container[int]) -> list[Process]:
        """Scans the process table, and returns the members of these families."""
        self._scan()
        return [
            process
            for pid, (_, started, tag) in self._classified.items()
            if tag is not None and tag in tags
            if (process := kernel.describe(pid)) and process.started == started
        ]

    def _scan(self) -> None:
        listed, classified = kernel.list_processes(), {}
        new: dict[int, Process] = {}
        self._listed = set(listed)
        listed.pop(os.getpid(), None)
        for pid, incarnation in listed.items():
            known = self._classified.get(pid)
            if known and incarnation and known.incarnation == incarnation:
                classified[pid] = known
            elif process := kernel.describe(pid):
                if known and known.started == process.started:
                    classified[pid] = known._replace(incarnation=incarnation)
                else:
                    new[pid] = process
        for pid, tag in self._classify(new, classified).items() if new else ():
            classified[pid] = _Classification(listed[pid], new[pid].started, tag)
        self._classified = classified

    def _classify(
        self, new: dict[int, Process], known: dict[int, _Classification]
    ) -> dict[int, int | None]:
        """Returns the tag of each new process by its pid, or None for one that is in no family."""
        by_pipe = {founder.pipe: founder for founder in self._founders.values()}
        by_pid = {}
        for founder in self._founders.values():
            holder = new.get(founder.pid) or known.get(founder.pid)
            # A process that started later than the founder has only reused its pid.
            if founder.pid and not (holder and holder.started > founder.started):
                by_pid[founder.pid] = founder.tag
        # Go in order of start time, so that a parent or session leader is classified before its
        # descendants. Start times can tie, so repeat until no more members are found.
        in_order = sorted(new.values(), key=lambda one: one.started)
        tags = {one.pid: by_pid.get(one.pid) or self._own_tag(one, by_pipe) for one in in_order}
        members = {pid: entry.tag for pid, entry in known.items()} | tags | by_pid
        undecided = [one for one in in_order if not tags[one.pid]]
        while True:
            for one in undecided:
                tag = members.get(one.session) or members.get(one.parent)
                tags[one.pid] = members[one.pid] = tag
            if not any(tags[one.pid] for one in undecided):
                return tags
            undecided = [one for one in undecided if not tags[one.pid]]

    def _own_tag(self, process: Process, by_pipe: dict[int, Founder]) -> int | None:
        if not process.session:
            return None  # a kernel thread
        if process.session == os.getsid(0):
            # No member can join the supervisor's own session. A process there can still have a tag:
            # resource limits are process-wide, so it inherits one if an embedding application's
            # thread starts it while we are starting a child.
            return None
        for tag in kernel.tags_of(process.pid):
            if tag in self._tags:
                return tag
        for pipe in kernel.output_pipes(process.pid):
            if (founder := by_pipe.get(pipe)) and _may_be_orphan_of(founder, process):
                return founder.tag
        return None


def send_signal(process: Process, number: int) -> bool:
    """Returns False if the process has gone, or belongs to another user."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(process.pid, number)
        return True
    return False


def _may_be_orphan_of(founder: Founder, process: Process) -> bool:
    """Whether the process is an orphan, and neither it nor its session predates the founder."""
    leader = kernel.describe(process.session) or process
    if min(process.started, leader.started) < founder.started or not process.parent:
        return False
    parent = kernel.describe(process.parent)
    return not parent or parent.is_zombie or parent.pid in _possible_reapers()


def _possible_reapers() -> set[int]:
    """Returns the pids that may inherit our orphans: init, and any ancestor, as a subreaper."""
    found, pid = {0, 1}, os.getpid()
    while pid not in found:
        found.add(pid)
        pid = process.parent if (process := kernel.describe(pid)) else 0
    return found


def _is_cleaner(process: Process) -> bool:
    words = kernel.command_line(process.pid)
    return any(cleaner in words for cleaner in _CLEANERS)
