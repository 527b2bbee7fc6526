"""`run`: a node that owns its process, with the signals, limits and logging that go with that."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import resource
import shlex
import signal
import sys
import time
from collections.abc import Coroutine
from typing import Any

import uvloop

from ..assembly import assemble
from ..config import Config
from ..core.errors import Error
from ..node import Node
from ..processes.notify import ServiceManager
from .config_warnings import warnings_about
from .logs import Console
from .terminal import Terminal
from .text import describe_changes

log = logging.getLogger("supervisord_lite")

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_DUPLICATE_WITHIN = 0.05  # seconds
# These stay ignored. Popen resets the first two in children anyway. With a handler for the other
# two, a background write to the terminal would retry for ever.
_LEFT_IGNORED = {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTIN, signal.SIGTTOU}
_MOST_DESCRIPTORS = 2**17


def run_in_foreground(config: Config, *, watch_code: bool) -> int:
    node = assemble(config, is_init=os.getpid() == 1)
    terminal = Terminal()
    _stop_ignoring_signals()
    if os.getpid() == 1:
        _fork_from_init()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))
    console = Console(as_json=config.settings.logs.format == "json")
    logging.basicConfig(level=logging.WARNING, handlers=[console], format="%(message)s")
    log.setLevel(logging.INFO)
    logging.getLogger("supervisord_lite.http").setLevel(logging.ERROR)
    uvloop.run(_supervise(node, terminal, watch_code))
    return 1 if node.failure else 0


async def _supervise(node: Node, terminal: Terminal, watch_code: bool) -> None:
    systemd, background = ServiceManager(), set[asyncio.Task[None]]()
    asked_to_stop_at = -math.inf

    def run_in_background(coroutine: Coroutine[Any, Any, None]) -> None:
        background.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(background.discard)

    def on_signal(number: int) -> None:
        nonlocal asked_to_stop_at
        if number == signal.SIGHUP and not terminal.has_just_closed:
            run_in_background(_reload(node))
        elif not node.should_stop.is_set():
            asked_to_stop_at = time.monotonic()
            node.should_stop.set()
        elif number != signal.SIGHUP and not _is_duplicate(time.monotonic() - asked_to_stop_at):
            run_in_background(node.stop_processes(now=True))

    run_in_background(terminal.watch())
    for number in _SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # children would inherit what is blocked
    await node.start(watch_code=watch_code)
    try:
        gc.freeze()  # or every full collection would traverse the objects of imported modules
        # Collect less often, so that a commit's many objects are freed before a collection sees
        # them.
        gc.set_threshold(20_000)
        _log_startup(node)
        systemd.tell("READY=1")
        run_in_background(systemd.feed_watchdog())
        await node.should_stop.wait()
        systemd.tell("STOPPING=1")
        if node.failure:
            log.error("stopping: %s", node.failure)
        else:
            log.info("stopping; signal again to stop at once")
    finally:
        await node.stop()
    log.info("stopped")


def _is_duplicate(seconds_after_the_first: float) -> bool:
    """Whether a second signal may be only a copy of the first.

    A signal that is sent to every process arrives twice, if an init or a wrapper also forwards it.
    """
    may_be_wrapped = os.getppid() == 1 or os.getsid(0) != os.getpid()
    return may_be_wrapped and seconds_after_the_first < _DUPLICATE_WITHIN


async def _reload(node: Node) -> None:
    try:
        log.info("reloaded: %s", describe_changes(await node.reload()))
    except Error as error:
        log.error("the reload failed: %s", error.message)


def _log_startup(node: Node) -> None:
    log.info("supervising %s (pid %d)", ", ".join(node.config.services) or "nothing", os.getpid())
    if node.url:
        log.info("listening on %s", node.url)
    if node.token and node.config.settings.token is True and node.url:
        log.info("the token is in %s", node.folder.token)
    for warning in warnings_about(node.config):
        log.warning("%s", warning)
    program = os.environ.get("SUPERVISORD_LITE_LAUNCHER") or os.path.basename(sys.argv[0])  # noqa: PTH119
    worker = next(iter(node.config.workers), None)
    command = ["send", worker, "s1", "{}"] if worker else ["status"]
    file = str(node.config.path)
    with contextlib.suppress(FileNotFoundError):  # the current folder was deleted
        file = os.path.relpath(file)
    if node.url and (os.isatty(1) or not node.token):
        log.info("dashboard: %s", node.sign_in_link())
    elif node.url:  # log no link, since anyone who reads the log could sign in with it
        log.info("for a link to the dashboard: %s", shlex.join([program, "dashboard", "-c", file]))
    log.info("try: %s", shlex.join([program, *command, "-c", file]))


def _stop_ignoring_signals() -> None:
    """Replaces each ignored signal's disposition with a handler that does nothing.

    Children would inherit an ignored signal, such as QUIT after a shell's `&`, but not a handler.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the kernel would discard exit statuses
    for number in set(signal.Signals) - _LEFT_IGNORED:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def _fork_from_init() -> None:
    """Forks, and returns in the child, which goes on as the supervisor.

    The parent stays as PID 1, which inherits every orphan. It reaps them, and forwards signals.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_SIGNALS, signal.SIGCHLD})
    if not (child := os.fork()):
        os.setpgid(0, 0)  # or Ctrl-C would reach the child twice: directly, and through the parent
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        return
    while True:
        if (number := signal.sigwait({*_SIGNALS, signal.SIGCHLD})) != signal.SIGCHLD:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)
