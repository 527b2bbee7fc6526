"""Keeps the processes that have a worker's `preload` imported, and forks its processes from them.

A *template* (runtime/template.py) is a forkserver of one worker's. There can be two:

1. The *named* template imports what `preload` names. Processes wait for it, and fail if it fails.
2. The *learned* template is forked from that, or from the plain forkserver, once a process is ready
   and has said what else it imported (runtime/import_watch.py). Nothing waits for it, and if it
   fails the worker does without.

A process imports what its template has not, so it is always correct to fork it from an earlier
template or from the plain forkserver. That is done when a template is unsafe to fork, or is gone.
"""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence

from msgspec import json
from msgspec.structs import replace

from supervisord_lite.runtime import template, wire
from supervisord_lite.runtime.template import Answer, Imported, ImportFailed, Unforkable

from ..config import Worker
from ..core.exits import Cause, Exit
from ..forks import withheld
from ..processes.child import Child, NullKeeper
from ..processes.lineage import Lineage
from ..processes.output import LogFile
from .forkserver import Forked, Forkserver, request_fork

log = logging.getLogger("supervisord_lite")

_STACKS_TIMEOUT = 0.2  # seconds for a hung template to write its stack


type Forker = Callable[[Sequence[int]], Awaitable[Forked]]


class Template(Child):
    def __init__(
        self,
        config: Worker,
        label: str,
        file: LogFile,
        lineage: Lineage,
        setup: wire.Setup,
        batches: list[list[str]],
        fork_it: Forker,
    ) -> None:
        self.answer: Answer | None = None
        self._setup = setup
        self._batches = batches
        self._fork_it = fork_it
        self._fork_lock = asyncio.Lock()
        self._requests: socket.socket | None = None
        self._while_open = contextlib.ExitStack()
        super().__init__(NullKeeper(), config, label, file, lineage, lineage.new_tag(worker=False))

    @property
    def can_fork(self) -> bool:
        return self.ready_at is not None and self._alive and self._exit_reason is None

    async def fork(self, fds: Sequence[int]) -> Forked | None:
        async with self._fork_lock:
            if not (self.can_fork and self._requests):
                return None
            if not (forked := await request_fork(self._requests, fds)):
                self.kill("signal", "it did not answer")
            return forked

    def stop(self, grace: float | None) -> None:
        """Kills the template or, if it is ready and `grace` is None, only stops it forking.

        It then stays to report the exit statuses of its forks, and ends after the last of them.
        """
        if grace is None and self.ready_at is not None and self._requests:
            self._set_exit_reason("stopped", "it was stopped")
            with contextlib.suppress(OSError):
                self._requests.shutdown(socket.SHUT_WR)
        else:
            self.kill("stopped", "it was stopped")

    def kill(self, cause: Cause, message: str, traceback: str | None = None) -> None:
        if cause == "start_timeout" and self._exit_reason is None:
            self._set_exit_reason(cause, message)
            self._signal(signal.SIGUSR2)  # faulthandler writes where it hangs
            self._kill_after(_STACKS_TIMEOUT, cause, message)
        else:
            super().kill(cause, message, traceback)

    async def _launch(self, output: int) -> int:
        requests, theirs = socket.socketpair()
        self._while_open.enter_context(requests).setblocking(False)
        self._while_open.enter_context(withheld(requests.fileno()))
        with theirs:
            self._forked = await self._fork_it([output, theirs.fileno()])
        self._lineage.enter(self.tag, self._forked.pid, output)
        await self._forked.call(template.main, self._setup, self._batches, self.tag)
        self._requests = requests
        loop = asyncio.get_running_loop()
        loop.add_reader(requests.fileno(), self._read, requests, bytearray())
        self._while_open.callback(loop.remove_reader, requests.fileno())
        return self._forked.pid

    def _read(self, requests: socket.socket, line: bytearray) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            line += (data := requests.recv(2**16))
        if not data or line.endswith(b"\n"):
            asyncio.get_running_loop().remove_reader(requests.fileno())
        if line.endswith(b"\n"):
            self.answer = json.decode(line, type=Answer)
            match self.answer:
                case Imported():
                    self._become_ready()
                case Unforkable(why):
                    self.kill("stopped", why)
                case ImportFailed(summary, traceback):
                    self.kill("start_failed", summary, traceback)

    async def _reap(self) -> int | None:
        return await self._forked.reap()

    def _clean_up(self, exit: Exit) -> None:
        self._requests = None
        self._while_open.close()


