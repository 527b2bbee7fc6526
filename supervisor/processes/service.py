"""A worker or a program: its replicas, and what can be done to them together."""

import asyncio
import contextlib
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from msgspec.structs import replace

from ..config import Config, Program, Worker
from ..core.errors import Error
from ..core.exits import Exit
from ..core.lifecycles import ProcessState
from ..core.restarts import Budget
from ..folder import StateFolder
from .child import Child
from .environment import identity
from .history import History
from .hooks import FailureHooks
from .lineage import Lineage
from .output import LogFile
from .program import ProgramChild
from .replica import Replica
from .roster import Roster

log = logging.getLogger("supervisord_lite")

_LIVELIEST_FIRST: tuple[ProcessState, ...] = (
    "running",
    "starting",
    "backoff",
    "stopping",
    "failed",
    "stopped",
)


class Supervision(Protocol):
    """What a service asks of the tree above it."""

    def blocker(self, service: Service) -> str | None:
        """Returns the name of a service that this one must wait for, or None if it can start."""

    def will_unblock(self, service: Service) -> bool:
        """Whether the services that block this one are starting, so that it is worth waiting."""

    def changed(self, service: Service) -> None: ...

    def takes_over(
        self, service: Service, replica: Replica, delay: float, *, charged: bool
    ) -> bool:
        """Whether a group will do this restart, along with others."""

    def exhausted(self, service: Service, replica: Replica, why: str) -> bool:
        """Handles a replica's spent budget. Returns True if the replica will be restarted."""


@dataclass
class Host:
    """What all services of a node share."""

    config: Config
    folder: StateFolder
    lineage: Lineage
    supervision: Supervision
    failure_hooks: FailureHooks


