"""`check`: what can be learned of a configuration without running it."""

import contextlib
import multiprocessing
import os
import shutil
import signal
from multiprocessing.connection import Connection, wait

import click

from supervisord_lite.runtime import loading
from supervisord_lite.runtime.attempt import describe
from supervisord_lite.runtime.wire import Setup

from ..config import Config, Worker
from ..core.errors import ConfigError
from ..processes.worker_service import setup_of


def check_everything(config: Config) -> None:
    for name, worker in config.workers.items():
        if worker.processes and (problem := _import_problem(config, worker)):
            problem = f"can't load {worker.handler} from {config.directory}: {problem}"
            raise ConfigError(f"{config.path}: worker.{name}.handler: {problem}")
    for name, program in config.programs.items():
        executable = program.command[0]
        if "/" in executable:
            executable = str(config.resolve(program.directory) / executable)
        if not shutil.which(executable, path=program.env.get("PATH")):
            # Not an error: a program that it depends on may build it.
            click.echo(f"warning: program.{name}.command: can't find {executable!r}", err=True)
    click.echo(f"{config.path}: ok")


def _import_problem(config: Config, worker: Worker) -> str | None:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_try_import, args=(setup_of(config, worker, {}), theirs))
    child.start()
    try:
        if not wait([ours, child.sentinel], worker.start_timeout):
            return "it takes longer than start_timeout"
        return ours.recv() if ours.poll() else "the process died while importing it"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid or 0, signal.SIGKILL)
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
