"""One OS process and its descendants, from the launch until all of them are gone.

A `Child` runs one task, which launches the process, waits for it to end, kills any descendants,
reaps it, and reports an `Exit` to the child's `Keeper`. Subclasses say how to launch and stop it.

When the supervisor decides to end a child, it records the reason first. The first reason recorded
becomes the `Exit`'s cause, so a watchdog kill is reported as that and not as a SIGKILL.
"""

import asyncio
import contextlib
import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from traceback import format_exc
from typing import Protocol

from ..config.schema import Service
from ..core.clocks import rfc3339
from ..core.exits import Cause, Exit, signal_name
from ..core.units import show_duration
from ..ids import node_time
from .deadline import Deadline
from .gauges import Gauge, Usage
from .lineage import Lineage
from .output import Capture, LogFile, echo
from .waiting import process_end


class Keeper(Protocol):
    """The owner of a child, which is told when it becomes ready or ends. Usually a `Replica`."""

    def child_ready(self, child: Child) -> None: ...

    def may_recycle(self) -> bool:
        """Whether this is a good moment to replace a child that is in good health."""

    def child_dismissed(self, child: Child) -> None:
        """The child takes no more runs, and asks to be replaced."""

    def child_raised(self, exit: Exit) -> None:
        """A run raised an exception, and the process was kept."""

    def child_ended(self, child: Child, exit: Exit) -> None: ...


class NullKeeper:
    """A keeper that does nothing, for a child that is never restarted."""

    def child_ready(self, child: Child) -> None:
        pass

    def may_recycle(self) -> bool:
        return False

    def child_dismissed(self, child: Child) -> None:
        pass

    def child_raised(self, exit: Exit) -> None:
        pass

    def child_ended(self, child: Child, exit: Exit) -> None:
        pass


class _Timer(Protocol):
    def cancel(self) -> object: ...


