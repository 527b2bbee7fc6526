"""A child that is an ordinary command."""

import asyncio
import contextlib
import logging
import os
import re
import signal
from collections.abc import Collection
from functools import partial

from supervisord_lite.runtime.families import send_signal

from ..config import Config, Program, Ready
from ..core.exits import Exit
from ..core.units import show_duration
from .child import Child, Keeper
from .deadline import Deadline
from .hooks import ReadyCommand
from .launching import Launcher
from .lineage import Lineage
from .notify import NotifySocket, seconds_in
from .output import LogFile, Screen
from .probes import listens, probe
from .watchdog import Watchdog

log = logging.getLogger("supervisord_lite")

_SLOW_START = 3.0  # seconds, after which the log says what a program is waiting for
_LONGEST_PAUSE = 0.1  # seconds between two checks of a program that is starting or stopping
_LONGEST_COMMAND_PAUSE = 0.5  # the same for `ready.command`, which costs a process each time
_COMMAND_TIMEOUT = 10.0  # seconds for one try of `ready.command`
_LONGEST_STATUS = 200  # characters


class ProgramChild(Child):
    def __init__(
        self,
        keeper: Keeper,
        config: Program,
        label: str,
        file: LogFile,
        lineage: Lineage,
        node: Config,
        env: dict[str, str],
        siblings: Collection[Child],
    ) -> None:
        """`siblings` is a live view of all the program's children, this one included."""
        self._siblings = siblings
        # An unrelated process has held `ready.port` since before the launch.
        self._port_taken = False
        self._config = config
        self._ready = config.ready if isinstance(config.ready, Ready) else Ready()
        self._probed = bool(self._ready.port or self._ready.http or self._ready.command)
        self._check: ReadyCommand | None = None
        self._signalled_its_group = False
        self._node = node
        self._env = env
        self._notify: NotifySocket | None = None
        self._status: str | None = None  # the last STATUS= that the program sent by sd_notify
        self._screen = Screen()
        self._left_descendants = False
        self._watchdog = Watchdog(
            config.watchdog,
            self._probe if self._probed else None,
            partial(self.kill, "watchdog"),
        )
        super().__init__(keeper, config, label, file, lineage, lineage.new_tag(worker=False))
        self._timers.append(self._watchdog)

    @property
    def note(self) -> str | None:
        if self._status or self.ready_at is not None or self._exit_reason:
            return self._status
        match self._config.ready:
            case Ready(port=int(port)):
                what = f"port {port}" + (
                    ", which another process holds" if self._port_taken else ""
                )
            case Ready(http=str(url)):
                what = url
            case Ready(command=tuple()) if self._check:
                what = str(self._check)
            case Ready(log=str(pattern)):
                what = f"a line of output that matches '{pattern}'"
            case Ready(after=float(seconds)):
                what = f"{show_duration(seconds)} to pass"
            case "notify":
                what = "READY=1 on $NOTIFY_SOCKET"
            case "exit":
                what = "its command to end"
            case _:
                return None
        return f"it is waiting for {what}"

    def stop(self, grace: float | None) -> None:
        if self._exit_reason is None:
            self._set_exit_reason("stopped", "it was stopped")
            self._ask_to_end()
        if not self.pid or grace == 0:
            self.kill("stopped", "")

    def exceeded_memory(self, message: str) -> None:
        if self._exit_reason is None:
            self._set_exit_reason("max_memory", message)
            self._ask_to_end()

    def _ask_to_end(self) -> None:
        self._watchdog.cancel()
        if self._start_timer:
            self._start_timer.cancel()
        self._signalled_its_group = self._config.stop.group and self._alive
        for number in (self._config.stop.signal, signal.SIGCONT):
            if self._signalled_its_group:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, number)
            else:
                self._signal(number)
        self._kill_after(self._config.stop.timeout, "stopped", "")

    async def _launch(self, output: int) -> int:
        config = self._config
        launcher, env = Launcher(config, self._node, config.directory), dict(self._env)
        if self._ready.port is not None and await probe(self._ready, timeout=1):
            self._port_taken = not await self._port_is_ours()
        if self._ready.command:
            self._check = ReadyCommand(self._ready.command, launcher, self._env, self._lineage)
        if config.ready == "notify" or config.watchdog:
            self._notify = NotifySocket(launcher.uid, self._is_descendant, self._notified)
            env["NOTIFY_SOCKET"] = self._notify.address
        if config.watchdog:
            env["WATCHDOG_USEC"] = str(int(config.watchdog * 1e6))
        self._process = launcher.start(config.command, env, output, self._lineage, self.tag)
        self._timers.append(asyncio.create_task(self._wait_until_ready()))
        self._timers.append(asyncio.get_running_loop().call_later(_SLOW_START, self._log_the_wait))
        return self._process.pid

    async def _stop_descendants(self) -> None:
        """If the program is being stopped, gives its descendants the rest of `stop.timeout`.

        A wrapper script often ends before the real program that it started.
        """
        self._watchdog.cancel()
        if self._check:
            await self._check.close()
        left = self._lineage.living(self.tag)
        self._left_descendants = bool(left)
        if self._exit_reason is None or self._kill_requested:
            return
        for process in left:
            # Many programs take a second signal to mean "exit at once".
            if not self._had_the_stop_signal(process.pid):
                send_signal(process, signal.SIGTERM)
                send_signal(process, signal.SIGCONT)
        pause = 0.001
        while left and not self._kill_requested:
            await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            left = self._lineage.living(self.tag)

    def _had_the_stop_signal(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            return self._signalled_its_group and os.getpgid(pid) == self.pid
        return False

    async def _reap(self) -> int | None:
        return self._process.wait()

    def _clean_up(self, exit: Exit) -> None:
        if self._notify:
            self._notify.close()
        if self._port_taken and exit.cause != "stopped":
            exit.message += f", and another process holds port {self._ready.port}"
        if self._left_descendants and exit.is_clean:
            log.warning(
                "%s left processes behind, now killed; keep it in the foreground", self.label
            )

    def _log_the_wait(self) -> None:
        if self.note and self.ready_at is None:
            log.info("%s (pid %s) is not ready yet: %s", self.label, self.pid, self.note)

    def _become_ready(self) -> None:
        if self.ready_at is None and self._exit_reason is None:
            self._watchdog.start()
        super()._become_ready()

    async def _wait_until_ready(self) -> None:
        if self._config.ready == "exit":
            # Such a program is not ready until it exits, but it can still hang.
            self._watchdog.start()
            return
        if self._config.ready == "notify" or self._ready.log is not None:
            return
        pause, longest = (0.025, _LONGEST_COMMAND_PAUSE) if self._check else (0.002, _LONGEST_PAUSE)
        while self._probed and not await self._answers():
            await asyncio.sleep(pause := min(pause * 2, longest))
        if self._ready.after:
            await asyncio.sleep(self._ready.after)
        self._become_ready()

    async def _probe(self, timeout: float) -> bool:
        return await (self._check.succeeds(timeout) if self._check else probe(self._ready, timeout))

    async def _answers(self) -> bool:
        answered = await self._probe(_COMMAND_TIMEOUT if self._check else 5)
        if self._port_taken and (not answered or await self._port_is_ours()):
            self._port_taken = False
        return answered and not self._port_taken

    async def _port_is_ours(self) -> bool:
        """Whether a process of this program listens on `ready.port`.

        This is checked only if the port was in use before the launch. A port that was free may be
        opened on the program's behalf by an unrelated process, as Docker does.
        """
        members = self._lineage.members()
        pids = {
            pid
            for child in self._siblings
            for pid in (child.pid, *members.get(child.tag, ()))
            if pid
        }
        return await asyncio.to_thread(listens, pids, self._ready.port)

    def _is_descendant(self, pid: int) -> bool:
        return pid in self._lineage.members().get(self.tag, ())

    def _on_output(self, text: str) -> None:
        if not self._probed and self._config.ready != "notify":
            self._watchdog.feed()
        pattern = self._ready.log if self.ready_at is None else None
        if pattern is not None and re.search(pattern, self._screen.show(text), re.MULTILINE):
            self._become_ready()

    def _notified(self, fields: dict[str, str]) -> None:
        if "STATUS" in fields:
            self._status = fields["STATUS"][:_LONGEST_STATUS] or None
        if fields.get("READY") == "1" and self._config.ready == "notify":
            self._become_ready()
        # As under systemd, STOPPING=1 counts only once, and is ignored while the program is
        # starting or is being stopped.
        if fields.get("STOPPING") == "1" and self._watchdog.is_started:
            self._watchdog.cancel()
            late = "it said that it was stopping, and did not end within stop.timeout"
            self._kill_after(self._config.stop.timeout, "watchdog", late)
        if (seconds := seconds_in(fields.get("WATCHDOG_USEC"))) is not None:
            self._watchdog.set_period(seconds)
        if (seconds := seconds_in(fields.get("EXTEND_TIMEOUT_USEC"))) is not None:
            for timer in self._timers:
                if isinstance(timer, Deadline | Watchdog):
                    timer.extend(seconds)
        if fields.get("WATCHDOG") == "1":
            self._watchdog.feed()
        elif fields.get("WATCHDOG") == "trigger":
            self.kill("watchdog", "it reported an error of its own to the watchdog")
