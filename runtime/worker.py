"""The life of a worker process: load the handler, then take work until told to quit.

The main thread loads the handler and takes runs from the queue. A second thread reads cancels and
credit from the control pipe, and answers requests for stacks (stacks.py). The replies to steps have
a pipe of their own (replies.py).
"""

import asyncio
import contextlib
import faulthandler
import os
import signal
import sys
from _thread import start_new_thread  # imported by name, since gevent patches the module
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from . import kernel, loading, run_logs, wire
from .attempt import Handler, describe
from .baseline import Baseline
from .exiting import or_exit
from .import_watch import ImportWatch
from .serving import in_lane
from .slots import Slots
from .stacks import Stacks
from .uplink import Uplink
from .work_queue import WorkQueue

DEFAULT_TASKS = 100


def main(
    setup: wire.Setup,
    tag: int,
    output: int,
    reports: int,
    control: int,
    replies: int,
    lifeline: int,
    logs: int,
    stacks: int,
    *queue: int,
) -> None:
    with or_exit():
        _attach(tag, output, lifeline)
        run_logs.install(as_json=setup.logs_as_json).connect(logs)
        link = Uplink(reports)
        slots = Slots(WorkQueue.reading_from(*queue), link, replies, setup.codec)
        start_new_thread(_read_control_pipe, (control, slots, link, Stacks(stacks)))
        with _loading(link):
            loading.enter(setup)
            with ImportWatch(setup) as watch:
                handler, loop = loading.load(setup)
        concurrency = setup.concurrency or (DEFAULT_TASKS if loop else 1)
        ready = wire.Ready(concurrency, not loop and concurrency == 1, watch.imports())
        if loop:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(_run_async_handler(slots, link, handler, ready))
        else:
            with contextlib.ExitStack() as stack:
                with _loading(link):
                    stack.enter_context(loading.entered_by_blocking(handler))
                _become_ready(slots, link, ready)
                _serve_threads(slots, handler, concurrency)


def check(setup: wire.Setup, tag: int, reports: int, output: int, lifeline: int) -> None:
    """For the `check` command: imports the handler without instantiating it, and reports errors."""
    with or_exit():
        _attach(tag, output, lifeline)
        run_logs.install(as_json=setup.logs_as_json)
        link = Uplink(reports)
        try:
            loading.enter(setup)
            loading.find(setup)
        except BaseException as error:
            link.send(wire.LoadFailed(describe(error)[0], ""))
        else:
            link.send(wire.Ready(0))
        sys.exit()


async def _run_async_handler(
    slots: Slots, link: Uplink, handler: Handler, ready: wire.Ready
) -> None:
    """Enters and exits the handler's context in one task, as a task group inside it requires."""
    async with contextlib.AsyncExitStack() as stack:
        with _loading(link):
            await stack.enter_async_context(loading.entered(handler))
        _become_ready(slots, link, ready)
        await _serve_tasks(slots, handler)


@contextlib.contextmanager
def _loading(link: Uplink) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        link.send(wire.LoadFailed(*describe(error)))
        sys.exit(1)


def _become_ready(slots: Slots, link: Uplink, ready: wire.Ready) -> None:
    slots.baseline = Baseline()
    _drain_on_term(link)
    link.send(ready)


def _attach(tag: int, output: int, lifeline: int) -> None:
    """Ties this process's life and its output to the supervisor."""
    kernel.set_tag(tag)
    kernel.die_with(lifeline)
    send_output_to(output)


def send_output_to(output: int) -> None:
    for fd in (1, 2):
        os.dup2(output, fd)
    os.close(output)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR2, 2)


def _drain_on_term(link: Uplink) -> None:
    """Makes TERM ask the supervisor for a graceful stop, so that the runs have time to end.

    Heroku, and systemd by default, send TERM to every process and not only to the supervisor.
    """
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return  # the handler's module has set its own handler for TERM

    def tell_the_supervisor(*_: object) -> None:
        # Use a new thread, since the interrupted one may hold the uplink's lock.
        start_new_thread(link.send, (wire.Terminated(),))

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is tell_the_supervisor:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    signal.signal(signal.SIGTERM, tell_the_supervisor)
    signal.siginterrupt(signal.SIGTERM, False)
    # Block TERM during a fork. A process pool ends its children with TERM, and may do so before
    # `restore` has run in them.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=unblock,
        after_in_child=restore,
    )


def _read_control_pipe(control: int, slots: Slots, link: Uplink, stacks: Stacks) -> None:
    decoder = wire.Decoder()
    with or_exit():
        stacks.introduce()
        while data := os.read(control, 2**16):
            for frame in decoder.feed(data):
                if isinstance(frame, wire.Order):
                    slots.pass_on(frame)
                elif isinstance(frame, wire.Proceed):
                    slots.proceed()
                elif isinstance(frame, wire.Look):
                    stacks.answer()
                else:
                    link.send(wire.Heartbeat(0))
        kernel.die_now()  # the supervisor is gone


def _serve_threads(slots: Slots, handler: Handler, concurrency: int) -> None:
    with ThreadPoolExecutor(concurrency, "handler") as threads, or_exit():
        while attempt := slots.take():
            run = in_lane(Slots.run, attempt.lane)
            if concurrency == 1:
                run(slots, attempt, handler)  # many libraries work on the main thread only
            else:
                threads.submit(run, slots, attempt, handler)


async def _serve_tasks(slots: Slots, handler: Handler) -> None:
    told_to_quit = asyncio.Event()
    loop = asyncio.get_running_loop()
    async with asyncio.TaskGroup() as tasks:

        def take() -> None:
            # Otherwise the loop would log an error and go on, with half a frame read.
            with or_exit():
                attempt = slots.take()
            if attempt:
                run = in_lane(Slots.run_async, attempt.lane)(slots, attempt, handler)
                tasks.create_task(run, context=slots.baseline.context())
            else:
                loop.remove_reader(slots.work.fileno())
                told_to_quit.set()

        loop.add_reader(slots.work.fileno(), take)
        with or_exit():  # exit if INT cancels this task, or the group would wait for its runs
            await told_to_quit.wait()
