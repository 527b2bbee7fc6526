"""The short commands that a service has beside its own: `ready.command` and `on_failure`.

Each is a `Child`, so its descendants are found and killed like those of a program.
"""

import asyncio
import logging
import shlex
from collections.abc import Callable, Sequence
from functools import partial

from ..config import Config, Program, Worker
from ..config.schema import Service
from ..core.exits import Exit
from ..core.units import show_duration
from .child import Child, NullKeeper
from .launching import Launcher
from .lineage import Lineage
from .output import LogFile

log = logging.getLogger("supervisord_lite")

_ON_FAILURE_TIMEOUT = 30.0  # seconds
_LONGEST_REASON = 1000  # characters
_LONGEST_OUTPUT_LINE = 200


class Hook(Child):
    """A command that runs once, and is killed after `timeout` seconds.

    Its output goes to `file`. Without a file, only the last lines are kept, in `exit.output`.
    """

    def __init__(
        self,
        command: Sequence[str],
        launcher: Callable[[], Launcher],
        env: dict[str, str],
        timeout: float,
        lineage: Lineage,
        label: str = "",
        file: LogFile | None = None,
    ) -> None:
        self._command = command
        self._launcher = launcher
        self._env = env
        super().__init__(
            NullKeeper(), Service(), label, file, lineage, lineage.new_tag(worker=False)
        )
        self._kill_after(timeout, "watchdog", f"it did not end within {show_duration(timeout)}")

    @property
    def succeeded(self) -> bool:
        return self.exit is not None and self.exit.is_clean

    def stop(self, grace: float | None) -> None:
        if self.exit is None:
            self.kill("stopped", "it was stopped")

    async def _launch(self, output: int) -> int:
        launcher = self._launcher()
        self._process = launcher.start(self._command, self._env, output, self._lineage, self.tag)
        return self._process.pid

    async def _reap(self) -> int | None:
        return self._process.wait()

    def _clean_up(self, exit: Exit) -> None:
        if self._file and not exit.is_clean:
            log.warning("%s failed: %s", self.label, exit.message)


class ReadyCommand:
    """Runs `ready.command` to check whether one process of a program is up."""

    def __init__(
        self, command: Sequence[str], launcher: Launcher, env: dict[str, str], lineage: Lineage
    ) -> None:
        self._start = partial(Hook, command, lambda: launcher, env, lineage=lineage)
        self._shown = f"`{shlex.join(command)}` to succeed"
        self._last_failure = ""
        self._latest: Hook | None = None
        self._closed = False

    def __str__(self) -> str:
        return self._shown + self._last_failure

    async def succeeds(self, timeout: float) -> bool:
        await self._end_latest()  # an earlier check is still running if its caller was cancelled
        if self._closed:
            return False
        hook = self._latest = self._start(timeout)
        await hook.ended.wait()
        if hook.exit and not hook.succeeded:
            last_line = hook.exit.output.strip().rpartition("\n")[2][:_LONGEST_OUTPUT_LINE]
            self._last_failure = f" ({hook.exit.message}{last_line and ': '}{last_line})"
        return hook.succeeded

    async def close(self) -> None:
        self._closed = True
        await self._end_latest()

    async def _end_latest(self) -> None:
        if self._latest:
            self._latest.stop(0)
            await self._latest.ended.wait()


class FailureHooks:
    """The `on_failure` commands of a node. They outlast a restart or a removal of their service."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._latest: dict[str, Hook] = {}

    def run(
        self,
        label: str,
        service: Worker | Program,
        node: Config,
        env: dict[str, str],
        file: LogFile,
        why: str,
    ) -> None:
        if not service.on_failure:
            return
        label = f"{label}/on_failure"
        if (earlier := self._latest.get(label)) and earlier.exit is None:
            log.warning("%s is still running, so it is not run again", label)
            return
        self._latest[label] = Hook(
            service.on_failure,
            lambda: Launcher(service, node, "."),  # the program's own folder may be what is missing
            env | {"SUPERVISORD_LITE_FAILURE": why.replace("\0", "")[:_LONGEST_REASON]},
            _ON_FAILURE_TIMEOUT,
            self._lineage,
            label,
            file,
        )

    async def close(self, *, now: bool) -> None:
        """Waits for the running commands to end, or kills them if `now` is set.

        The failure that a command is reporting may be the reason why the node is stopping.
        """
        for hook in self._latest.values() if now else ():
            hook.stop(0)
        await asyncio.gather(*(hook.ended.wait() for hook in self._latest.values()))
