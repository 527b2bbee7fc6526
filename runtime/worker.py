"""The life of a worker process: load the handler, then take work until told to quit."""

import asyncio
import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

import uvloop

from . import kernel, loading, wire
from .attempt import Attempt, Handler, describe
from .values import EMPTY_STATE, Codec
from .work_queue import WorkQueue

DUMP_STACKS = signal.SIGUSR2
DEFAULT_TASKS = 100


class Pipes(NamedTuple):
    """The worker's end of each."""

    reports: Connection
    control: Connection
    output: Connection
    lifeline: Connection


@contextlib.contextmanager
def _or_exit() -> Iterator[None]:
    """Ends the process at once. An orderly exit would wait for the handler's threads."""
    try:
        yield
    except BaseException as error:
        status = error.code or 0 if isinstance(error, SystemExit) else None
        with contextlib.suppress(Exception):
            if not isinstance(status, int):
                traceback.print_exception(error)
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status & 255 if isinstance(status, int) else 1)


def main(setup: wire.Setup, tag: int, work: WorkQueue, pipes: Pipes) -> None:
    with _or_exit():
        _serve(setup, tag, work, pipes)


def _serve(setup: wire.Setup, tag: int, work: WorkQueue, pipes: Pipes) -> None:
    _detach(tag, work, pipes)
    link = wire.Uplink(pipes.reports.fileno())
    try:
        handler = loading.build(loading.find(setup), setup.options)
    except Exception as error:
        link.send(wire.LoadFailed(*describe(error)))
        sys.exit(1)
    slots = _Slots(work, link, setup.codec)
    threading.Thread(target=slots.obey, args=[pipes.control], daemon=True).start()
    if loading.is_async(handler):
        link.send(wire.Ready(setup.concurrency or DEFAULT_TASKS))
        uvloop.run(_serve_tasks(slots, handler))
    else:
        link.send(wire.Ready(setup.concurrency or 1))
        _serve_threads(slots, handler, setup.concurrency or 1)


def _detach(tag: int, work: WorkQueue, pipes: Pipes) -> None:
    """Leaves the terminal's process group, and ties this process's life to the supervisor's."""
    os.setsid()
    kernel.set_tag(tag)
    kernel.die_with(pipes.lifeline.fileno())
    for fd in (1, 2):
        os.dup2(pipes.output.fileno(), fd)
    pipes.output.close()
    work.keep_from_grandchildren()
    for end in (pipes.reports, pipes.control, pipes.lifeline):
        os.set_inheritable(end.fileno(), False)
    sys.stdout = os.fdopen(1, "w", buffering=1, errors="backslashreplace", closefd=False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    multiprocessing.set_start_method(None, force=True)  # that is the handler's to choose
    faulthandler.enable(2)
    faulthandler.register(DUMP_STACKS, 2)


class _Slots:
    """Takes attempts in, and passes cancels and credit to them, even ones that arrive first."""

    def __init__(self, work: WorkQueue, link: wire.Uplink, codec: Codec) -> None:
        self.work = work
        self._link = link
        self._codec = codec
        self._lock = threading.Lock()
        self._active: dict[int, Attempt] = {}
        self._early: dict[int, list[wire.Cancel | wire.Credit]] = {}
        self._slot = 0
        self._latest: Attempt | None = None

    def take(self) -> Attempt | None:
        """Waits for the next. None means that the process is to quit."""
        start = wire.decode(self.work.get())
        if not isinstance(start, wire.Start):
            return None
        state = start.state or (self._latest.state if self._latest else EMPTY_STATE)
        attempt = self._latest = Attempt(start, state, self._link, self._codec)
        with self._lock:
            self._slot = start.slot
            self._active[start.slot] = attempt
            for frame in self._early.pop(start.slot, ()):
                self._pass_on(frame)
        return attempt

    def run(self, attempt: Attempt, handler: Handler) -> None:
        with _or_exit():
            attempt.run(handler)
        del self._active[attempt.slot]

    async def run_async(self, attempt: Attempt, handler: Handler) -> None:
        with _or_exit():
            await attempt.run_async(handler)
        del self._active[attempt.slot]

    def obey(self, control: Connection) -> None:
        for frame in _frames(control.fileno()):
            if isinstance(frame, wire.Cancel | wire.Credit):
                with self._lock:
                    self._pass_on(frame)
            else:
                self._link.send(wire.Heartbeat(0))
        os.killpg(0, signal.SIGKILL)  # the supervisor is gone

    def _pass_on(self, frame: wire.Cancel | wire.Credit) -> None:
        if frame.slot > self._slot:
            self._early.setdefault(frame.slot, []).append(frame)
        elif attempt := self._active.get(frame.slot):
            if isinstance(frame, wire.Cancel):
                attempt.cancel()
            else:
                attempt.allow(frame.events)


def _frames(fd: int) -> Iterator[object]:
    decoder = wire.Decoder()
    while data := os.read(fd, 4096):
        yield from decoder.feed(data)


def _serve_threads(slots: _Slots, handler: Handler, concurrency: int) -> None:
    with ThreadPoolExecutor(concurrency, "handler") as threads:
        while attempt := slots.take():
            if concurrency == 1:
                slots.run(attempt, handler)  # many libraries work on the main thread only
            else:
                threads.submit(slots.run, attempt, handler)


async def _serve_tasks(slots: _Slots, handler: Handler) -> None:
    told_to_quit = asyncio.Event()
    loop = asyncio.get_running_loop()
    async with asyncio.TaskGroup() as tasks:

        def take() -> None:
            if attempt := slots.take():
                tasks.create_task(slots.run_async(attempt, handler))
            else:
                loop.remove_reader(slots.work.fileno())
                told_to_quit.set()

        loop.add_reader(slots.work.fileno(), take)
        os.set_blocking(slots.work.fileno(), True)  # uvloop undid this, and a frame comes in pieces
        await told_to_quit.wait()