class Service(ABC):
    kind: ClassVar[str]
    #: Settings that a process gets at launch. Changing any other needs no new process.
    launch_keys: ClassVar[tuple[str, ...]]

    def __init__(self, name: str, config: Worker | Program, host: Host) -> None:
        self.name = name
        self.config: Any = config
        self.wanted = False  # the service was started, and nobody has stopped it since
        self.replicas: list[Replica] = []
        self.children: set[Child] = set()  # includes those that are replacing or being replaced
        # Processes that belong to no replica, such as templates; `max_memory` applies to them too.
        self.helpers: list[Child] = []
        self.supervision = host.supervision
        self.history = History(host.folder.history(name))
        self._file = LogFile(host.folder.log(name), host.config.settings.logs, host.folder.repair)
        self._host = host
        self._roster = Roster()
        self._change = asyncio.Event()
        self._fill_seats()

    @abstractmethod
    def is_failure(self, exit: Exit) -> bool: ...

    @abstractmethod
    def _new_child(self, replica: Replica, label: str) -> Child: ...

    @abstractmethod
    async def _renew(self, replica: Replica, grace: float | None) -> None:
        """Replaces a running replica's process. Raises Error if the new one never gets ready."""

    @property
    def seats(self) -> list[str]:
        processes = [f"processes/{number}" for number in range(self.config.processes)]
        return processes + [f"spares/{number}" for number in range(self._spare_count)]

    @property
    def _spare_count(self) -> int:
        return 0

    @property
    def state(self) -> ProcessState:
        empty: ProcessState = "running" if self.wanted else "stopped"
        return next(filter(self._roster.has, _LIVELIEST_FIRST), empty)

    @property
    def ready(self) -> bool:
        """Whether the services that depend on this one may start."""
        return self.state == "running"

    @property
    def is_busy(self) -> bool:
        """Whether the service has a process, or is about to get one."""
        return bool(self.children) or self._roster.has("starting") or self._roster.has("backoff")

    @property
    def restarts(self) -> int:
        return self.history.causes.total()

    @property
    def outdated(self) -> list[Replica]:
        """The replicas whose process was launched with settings that have since changed."""
        return [r for r in self.replicas if r.child and self._differs(r.child.launched_with)]

    def start(self, *, fresh: bool) -> None:
        """Starts the replicas that are down or going down, with new budgets if `fresh`."""
        self.wanted = True
        for replica in self.replicas:
            if replica.child is None or replica.state == "stopping":
                replica.budget = Budget() if fresh else replica.budget
                replica.start()
        self.changed()

    def stop_launching(self) -> None:
        """Marks the service as unwanted, and calls off launches that wait, as for a backoff."""
        self.wanted = False
        for replica in self.replicas:
            if not replica.child:
                replica.stop(None)

    async def stop(self, *, now: bool = False) -> None:
        grace, leaving = 0 if now else self.config.stop.timeout, set(self.children)
        for replica in self.replicas:
            replica.stop(grace)
        for child in leaving - {replica.child for replica in self.replicas}:
            child.stop(grace)
        for child in leaving:
            await child.ended.wait()

    async def restart(self, replicas: list[Replica], *, now: bool = False) -> None:
        """Restarts the replicas one at a time. Raises Error at the first that fails to start."""
        for replica in list(replicas):
            if not self.wanted:
                break
            if replica.state == "running":
                await self._renew(replica, 0 if now else None)
            else:
                await self._stop_and_start(replica, 0 if now else self.config.stop.timeout)

    async def reconfigure(self, config: Worker | Program) -> None:
        """Applies new settings, and restarts the replicas if any of `launch_keys` changed.

        If a running service fails to start with the new settings, it is rolled back to the old
        launch settings, and the Error is raised.
        """
        old, self.config = self.config, config
        was_running, seats = self.state == "running", set(self.seats)
        for replica in [r for r in self.replicas if r.seat not in seats]:
            self.replicas.remove(replica)
            self._roster.remove(replica)
            replica.stop(None)
        try:
            await self.restart(self.replicas if self._differs(old) else self.outdated)
        except Error:
            if was_running:
                await self._roll_back(old)
            raise
        finally:
            for replica in self._fill_seats():
                if self.wanted:
                    replica.start()
            self.changed()

    async def wait_until_started(self) -> None:
        """Raises Error if a process can't start now, or ends before it is ready."""
        for replica in list(self.replicas):
            await self._wait_for_start(replica)

    def may_recycle(self) -> bool:
        """Allows one process to be recycled at a time, so that the others keep serving."""
        return not self._roster.processes("starting")

    def launch(self, replica: Replica) -> Child:
        # A reload has reduced the number of replicas.
        if replica.index >= self.config.processes + self._spare_count:
            replica.index = next(self._free_indexes())
        self.children.add(child := self._new_child(replica, self._label(replica)))
        return child

    def record_exit(self, replica: Replica, child: Child, exit: Exit) -> None:
        self.children.discard(child)
        seat = self.history.seat(replica.seat)
        seat.handled += child.handled
        seat.exits.append(exit)
        self.history.save_soon()
        planned = exit.cause in ("stopped", "recycled") or not self.is_failure(exit)
        trace = f"\n{exit.traceback.rstrip()}" if exit.traceback and not exit.run else ""
        level = logging.INFO if planned else logging.WARNING
        who = f"{child.label} (pid {exit.pid})" if exit.pid else child.label
        log.log(level, "%s ended: %s%s", who, exit.message, trace)
        self._wake_waiters()

    def report_failure(self, replica: Replica, why: str) -> None:
        host, env = self._host, identity(self.name, replica.index)
        host.failure_hooks.run(self._label(replica), self.config, host.config, env, self._file, why)

    def send_signal(self, number: int) -> int:
        """Signals each replica's main process, and returns how many were signalled."""
        try:
            return sum(r.child.send_signal(number) for r in self.replicas if r.child)
        except PermissionError:
            problem = f"can't signal {self.name}, as it now runs as another user"
            raise Error("forbidden", problem) from None

    def escalate(self, replica: Replica, delay: float | None, why: str, *, charged: bool) -> bool:
        if delay is None:
            return self.supervision.exhausted(self, replica, why)
        if not self.supervision.takes_over(self, replica, delay, charged=charged):
            replica.start_after(delay, why)
        return True

    def replica_changed(self, replica: Replica) -> None:
        if replica in self._roster:  # a reload may have removed it
            self._roster.update(replica)
        self.changed(replica)

    def changed(self, replica: Replica | None = None) -> None:
        """Reacts to a change of state. If `replica` is given, only that replica has changed."""
        self.unblock()
        self._wake_waiters()
        self.supervision.changed(self)

    def unblock(self) -> None:
        if blocked := list(self._roster.blocked):
            blocker = self.supervision.blocker(self)
            for replica in blocked:
                if blocker:
                    replica.note = f"it is waiting for {blocker}"
                else:
                    replica.launch()
                    self._roster.update(replica)
            self._wake_waiters()

    async def _stop_and_start(self, replica: Replica, grace: float | None) -> None:
        replica.stop(grace)
        replica.budget = Budget()
        replica.start()
        await self._wait_for_start(replica)

    async def _wait_for_start(self, replica: Replica) -> None:
        await self._until(
            lambda: (
                replica.state != "stopping"
                and not (replica.blocked and self.supervision.will_unblock(self))
            )
        )
        why = replica.note or "it was stopped"
        if child := replica.child:
            await child.settled.wait()
            if child.exit is None or child.ready_at is not None:
                return
            why = child.exit.message
        if not replica.completed:
            raise Error("start_failed", f"{self.name} did not start: {why}")

    async def _roll_back(self, old: Worker | Program) -> None:
        self.config = replace(self.config, **{key: getattr(old, key) for key in self.launch_keys})
        outdated = self.outdated
        with contextlib.suppress(Error):  # the restart policy handles any further failure
            await self.restart([r for r in self.replicas if r in outdated or not r.child])

    def _differs(self, other: object) -> bool:
        return any(getattr(other, key) != getattr(self.config, key) for key in self.launch_keys)

    def _label(self, replica: Replica) -> str:
        return f"{self.name}/{replica.seat.removeprefix('processes/')}"

    def _fill_seats(self) -> list[Replica]:
        taken, indexes = {replica.seat for replica in self.replicas}, self._free_indexes()
        for seat in self.seats:
            if seat not in taken:
                self.replicas.append(replica := Replica(self, seat, next(indexes)))
                self._roster.update(replica)
        return self.replicas[len(taken) :]

    def _free_indexes(self) -> Iterator[int]:
        taken = {replica.index for replica in self.replicas}
        return (index for index in itertools.count() if index not in taken)

    def _wake_waiters(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._change.wait()


class ProgramService(Service):
    kind = "program"
    launch_keys = ("command", "directory", "user", "env", "umask", "ready", "watchdog", "stop")
    config: Program

    @property
    def ready(self) -> bool:
        if self.config.ready == "exit":
            return self.wanted and all(replica.completed for replica in self.replicas)
        return super().ready

    def changed(self, replica: Replica | None = None) -> None:
        # Between its ticks, neither a reload nor its group may start a scheduled program again.
        config = self._host.config
        is_between_ticks = not self.is_busy and config.schedules_of(self.name)
        if is_between_ticks and all(r.completed or r.state == "failed" for r in self.replicas):
            self.wanted &= any(self.name in config.needs(other) for other in config.services)
        super().changed(replica)

    def is_failure(self, exit: Exit) -> bool:
        return exit.cause != "exit" or exit.code not in self.config.ok_exit_codes

    def _label(self, replica: Replica) -> str:
        return self.name if self.config.processes == 1 else super()._label(replica)

    def _new_child(self, replica: Replica, label: str) -> Child:
        host, env = self._host, identity(self.name, replica.index)
        return ProgramChild(
            replica, self.config, label, self._file, host.lineage, host.config, env, self.children
        )

    async def _renew(self, replica: Replica, grace: float | None) -> None:
        # The old process goes first, because it may hold a port or a lock that the new one needs.
        await self._stop_and_start(replica, grace)
