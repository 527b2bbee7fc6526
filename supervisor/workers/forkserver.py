"""multiprocessing's forkserver, made fit for a supervisor.

`Process.start` would block the event loop, import the application's `__main__` in every child,
share one server with the application, report a server's death as its children's exit, and put
its socket in a temporary folder, which may have too long a path or be cleaned away.
"""

import asyncio
import contextlib
import io
import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import context, forkserver, popen_forkserver, reduction, resource_tracker, util
from pathlib import Path
from typing import Any

from supervisord_lite.runtime.kernel import socket_address, tagging

from ..processes.waiting import readable

_ANSWER = 10.0  # seconds, which include starting the server on a loaded machine
_QUICK_ANSWER = 2.0
_FLAGS = "_args_from_interpreter_flags"
# RuntimeError is for descriptors that were sent and not acknowledged.
_SIGNS_OF_DEATH = (ConnectionError, EOFError, FileNotFoundError, RuntimeError)


class Launch:
    """Stands in for multiprocessing's Popen, which gathers descriptors while it pickles."""

    DupFd = popen_forkserver._DupFd

    def __init__(self, target: Callable[..., None], args: tuple[Any, ...]) -> None:
        self.fds: list[int] = []
        process = multiprocessing.Process(target=target, args=args, daemon=False)
        self.payload = io.BytesIO()
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            reduction.dump({"sys_path": sys.path}, self.payload)
            reduction.dump(process, self.payload)
        finally:
            context.set_spawning_popen(None)

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1


class Forked:
    def __init__(self, pid: int, status: int, parenthood: int) -> None:
        self.pid = pid
        self._status = status
        self._parenthood = parenthood  # multiprocessing.parent_process() watches its other end

    async def reap(self) -> int | None:
        """Call it once the process has ended. None if the server is gone or frozen."""
        try:
            return await _read_number(self._status, 0.25)
        finally:
            os.close(self._status)
            os.close(self._parenthood)


class _Server(forkserver.ForkServer):
    """The server's process, which the kernel reaps by itself if the application ignores SIGCHLD."""

    _forkserver_pid: int | None

    @property
    def pid(self) -> int | None:
        """None once it has died, as the number may be another process's by now."""
        with contextlib.suppress(ChildProcessError):
            if self._forkserver_pid and not os.waitpid(self._forkserver_pid, os.WNOHANG)[0]:
                return self._forkserver_pid
        return None

    def ensure_running(self) -> None:
        """Connecting calls this, on another thread, and would start one with no tag or folder."""

    def start(self) -> None:
        self.kill()
        try:
            Path.cwd()
        except FileNotFoundError:
            os.chdir("/")  # multiprocessing can't start a process from a folder that was deleted
        super().ensure_running()

    def kill(self) -> None:
        if pid := self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError, FileNotFoundError):
            self._stop()  # type: ignore[attr-defined]
        self._forkserver_pid = None


class Forkserver:
    def __init__(self, preload: list[str], folder: Path, tag: int) -> None:
        """`folder` is for its socket, and is its own to empty."""
        self._server = _Server()
        self._tag = tag
        self._server.set_forkserver_preload(preload)
        self._proven: int | None = None  # the pid of a server that has answered
        self._turn = asyncio.Lock()  # a queue at the server would look like a server that is stuck
        self._open = contextlib.ExitStack()
        self._thread = self._open.enter_context(ThreadPoolExecutor(1, "fork"))
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        self._folder = Path(self._open.enter_context(socket_address(folder / "socket"))).parent

    def warm_up(self) -> None:
        with _own_settings(self._folder):
            resource_tracker.ensure_running()  # untagged: it cleans up for handlers after a kill
            if not self._server.pid:
                with tagging(self._tag):  # a server that is stopped would not see its pipe close
                    self._server.start()

    async def fork(self, launch: Launch) -> Forked:
        async with self._turn:
            for _ in range(3):
                with contextlib.suppress(*_SIGNS_OF_DEATH):
                    if forked := await self._try_fork(launch):
                        return forked
                self._server.kill()
        raise OSError("the forkserver does not answer; see the supervisor's standard error")

    def close(self) -> None:
        with self._open:
            self._server.kill()

    async def _try_fork(self, launch: Launch) -> Forked | None:
        self.warm_up()
        server, pid = self._server.pid, None
        timeout = _QUICK_ANSWER if server == self._proven else _ANSWER
        # Connecting waits for the server, so it has to be off the loop.
        connect = self._server.connect_to_new_process
        connecting = asyncio.get_running_loop().run_in_executor(self._thread, connect, launch.fds)
        if not (await asyncio.wait([connecting], timeout=timeout))[0]:
            self._server.kill()
        status, parenthood = await connecting
        try:
            pid = await _read_number(status, timeout)
            if pid is None:
                return None
            self._proven = server
            # Only now, so that a child that was given up on never gets as far as the handler.
            with (
                contextlib.suppress(BrokenPipeError),
                open(parenthood, "wb", closefd=False) as pipe,
            ):
                pipe.write(launch.payload.getbuffer())
            return Forked(pid, status, parenthood)
        finally:
            if pid is None:
                os.close(status)
                os.close(parenthood)


@contextlib.contextmanager
def _own_settings(folder: Path) -> Iterator[None]:
    """Only for a moment: multiprocessing's settings are the application's."""
    method = multiprocessing.get_start_method(allow_none=True)
    settings = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    usual, settings["tempdir"] = settings.get("tempdir"), str(folder)
    flags = vars(util)[_FLAGS]
    # Without -P, a queue.py in the current folder would stand in for the standard library's.
    vars(util)[_FLAGS] = lambda: [*flags(), "-P"]
    try:
        yield
    finally:
        vars(util)[_FLAGS], settings["tempdir"] = flags, usual
        multiprocessing.set_start_method(method, force=True)


async def _read_number(fd: int, timeout: float) -> int | None:
    try:
        async with asyncio.timeout(timeout):
            await readable(fd)
        return int(forkserver.read_signed(fd))
    except TimeoutError, EOFError:
        return None
