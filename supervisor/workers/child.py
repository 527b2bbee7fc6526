"""A worker process, which runs a handler, and the supervisor's ends of the channels to it.

Runs go to the process through a work queue. It also has six pipes: `control` carries frames such as
cancels and credit, `replies` carries answers to steps and waits, and `lifeline` closes when the
supervisor dies. In the other direction, `reports` carries events and results, `logs` carries the
runs' log lines, and `answers` carries stacks.

`WorkerChild` implements the `Channel` protocol of sessions/dispatch/channel.py, which documents
most of its public methods.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import Iterable, Sequence
from multiprocessing import Pipe
from typing import Any

from supervisord_lite.runtime import kernel, wire, worker
from supervisord_lite.runtime.families import send_signal
from supervisord_lite.runtime.work_queue import WorkQueue

from ..config import Worker
from ..core.clocks import rfc3339
from ..core.exits import Cause, Exit
from ..forks import withheld
from ..ids import node_time
from ..processes.child import Child, Keeper
from ..processes.lineage import Lineage
from ..processes.output import LogFile
from ..sessions.dispatch import stacks
from ..sessions.dispatch.process import Process
from ..sessions.dispatch.scheduler import MOST_AHEAD, Scheduler
from .downlink import Downlink
from .stacks import Lanes, StackReader
from .strays import Strays
from .templates import Templates

_PIPE_SIZE = 2**18
_STACKS_TIMEOUT = 1.0  # seconds for a hung process to report its stacks
_QUIT_TIMEOUT = 2.0  # seconds for an idle process to end by itself
_TERMINATED = "it was sent SIGTERM"


class WorkerChild(Child):
    def __init__(
        self,
        keeper: Keeper,
        config: Worker,
        label: str,
        file: LogFile,
        lineage: Lineage,
        setup: wire.Setup,
        scheduler: Scheduler,
        templates: Templates,
    ) -> None:
        self.process: Process | None = None
        self._setup = setup
        self._scheduler = scheduler
        self._templates = templates
        self._preloading: asyncio.Task[Exit | None] | None = None
        self._capacity = (config.concurrency or worker.DEFAULT_TASKS) + MOST_AHEAD + 1
        self._work: WorkQueue | None = None
        self._connected = False
        self._while_open = contextlib.ExitStack()
        self._decoder, self._log_decoder = wire.Decoder(), wire.Decoder()
        # The cause and message to report if the process is drained and then exits.
        self._drain_reason: tuple[Cause, str] = "stopped", "it was stopped"
        self.is_draining = False  # it takes no more runs, and exits once its own have ended
        self._trusted = True  # once False, the process's reports are ignored
        self._last_stacks = ""  # the process's stacks, if it was killed because it hung
        self._loop = asyncio.get_running_loop()
        super().__init__(keeper, config, label, file, lineage, lineage.new_tag(worker=True))

    @property
    def handled(self) -> int:
        return self.process.handled if self.process else 0

    @property
    def note(self) -> str | None:
        modules = self._preloading and self._templates.awaited
        return f"it is preloading {modules}" if modules else None

    @property
    def _is_idle(self) -> bool:
        return self.process is not None and not self.process.runs

    def stop(self, grace: float | None) -> None:
        if self.process is None or grace == 0:
            return self.kill("stopped", "it was stopped")
        self._drain(self.process)
        if grace is not None:
            self._kill_after(grace, "stopped", "it was stopped before its runs had ended")
        return None

    def exceeded_memory(self, message: str) -> None:
        idle = self._is_idle and self.handled
        self.kill("recycled" if idle else "max_memory", message)

    def may_recycle(self) -> bool:
        return self._keeper.may_recycle()

    def dismiss(self, why: str) -> None:
        if self.process and not self.is_draining and self._exit_reason is None:
            self.process.close()
            self._drain_reason = "recycled", why
            self._keeper.child_dismissed(self)

    def terminated(self) -> None:
        if not self.process:
            return self.kill("signal", _TERMINATED)
        if not self.is_draining:
            self._drain_reason = "signal", _TERMINATED
            self._drain(self.process)
        late = f"{_TERMINATED}, and its runs did not end within stop.timeout"
        self._kill_after(self._scheduler.config.stop.timeout, "signal", late)
        return None

    def end_strays(self, cut_short_from: float | None, running_from: float | None) -> None:
        if strays := self._strays.find(cut_short_from, running_from):
            # A stray may be a helper process that the handler keeps for later runs. So strays are
            # killed here only if no run could be using them, and the worker process is replaced, so
            # that no new run finds its helper missing.
            for process in strays if running_from is None else ():
                send_signal(process, signal.SIGKILL)
            self.dismiss("a run that was cut short had left processes running")

    def note_exception(self, exit: Exit) -> None:
        exit.at, exit.pid = rfc3339(node_time()), self.pid
        self._keeper.child_raised(exit)

    def kill(self, cause: Cause, message: str, traceback: str | None = None) -> None:
        if self.process:
            self.process.close()
        if self._preloading and cause == "start_timeout":
            # The template is timing out too. Keep waiting for it, as it reports where it hangs.
            self._set_exit_reason(cause, f"{message}; {self.note}" if self.note else message)
        elif self._preloading:
            self._set_exit_reason(cause, message, traceback)
            self._preloading.cancel()
        if cause in ("watchdog", "start_timeout") and self._exit_reason is None:
            self._set_exit_reason(cause, message)
            self._trusted = False  # its runs are charged, even if they end before the kill
            self._signal(signal.SIGCONT)
            self._timers.append(asyncio.create_task(self._kill_with_its_stacks(cause, message)))
            self._kill_after(_STACKS_TIMEOUT, cause, message)
        elif cause == "exception" and self._exit_reason is None and self._is_idle:
            self._quit(cause, message, traceback)
        else:
            super().kill(cause, message, traceback)

    def submit(self, frames: Sequence[wire.Start | wire.Quit]) -> None:
        if self._work:
            self._work.hand_over(list(map(wire.encode, frames)))

    def line_up(self, frames: Iterable[wire.Start]) -> int:
        return self._work.write_now(map(wire.encode, frames)) if self._work else 0

    def take_back(self, most: int) -> int:
        return self._work.take_back(most) if self._work else 0

    def control(self, frame: wire.Control) -> None:
        if self._connected:
            is_answer = isinstance(frame, wire.Reply | wire.Park)
            (self._replies if is_answer else self._control).send(frame)

    def listen(self, listening: bool) -> None:
        if self._connected and listening:
            self._loop.add_reader(self._reports, self._read)
        elif self._connected:
            self._loop.remove_reader(self._reports)

    def sample_stacks(self) -> asyncio.Future[list[wire.Stack]]:
        return self._stacks.sample()

    async def describe_stacks(self) -> dict[str, Any]:
        found = await self.sample_stacks()
        runs = self._lanes().values()
        return {
            "process": self.label,
            "pid": self.pid,
            "runs": [{"session": session, "run": run} for session, run in runs],
            "stacks": found,
            "text": await asyncio.to_thread(stacks.text_of, found),
        }

    def read_logs(self) -> None:
        try:
            data = os.read(self._logs, _PIPE_SIZE)
            pieces = [one for one in self._log_decoder.feed(data) if type(one) is wire.LogPiece]
        except BlockingIOError:
            return
        except wire.Garbled:
            self._log_decoder = wire.Decoder()  # something other than the runtime wrote to it
            return
        if not data:
            self._loop.remove_reader(self._logs)
        elif self.process:
            self.process.receive_logs(pieces)

    async def _wait_for_preload(self) -> None:
        """Waits for the template. There is no process yet, so `kill` cancels this wait instead."""
        if self._exit_reason is None:
            self._preloading = waiting = asyncio.create_task(self._templates.wait())
            await asyncio.wait([waiting])
            self._preloading = None
            if not waiting.cancelled() and (failure := waiting.result()):
                self._set_exit_reason("start_failed", failure.message, failure.traceback)
        if self._exit_reason:
            raise OSError(self._exit_reason.message)

    async def _launch(self, output: int) -> int:
        if self._setup.preload:
            await self._wait_for_preload()
        with contextlib.ExitStack() as theirs:
            reports, their_reports = Pipe(duplex=False)
            their_control, control = Pipe(duplex=False)
            their_replies, replies = Pipe(duplex=False)
            their_lifeline, lifeline = Pipe(duplex=False)
            logs, their_logs = Pipe(duplex=False)
            answers, their_answers = Pipe(duplex=False)
            for end in (reports, control, replies, lifeline, logs, answers):
                self._while_open.enter_context(end)
                self._while_open.enter_context(withheld(end.fileno()))
            self._reports, self._connected = reports.fileno(), True
            self._control, self._replies = Downlink(control.fileno()), Downlink(replies.fileno())
            ends = their_reports, their_control, their_replies, their_lifeline
            fds = [theirs.enter_context(end).fileno() for end in (*ends, their_logs, their_answers)]
            self._work = WorkQueue(self._capacity)
            self._while_open.enter_context(withheld(self._work.fileno()))
            theirs.callback(self._work.leave_to_the_child)
            self._forked = await self._templates.fork([output, *fds, *self._work.readers_ends])
        self._lineage.enter(self.tag, self._forked.pid, output)
        await self._forked.call(worker.main, self._setup, self.tag)
        kernel.widen_pipe(self._reports, _PIPE_SIZE)
        os.set_blocking(self._reports, False)
        self.listen(True)
        self._logs = logs.fileno()
        os.set_blocking(self._logs, False)
        self._loop.add_reader(self._logs, self.read_logs)
        self._while_open.callback(self._loop.remove_reader, self._logs)
        self._stacks = StackReader(
            answers.fileno(), self._forked.pid, lambda: self.control(wire.Look()), self._lanes
        )
        self._while_open.callback(self._stacks.close)
        return self._forked.pid

    async def _reap(self) -> int | None:
        # Read everything that the process wrote. Don't wait for EOF, because a descendant may still
        # hold the pipe open.
        self.read_logs()
        self._read(_PIPE_SIZE * 8)
        return await self._forked.reap()

    def _clean_up(self, exit: Exit) -> None:
        if self._connected:
            self._loop.remove_reader(self._reports)
            self._control.close()
            self._replies.close()
            del self._control, self._replies
        self._connected = False
        if self.process:
            # Before the queue is closed, because the queue shows which lined-up runs had begun.
            self.process.close()
        self._while_open.close()
        if self._work:
            self._work.close()
            self._work = None
        exit.output += self._last_stacks
        was_ended = exit.cause == "stopped" or (exit.cause, exit.signal) == ("signal", "SIGKILL")
        if self.pid and self.ready_at is None and not was_ended:
            self._templates.load_failed()
        if self.process:
            self.excused, self.has_served = self.process.died(exit), self.process.has_served
        # Free the decoders now. Each has a buffer as large as the largest frame so far, and this
        # object is in a reference cycle, so it is not freed until the garbage collector runs.
        del self._decoder, self._log_decoder

    def _read(self, size: int = _PIPE_SIZE) -> None:
        try:
            data = os.read(self._reports, size)
        except BlockingIOError:
            return
        if not data:
            self.listen(False)
            if self.process:
                self.process.close()  # the process is dying, and a new run would be blamed
        elif self._trusted:
            try:
                frames = list(self._decoder.feed(data))
            except wire.Garbled:
                self._trusted = False
                self.kill("exit", "something other than the runtime wrote to its pipe")
            else:
                self._receive(frames)

    def _receive(self, frames: list[wire.Frame | list[bytes]]) -> None:
        if self.process:
            return self.process.receive(frames)
        for frame in frames:
            if isinstance(frame, wire.LoadFailed):
                self._set_exit_reason(
                    "start_failed", f"can't load: {frame.summary}", frame.traceback
                )
                self._kill_after(_QUIT_TIMEOUT, "start_failed", "")
            elif isinstance(frame, wire.Ready) and self._alive:
                self._strays = Strays(self._lineage, self.tag)
                self.process = self._scheduler.add(self, frame)
                self._become_ready()
                if frame.imports:
                    self._templates.learn(wire.Imports(*frame.imports))
            elif isinstance(frame, wire.Terminated):
                self.terminated()
        return None

    def _lanes(self) -> Lanes:
        runs = self.process.runs.values() if self.process else ()
        return {run.attempt.lane: (run.session.name, run.id) for run in runs}

    async def _kill_with_its_stacks(self, cause: Cause, message: str) -> None:
        if self._alive and (found := await self._stacks.sample(is_doomed=True)):
            self._last_stacks = text = stacks.traceback_of(found)
            self._write_output(text.encode(), text)
        self.kill(cause, message)

    def _drain(self, process: Process) -> None:
        process.close()
        self.is_draining = True
        self._timers.append(asyncio.create_task(self._quit_when_idle(process)))

    async def _quit_when_idle(self, process: Process) -> None:
        await process.idle.wait()
        if self._exit_reason is None:
            self._quit(*self._drain_reason)

    def _quit(self, cause: Cause, message: str, traceback: str | None = None) -> None:
        """Asks the process to exit normally, so that its `atexit` hooks run."""
        self._set_exit_reason(cause, message, traceback)
        self.submit([wire.Quit()])
        self._kill_after(_QUIT_TIMEOUT, cause, "")