type MakeTemplate = Callable[[wire.Setup, list[list[str]], Forker], Template]


class Templates:
    """The named and learned templates for one version of a worker's code and settings."""

    def __init__(self, name: str, setup: wire.Setup, server: Forkserver, make: MakeTemplate):
        self._name = name
        self._setup = setup
        self._server = server
        self._make = make
        self._named: Template | None = None
        self._learned: Template | None = None
        self._may_fork = True  # False once retired, or if `preload` is unsafe to fork
        self._may_learn = True

    @property
    def awaited(self) -> str | None:
        """The modules that new processes are waiting for."""
        is_loading = self._named and not self._named.settled.is_set()
        return ", ".join(self._setup.preload or ()) if is_loading else None

    def are_current_for(self, setup: wire.Setup) -> bool:
        """Returns False if the settings, the release or the code on disk have changed."""
        answers = [one.answer for one in (self._named, self._learned) if one and not one.exit]
        return setup == self._setup and all(
            answer.is_current() for answer in answers if isinstance(answer, Imported)
        )

    async def wait(self) -> Exit | None:
        """Waits for the named template. If it failed, returns why."""
        if not (self._may_fork and self._setup.preload):
            return None
        if not self._named or self._named.exit:
            batches = [[module] for module in self._setup.preload]
            self._named = self._make(self._setup, batches, self._server.fork)
        await (named := self._named).settled.wait()
        if isinstance(named.answer, Unforkable):
            if self._may_fork:
                self._warn(named.answer.why)
            self._may_fork = self._may_learn = False
        elif named.ready_at is None and named.exit and named.exit.cause != "stopped":
            problem = f"can't preload {', '.join(self._setup.preload)}: {named.exit.message}"
            return replace(named.exit, message=problem)
        return None

    async def fork(self, fds: Sequence[int]) -> Forked:
        for one in (self._learned, self._named):
            if one and (forked := await one.fork(fds)):
                return forked
        return await self._server.fork(fds)

    def learn(self, imports: wire.Imports) -> None:
        """Starts the learned template, given the modules that a process imported as it loaded."""
        if not self._may_learn or (self._learned and not self._learned.exit):
            return
        if imports.left_out and not self._learned:
            log.info("%s is not preloaded in full: %s", self._name, imports.left_out)
        self._may_learn = bool(imports.modules)
        if imports.modules:
            batch = [*(self._setup.preload or ()), *imports.modules]
            self._learned = self._make(self._setup, [batch], self.fork)
            self._watching = asyncio.create_task(self._watch(self._learned))

    def load_failed(self) -> None:
        """Gives up the learned template, after a process has failed to load.

        The template may be the cause, if the handler must do something before it imports its
        libraries.
        """
        if self._learned and self._learned.can_fork:
            self._learned.stop(None)
            self._may_learn = False
            self._warn("a process with preloaded imports failed to load")

    def retire(self) -> None:
        """Stops using the templates. The processes that they have forked keep running."""
        self._may_fork = self._may_learn = False
        for one in filter(None, (self._named, self._learned)):
            one.stop(None)

    async def _watch(self, learned: Template) -> None:
        await learned.settled.wait()
        if learned.ready_at is not None:
            log.info("%s has its libraries preloaded (pid %d)", self._name, learned.pid)
        elif self._may_learn and learned.exit:
            self._may_learn = False
            self._warn(learned.exit.message)

    def _warn(self, why: str) -> None:
        advice = "each new process imports them itself, so use `spares` for quick restarts"
        log.warning("can't share imports between %s's processes: %s; %s", self._name, why, advice)
