"""Keeps one process of a service running, under the restart policy."""

import asyncio
import logging
import random
import time
from typing import Any, Protocol

from ..core.exits import Exit
from ..core.lifecycles import PROCESS, ProcessState, step
from ..core.restarts import Budget
from ..core.units import show_duration
from .child import Child
from .history import History

log = logging.getLogger("supervisord_lite")

_SHORTEST_SUCCESS = 1.0  # seconds; a successful exit sooner than this counts as a failed start


class Owner(Protocol):
    """A service, as its replicas see it."""

    config: Any
    wanted: bool
    history: History

    def launch(self, replica: Replica) -> Child: ...

    def is_failure(self, exit: Exit) -> bool: ...

    def may_recycle(self) -> bool: ...

    def record_exit(self, replica: Replica, child: Child, exit: Exit) -> None: ...

    def escalate(self, replica: Replica, delay: float | None, why: str, *, charged: bool) -> bool:
        """Arranges a restart after `delay`, or handles a spent budget if `delay` is None.

        Returns True if the replica will be restarted.
        """

    def report_failure(self, replica: Replica, why: str) -> None:
        """Runs `on_failure`."""

    def replica_changed(self, replica: Replica) -> None: ...


class Replica:
    def __init__(self, service: Owner, seat: str, index: int) -> None:
        self.seat = seat  # such as "processes/0" or "spares/1"
        self.index = index  # unique within the service, and unchanged by a change of seat
        self.state: ProcessState = "stopped"
        self.note: str | None = None  # why the replica is not running
        self.child: Child | None = None
        self.completed = False  # its last process exited successfully by itself
        self.budget = Budget()
        self._service = service
        self._timer: asyncio.TimerHandle | None = None
        self._start_once_stopped = False

    @property
    def is_spare(self) -> bool:
        return self.seat.startswith("spares/")

    @property
    def blocked(self) -> bool:
        """Whether the replica is waiting for other services before it launches its process."""
        return self.state == "starting" and self.child is None

    def start(self) -> None:
        self.completed = False
        if self.state == "stopping":
            self._start_once_stopped = True
        else:
            self._become("starting")

    def launch(self) -> None:
        self.note, self.child = None, self._service.launch(self)

    def stop(self, grace: float | None) -> None:
        self.completed = self._start_once_stopped = False
        if self.child:
            self.child.stop(grace)
        self._become("stopping" if self.child else "stopped")

    def hold(self, state: ProcessState, note: str | None) -> None:
        """Puts the replica in `state`, where it has no process until `start` is called."""
        self._become(state, note)

    def start_after(self, delay: float, note: str, state: ProcessState = "backoff") -> None:
        if not delay:
            return self.start()
        self._become(state, f"{note}; next try in {show_duration(delay)}")
        self._timer = asyncio.get_running_loop().call_later(delay, self.start)
        return None

    def take_over(self, child: Child) -> Child | None:
        """Makes a ready child the replica's process, and returns the previous child, if any."""
        old, self.child = self.child, child
        self.budget = Budget()
        self.state = "starting"  # reset first, whatever has happened to the old process meanwhile
        self._become("running")
        return old

    def child_ready(self, child: Child) -> None:
        log.info("%s (pid %s) is ready", child.label, child.pid)
        if child is self.child and self.state == "starting":
            self._become("running")

    def may_recycle(self) -> bool:
        return self._service.may_recycle()

    def child_dismissed(self, child: Child) -> None:
        if child is self.child and self.state == "running":
            self.child = None
            child.stop(None)
            self.start()

    def child_raised(self, exit: Exit) -> None:
        history = self._service.history
        history.causes[exit.cause] += 1
        history.seat(self.seat).exits.append(exit)
        history.save_soon()

    def child_ended(self, child: Child, exit: Exit) -> None:
        history = self._service.history
        seat = history.seat(self.seat)  # look it up now, before a spare takes this seat
        self._service.record_exit(self, child, exit)
        if child is not self.child:
            return
        self.child = None
        if self.state == "stopping" or not self._service.wanted:
            self._become("stopped")
            if self._start_once_stopped:
                self._start_once_stopped = False
                self.start()
            return
        if child.excused:
            restarting = exit.cause != "recycled"
            self.start()
        else:
            restarting = self._apply_policy(child, exit)
        if restarting:
            seat.restarts += 1
            history.causes[exit.cause] += 1

    def _apply_policy(self, child: Child, exit: Exit) -> bool:
        """Applies the restart policy to an exit. Returns True if there will be a restart."""
        service, now = self._service, time.monotonic()
        policy, failed = service.config.restart, service.is_failure(exit)
        self.completed = not failed
        if not policy.should_restart(failed):
            self._become("failed" if failed else "stopped", exit.message)
            if failed:
                service.report_failure(self, exit.message)
            return False
        if child.ready_at is not None and now - child.ready_at >= policy.backoff.reset_after:
            self.budget.end_streak()
        has_done_its_job = not failed and exit.uptime_s >= _SHORTEST_SUCCESS
        if has_done_its_job:
            self.budget.end_streak()
        # A worker's process that has served runs may have been ended by a thread that a run left
        # behind. No budget is spent for that, or one session could take the whole worker down.
        if has_done_its_job or child.has_served:
            return service.escalate(self, 0, exit.message, charged=False)
        delay = self.budget.charge(policy, now, random.random())
        if delay is None:
            log.error("%s has spent its restart budget", child.label)
        return service.escalate(self, delay, exit.message, charged=True)

    def _become(self, state: ProcessState, note: str | None = None) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.state, self.note = step(PROCESS, self.state, state), note
        self._service.replica_changed(self)
