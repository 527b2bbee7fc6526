"""A child that is an ordinary command."""

import asyncio
import logging
import os
import pwd
import re
import signal
import subprocess
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from supervisord_lite.runtime import kernel

from ..config import Program, Ready
from ..core.exits import Exit
from ..core.units import show_duration
from .child import Child, Keeper
from .lineage import Lineage
from .notify import NotifySocket
from .output import LogFile
from .probes import listens, probe

log = logging.getLogger("supervisord_lite")

_SLOW_START = 3.0  # seconds, after which the log says what a program is waiting for
_LONGEST_PAUSE = 0.1  # between probes of a program that is not ready


class ProgramChild(Child):
    def __init__(
        self,
        keeper: Keeper,
        config: Program,
        label: str,
        file: LogFile,
        lineage: Lineage,
        directory: Path,
        env: dict[str, str],
        kin: Collection[Child],
    ) -> None:
        """`kin` is a live view of all the program's children, this one included."""
        self._kin = kin
        self._port_taken = False  # by a stranger, since before the launch
        self._config = config
        self._ready = config.ready if isinstance(config.ready, Ready) else Ready()
        self._probed = self._ready.port is not None or self._ready.http is not None
        self._directory = directory
        self._env = env
        self._notify: NotifySocket | None = None
        self._heard_at = 0.0
        super().__init__(keeper, config, label, file, lineage, lineage.new_tag(worker=False))

    @property
    def note(self) -> str | None:
        if self.ready_at is not None or self._verdict:
            return None
        match self._config.ready:
            case Ready(port=int(port)):
                what = f"port {port}" + (
                    ", which another process holds" if self._port_taken else ""
                )
            case Ready(http=str(url)):
                what = url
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
        if self._verdict is None:
            self._sentence("stopped", "it was stopped")
            self._ask_to_end()
        if not self._alive or grace == 0:
            self.kill("stopped", "")

    def outgrew(self, message: str) -> None:
        if self._verdict is None:
            self._sentence("max_memory", message)
            self._ask_to_end()

    def _ask_to_end(self) -> None:
        self._signal(self._config.stop.signal)
        self._signal(signal.SIGCONT)
        self._kill_after(self._config.stop.timeout, "stopped", "")

    async def _launch(self, output: int) -> int:
        config = self._config
        if not self._directory.is_dir():
            raise OSError(f"its directory, {self._directory}, does not exist")
        if self._ready.port is not None and await probe(self._ready, timeout=1):
            self._port_taken = not await self._port_is_ours()
        # Python would keep its last words, and the line that says it is ready, in a buffer.
        env = {"PYTHONUNBUFFERED": "1", **os.environ, **self._env}
        identity = _become(config.user, env) if config.user else {}
        if config.ready == "notify" or config.watchdog:
            self._notify = NotifySocket({0, os.geteuid(), identity.get("user", 0)}, self._notified)
            env["NOTIFY_SOCKET"] = self._notify.address
        if config.watchdog:
            env["WATCHDOG_USEC"] = str(int(config.watchdog * 1e6))
        try:
            with kernel.tagging(self.tag):  # setting it after the fork would rule out vfork
                self._process = subprocess.Popen(
                    config.command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=self._directory,
                    env=env | config.env,
                    start_new_session=True,
                    **identity,
                )
        except OSError as error:
            who = f" as {config.user}" if config.user else ""
            raise OSError(f"can't run {config.command[0]!r}{who}: {error.strerror}") from None
        self._timers.append(asyncio.create_task(self._watch()))
        self._timers.append(asyncio.get_running_loop().call_later(_SLOW_START, self._log_the_wait))
        return self._process.pid

    async def _reap(self) -> int | None:
        return self._process.wait()

    def _clean_up(self, exit: Exit) -> None:
        if self._notify:
            self._notify.close()
        if self._port_taken and exit.cause != "stopped":
            exit.message += f", and another process holds port {self._ready.port}"

    def _log_the_wait(self) -> None:
        if self.note:
            log.info("%s (pid %s) is not ready yet: %s", self.label, self.pid, self.note)

    async def _watch(self) -> None:
        await self._wait_until_ready()
        if not (watchdog := self._config.watchdog):
            return
        self._heard_at = time.monotonic()
        while time.monotonic() - self._heard_at <= watchdog:
            slept_at = time.monotonic()
            await asyncio.sleep(watchdog / 4)
            held_up = time.monotonic() - slept_at > watchdog / 2  # we were, that is
            if held_up or (self._probed and await probe(self._ready, watchdog / 2)):
                self._heard_at = time.monotonic()
        self.kill("watchdog", f"it gave no sign of life for {show_duration(watchdog)}")

    async def _wait_until_ready(self) -> None:
        if self._config.ready == "exit":
            return  # never while it runs, and a job can hang too
        if self._config.ready == "notify" or self._ready.log is not None:
            await self.settled.wait()
            return
        pause = 0.002
        while self._probed and not await self._answers():
            await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
        if self._ready.after:
            await asyncio.sleep(self._ready.after)
        self._become_ready()

    async def _answers(self) -> bool:
        answered = await probe(self._ready, timeout=5)
        if self._port_taken and (not answered or await self._port_is_ours()):
            self._port_taken = False
        return answered and not self._port_taken

    async def _port_is_ours(self) -> bool:
        """Asked only of a port that was taken: a free one may be opened for it, as Docker does."""
        members = await asyncio.to_thread(self._lineage.members)
        pids = {
            pid for child in self._kin for pid in (child.pid, *members.get(child.tag, ())) if pid
        }
        return await asyncio.to_thread(listens, pids, self._ready.port)

    def _hear(self, lines: bytes) -> None:
        if not self._probed and self._config.ready != "notify":
            self._heard_at = time.monotonic()
        pattern = self._ready.log if self.ready_at is None else None
        if pattern is not None and re.search(pattern, lines.decode(errors="replace"), re.MULTILINE):
            self._become_ready()

    def _notified(self, line: bytes) -> None:
        if line == b"READY=1" and self._config.ready == "notify":
            self._become_ready()
        elif line == b"WATCHDOG=1":
            self._heard_at = time.monotonic()


def find_user(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except KeyError, OverflowError:
        raise OSError(f"there is no user {user!r}") from None


def _become(user: str, env: dict[str, str]) -> dict[str, Any]:
    """Popen's arguments for running as a user, whose home and name go into `env`."""
    entry = find_user(user)
    env.update(HOME=entry.pw_dir, USER=entry.pw_name, LOGNAME=entry.pw_name)
    if entry.pw_uid == os.geteuid():
        return {}
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": groups}