class Child(ABC):
    def __init__(
        self,
        keeper: Keeper,
        config: Service,
        label: str,
        file: LogFile | None,
        lineage: Lineage,
        tag: int,
    ) -> None:
        self.pid = 0
        self.tag = tag
        self.label = label
        self.launched_with = config
        self.gauge: Gauge | None = None
        self.started_at = time.monotonic()
        self.ready_at: float | None = None
        self.exit: Exit | None = None
        # If set, the child is replaced at once and the restart policy does not apply.
        self.excused = False
        self.has_served = False  # the process has been given a run
        self.settled = asyncio.Event()  # set once the child is ready or has ended
        self.ended = asyncio.Event()
        self._keeper = keeper
        self._start_timer: Deadline | None = None
        self._file = file
        self._lineage = lineage
        self._alive = False
        self._kill_requested = False
        self._exit_reason: Exit | None = None  # why the supervisor is ending the child
        self._timers: list[_Timer] = []
        self._task = asyncio.create_task(self._run())

    @abstractmethod
    def stop(self, grace: float | None) -> None:
        """Asks the process to end. A `grace` of 0 kills it and its descendants at once.

        Otherwise a worker's process has `grace` seconds for its runs, or no limit if that is None.
        A program's process has its `stop.timeout`.
        """

    @abstractmethod
    async def _launch(self, output: int) -> int:
        """Starts the process, enters it in the lineage, and returns its pid.

        Raises OSError with a message for the user.
        """

    @abstractmethod
    async def _reap(self) -> int | None:
        """Returns the exit status, which is negative for a signal, or None if it is unknown."""

    @abstractmethod
    def _clean_up(self, exit: Exit) -> None:
        """Called once the process and its descendants are gone, even if the launch failed."""

    def exceeded_memory(self, message: str) -> None:
        """Called when the process and its descendants use more than `max_memory`."""
        self.kill("max_memory", message)

    def _on_output(self, text: str) -> None:  # noqa: B027
        """Called with each piece of the process's output."""

    async def _stop_descendants(self) -> None:  # noqa: B027
        """Called after the process has ended, and before its descendants are killed."""

    @property
    def handled(self) -> int:
        return 0

    @property
    def note(self) -> str | None:
        """A line for `status`: why the process is not ready yet, or the status it has reported."""
        return None

    def usage(self, families: Mapping[int, list[int]]) -> Usage | None:
        """Measures the process and its descendants. `families` is from `Lineage.members`."""
        return self.gauge.read(families.get(self.tag, ())) if self.gauge else None

    def kill(self, cause: Cause, message: str, traceback: str | None = None) -> None:
        self._set_exit_reason(cause, message, traceback)
        if not self._kill_requested:
            # Scan now, because some descendants can be identified only while their parent is alive.
            self._lineage.members()
        self._kill_requested = True
        self._signal(signal.SIGKILL)

    def send_signal(self, number: int) -> bool:
        """Returns False if the process is not running. May raise PermissionError, like `kill`."""
        if self._alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
                return True
        return False

    def _write_output(self, data: bytes, text: str) -> None:
        if self._file:
            self._file.write(data, self.tag)
            echo(self.label, text)
        self._on_output(text)

    def _set_exit_reason(self, cause: Cause, message: str, traceback: str | None = None) -> None:
        self._exit_reason = self._exit_reason or Exit(
            cause=cause, message=message, traceback=traceback
        )

    def _signal(self, number: int) -> None:
        with contextlib.suppress(PermissionError):
            self.send_signal(number)

    def _kill_after(self, seconds: float, cause: Cause, message: str) -> Deadline:
        timer = Deadline(seconds, lambda: self.kill(cause, message))
        self._timers.append(timer)
        return timer

    def _become_ready(self) -> None:
        if self.ready_at is None and self._exit_reason is None:
            if self._start_timer:
                self._start_timer.cancel()
            self.ready_at = time.monotonic()
            self.settled.set()
            self._keeper.child_ready(self)

    async def _run(self) -> None:
        if (timeout := self.launched_with.start_timeout) is not None:
            late = f"it was not ready within start_timeout, {show_duration(timeout)}"
            self._start_timer = self._kill_after(timeout, "start_timeout", late)
        status, capture = None, None
        try:
            reading, writing = os.pipe()
            capture = Capture(reading, self._write_output)
            try:
                self.pid = await self._launch(writing)
            finally:
                os.close(writing)
        # Catch everything, because other tasks are waiting for this child to end.
        except Exception as error:
            if isinstance(error, OSError):
                self._set_exit_reason("start_failed", str(error))
            else:
                self._set_exit_reason("start_failed", f"can't launch it: {error!r}", format_exc())
            await self._lineage.kill_family(self.tag)
        else:
            status = await self._wait_for_exit()
        while self._timers:
            self._timers.pop().cancel()
        self._end(status, capture.close() if capture else "")

    async def _wait_for_exit(self) -> int | None:
        """Waits for the process to end, kills its descendants, and returns its exit status."""
        self._alive, self.gauge = True, Gauge(self.pid)
        if self._kill_requested:
            self._signal(signal.SIGKILL)
        await process_end(self.pid)
        self._alive, self.gauge = False, None
        await self._stop_descendants()
        await self._lineage.kill_family(self.tag)
        return await self._reap()

    def _end(self, status: int | None, last_output: str) -> None:
        killer = signal_name(-status) if status is not None and status < 0 else None
        if self._exit_reason:
            exit = self._exit_reason
        elif killer:
            exit = Exit(cause="signal", message=f"it was killed by {killer}")
        else:
            exit = Exit(cause="exit", message=f"it exited with status {status}")
            if status is None:
                exit.message = "it ended, and its forkserver did not report its exit status"
        exit.at, exit.pid = rfc3339(node_time()), self.pid or None
        exit.signal, exit.code = killer, None if killer else status
        exit.uptime_s, exit.output = round(time.monotonic() - self.started_at, 3), last_output
        self._clean_up(exit)
        self.exit = exit
        self.settled.set()
        self.ended.set()
        self._keeper.child_ended(self, exit)
