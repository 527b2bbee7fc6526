"""`run`: a node that owns its process, with the signals, limits and logging that go with that."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import shlex
import signal
import sys

import uvloop

from ..assembly import assemble
from ..config import Config
from ..core.errors import Error
from ..node import Node
from ..processes.notify import ServiceManager
from .logs import Console
from .text import describe_changes

log = logging.getLogger("supervisord_lite")

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MOST_DESCRIPTORS = 2**17


def run_in_foreground(config: Config) -> int:
    node = assemble(config, is_init=os.getpid() == 1)
    _stop_ignoring_signals()
    if os.getpid() == 1:
        _leave_an_init_behind()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))
    console = Console(as_json=config.settings.logs.format == "json")
    logging.basicConfig(level=logging.WARNING, handlers=[console], format="%(message)s")
    log.setLevel(logging.INFO)
    logging.getLogger("supervisord_lite.http").setLevel(logging.ERROR)
    uvloop.run(_supervise(node))
    return 1 if node.failure else 0


async def _supervise(node: Node) -> None:
    systemd, errands = ServiceManager(), set()

    def on_signal(number: int) -> None:
        if number == signal.SIGHUP:
            errands.add(task := asyncio.create_task(_reload(node)))
            task.add_done_callback(errands.discard)
        elif node.should_stop.is_set():
            errands.add(asyncio.create_task(node.stop_processes(now=True)))
        else:
            node.should_stop.set()

    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    await node.start()
    try:
        gc.freeze()  # the imports' objects would be walked in every full collection
        gc.set_threshold(20_000)  # a commit's many objects die young, if they are given the time
        _greet(node)
        systemd.tell("READY=1")
        errands.add(asyncio.create_task(systemd.feed_watchdog()))
        await node.should_stop.wait()
        systemd.tell("STOPPING=1")
        if node.failure:
            log.error("stopping: %s", node.failure)
        else:
            log.info("stopping; signal again to stop at once")
    finally:
        await node.stop()
    log.info("stopped")


async def _reload(node: Node) -> None:
    try:
        log.info("reloaded: %s", describe_changes(await node.reload()))
    except Error as error:
        log.error("the reload failed: %s", error.message)


def _greet(node: Node) -> None:
    log.info("supervising %s (pid %d)", ", ".join(node.config.services) or "nothing", os.getpid())
    if node.url:
        log.info("listening on %s", node.url)
    if node.token and node.config.settings.token is True and node.url:
        log.info("the token is in %s", node.folder.token)
    if link := node.sign_in_link():
        log.info("dashboard: %s", link)
    program = os.environ.pop("SUPERVISORD_LITE_LAUNCHER", None) or os.path.basename(sys.argv[0])  # noqa: PTH119
    worker = next(iter(node.config.workers), None)
    command = ["send", worker, "s1", "{}"] if worker else ["status"]
    file = str(node.config.path)
    with contextlib.suppress(FileNotFoundError):  # the current folder was deleted
        file = os.path.relpath(file)
    log.info("try: %s", shlex.join([program, *command, "-c", file]))


def _stop_ignoring_signals() -> None:
    """What our parent ignored, as a shell's `&` does QUIT, our children would ignore too."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the kernel would discard exit statuses
    for number in (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def _leave_an_init_behind() -> None:
    """PID 1 inherits every orphan. It stays to reap them and pass signals on; a child goes on."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_SIGNALS, signal.SIGCHLD})
    if not (child := os.fork()):
        os.setpgid(0, 0)  # or Ctrl-C would reach it twice
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        return
    while True:
        if (number := signal.sigwait({*_SIGNALS, signal.SIGCHLD})) != signal.SIGCHLD:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)
