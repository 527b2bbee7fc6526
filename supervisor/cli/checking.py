"""`check`: what can be learned of a configuration without running it."""

import contextlib
import multiprocessing
import os
import shutil
import signal
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait

import click

from supervisord_lite.runtime import loading
from supervisord_lite.runtime.attempt import describe
from supervisord_lite.runtime.wire import Setup

from ..config import Config, Program, Worker
from ..core.errors import ConfigError
from ..processes.program import find_user
from ..workers.service import setup_of
from .text import printable

_SHELL_WORDS = {"&&", "||", "|", ">", ">>", "<", "&", "2>&1"}
_LONGEST_WAIT = 86400  # poll() takes 24 days at most


def check_everything(config: Config) -> None:
    for name, worker in config.workers.items():
        if worker.processes and (problem := _import_problem(config, worker)):
            problem = f"can't load {worker.handler} from {config.directory}: {problem}"
            raise ConfigError(f"{config.path}: worker.{name}.handler: {problem}")
    for name, program in config.programs.items():
        for doubt in _doubts(config, program):
            click.echo(printable(f"warning: program.{name}.{doubt}"), err=True)
    click.echo(f"{config.path}: ok")


def _doubts(config: Config, program: Program) -> Iterator[str]:
    """Not errors: a program that it depends on may provide what is missing."""
    directory, executable = config.resolve(program.directory), program.command[0]
    if not os.path.isdir(directory):  # noqa: PTH112 (Path raises for a name that is too long)
        yield f"directory: there is no folder {directory}"
    if "/" in executable:
        executable = str(directory / executable)
    if not shutil.which(executable, path=program.env.get("PATH")):
        yield f"command: can't find {executable!r}"
    if operator := next((word for word in program.command if word in _SHELL_WORDS), None):
        yield f"command: there is no shell, so {operator!r} is an argument; write sh -c '...'"
    try:
        if program.user:
            find_user(program.user)
    except OSError as error:
        yield f"user: {error}"


def _import_problem(config: Config, worker: Worker) -> str | None:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_try_import, args=(setup_of(config, worker, {}), theirs))
    child.start()
    try:
        if not wait([ours, child.sentinel], min(worker.start_timeout or 0, _LONGEST_WAIT)):
            return "it takes longer than start_timeout"
        return ours.recv() if ours.poll() else "the process died while importing it"
    finally:
        assert child.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()
        child.join()


def _try_import(setup: Setup, report: Connection) -> None:
    os.setsid()
    try:
        loading.find(setup)
    except BaseException as error:
        report.send(describe(error)[0])
    else:
        report.send(None)
