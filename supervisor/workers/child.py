"""A child that runs a handler, and the channels to it."""

import asyncio
import contextlib
import os
import signal
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from supervisord_lite.runtime import kernel, wire, worker
from supervisord_lite.runtime.work_queue import WorkQueue

from ..config import Worker
from ..core.clocks import rfc3339
from ..core.exits import Cause, Exit
from ..forks import withheld
from ..ids import node_time
from ..processes.child import Child, Keeper
from ..processes.lineage import Lineage
from ..processes.output import LogFile
from ..sessions.dispatch.process import Process
from ..sessions.dispatch.scheduler import Scheduler
from .forkserver import Forkserver, Launch

_PIPE = 2**18
_LAST_WORDS = 0.25  # seconds for a hung process to print its stacks
_QUITTING = 2.0  # seconds for an idle process to end by itself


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
        forkserver: Forkserver,
    ) -> None:
        self.process: Process | None = None
        self._setup = setup
        self._scheduler = scheduler
        self._forkserver = forkserver
        self._capacity = (config.concurrency or worker.DEFAULT_TASKS) + 1
        self._work: WorkQueue | None = None
        self._connected = False
        self._while_open = contextlib.ExitStack()
        self._decoder = wire.Decoder()
        self._encoder = wire.Encoder()
        self._unsent = b""  # control frames
        self._dismissal: str | None = None
        self._trusted = True
        self._loop = asyncio.get_running_loop()
        super().__init__(keeper, config, label, file, lineage, lineage.new_tag(worker=True))

    @property
    def handled(self) -> int:
        return self.process.handled if self.process else 0

    def stop(self, grace: float | None) -> None:
        if self.process is None or grace == 0:
            return self.kill("stopped", "it was stopped")
        self.process.close()
        self._timers.append(asyncio.create_task(self._quit_when_idle(self.process)))
        if grace is not None:
            self._kill_after(grace, "stopped", "it was stopped before its runs had ended")
        return None

    def outgrew(self, message: str) -> None:
        idle = self.process is not None and self.process.handled and not self.process.runs
        self.kill("recycled" if idle else "max_memory", message)

    def dismiss(self, why: str) -> None:
        self._dismissal = why
        self._keeper.child_dismissed(self)

    def note_exception(self, exit: Exit) -> None:
        exit.at, exit.pid = rfc3339(node_time()), self.pid
        self._keeper.child_raised(exit)

    def kill(self, cause: Cause, message: str, traceback: str | None = None) -> None:
        if self.process:
            self.process.close()
        if cause in ("watchdog", "start_timeout") and self._verdict is None:
            self._sentence(cause, message)
            # The signal can break the call that hung, and the handler go on with half a result.
            self._trusted = False
            self._signal(worker.DUMP_STACKS)
            self._signal(signal.SIGCONT)
            self._kill_after(_LAST_WORDS, cause, message)
        else:
            super().kill(cause, message, traceback)

    def submit(self, frame: wire.Start | wire.Quit) -> None:
        if self._work:
            self._work.hand_over(wire.encode(frame))

    def control(self, frame: wire.Control) -> None:
        if not self._connected:
            return
        waiting, self._unsent = self._unsent, self._unsent + self._encoder.frame(frame)
        if not waiting:
            self._send_control()

    def listen(self, listening: bool) -> None:
        if self._connected and listening:
            self._loop.add_reader(self._reports, self._read)
        elif self._connected:
            self._loop.remove_reader(self._reports)

    async def _launch(self, output: int) -> int:
        with contextlib.ExitStack() as theirs:
            reports, their_reports = Pipe(duplex=False)
            their_control, control = Pipe(duplex=False)
            their_lifeline, lifeline = Pipe(duplex=False)
            self._connected = True
            for end in (reports, control, lifeline):
                self._while_open.enter_context(end)
                self._while_open.enter_context(withheld(end.fileno()))
            self._reports, self._control = reports.fileno(), control.fileno()
            their_output = Connection(os.dup(output), readable=False)
            pipes = worker.Pipes(their_reports, their_control, their_output, their_lifeline)
            for pipe in pipes:
                theirs.callback(pipe.close)
            self._work = WorkQueue(self._capacity)
            theirs.callback(self._work.leave_to_the_child)
            launch = Launch(worker.main, (self._setup, self.tag, self._work, pipes))
            self._forked = await self._forkserver.fork(launch)
        kernel.widen_pipe(self._reports, _PIPE)
        os.set_blocking(self._reports, False)
        os.set_blocking(self._control, False)
        self.listen(True)
        return self._forked.pid

    async def _reap(self) -> int | None:
        # All that it wrote counts. A descendant may hold the pipe, so don't wait for its end.
        self._read(_PIPE * 8)
        return await self._forked.reap()

    def _clean_up(self, exit: Exit) -> None:
        if self._connected:
            self._loop.remove_reader(self._reports)
            self._loop.remove_writer(self._control)
        self._connected = False
        self._while_open.close()
        if self._work:
            self._work.close()
            self._work = None
        if self.process:
            self.excused, self.has_served = self.process.died(exit), self.process.has_served
        # They are as large as the largest frame, and this object waits for the cycle collector.
        del self._decoder, self._encoder

    def _read(self, size: int = _PIPE) -> None:
        try:
            data = os.read(self._reports, size)
        except BlockingIOError:
            return
        if not data:
            self.listen(False)
            if self.process:
                self.process.close()  # it is dying, and a new run would be blamed
        elif not self._trusted:
            return
        elif self.process:
            try:
                frames = list(self._decoder.feed(data))
            except ValueError, TypeError, LookupError:
                self._trusted = False
                self.kill("exit", "something other than the runtime wrote to its pipe")
            else:
                self.process.receive(frames)
        else:
            for frame in self._decoder.feed(data):
                if isinstance(frame, wire.LoadFailed):
                    self._sentence("start_failed", f"can't load: {frame.summary}", frame.traceback)
                    self._kill_after(_QUITTING, "start_failed", "")
                elif isinstance(frame, wire.Ready) and self._alive:
                    self.process = self._scheduler.add(self, frame.concurrency)
                    self._become_ready()

    def _send_control(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._control, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent = b""
        if self._unsent:
            self._loop.add_writer(self._control, self._send_control)
        else:
            self._loop.remove_writer(self._control)

    async def _quit_when_idle(self, process: Process) -> None:
        await process.idle.wait()
        if self._verdict is None:
            cause: Cause = "recycled" if self._dismissal else "stopped"
            self._sentence(cause, self._dismissal or "it was stopped")
            self.submit(wire.Quit())
            self._kill_after(_QUITTING, cause, "")
