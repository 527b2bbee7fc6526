"""The `check` command: validates a configuration and imports its handlers, but runs nothing."""

import asyncio
import contextlib
import os
import sys
from multiprocessing import Pipe
from pathlib import Path

import click

from supervisord_lite.runtime import wire, worker

from ..config import Config, Worker
from ..core.errors import ConfigError
from ..processes.lineage import Lineage
from ..processes.waiting import process_end
from ..workers.forkserver import Forkservers
from ..workers.service import setup_of
from .config_warnings import warnings_about
from .text import printable

_MISTAKES = ("ModuleNotFoundError", "ImportError", "SyntaxError", "AttributeError", "TypeError")


def check_everything(config: Config) -> None:
    for name, problem in asyncio.run(_import_problems(config)).items():
        worker = config.workers[name]
        is_a_mistake = problem.startswith(_MISTAKES)
        problem = f"can't load {worker.handler} from {config.directory}: {problem}"
        if is_a_mistake or not worker.depends_on:
            raise ConfigError(f"{config.path}: worker.{name}.handler: {problem}")
        _warn(f"worker.{name}.handler: {problem}; it may need its depends_on to be running")
    for warning in warnings_about(config):
        _warn(warning)
    click.echo(f"{config.path}: ok")


def _warn(text: str) -> None:
    click.echo(printable(f"warning: {text}"), err=True)


async def _import_problems(config: Config) -> dict[str, str]:
    """Imports each handler in the same kind of process as `run` uses, and returns the errors."""
    lineage = Lineage(f"check {os.getpid()}", Path(os.devnull), leased=False)
    with contextlib.closing(lineage), contextlib.closing(Forkservers(lineage)) as servers:
        return {
            name: problem
            for name, one in config.workers.items()
            if one.processes
            if (problem := await _try_import(config, name, one, lineage, servers))
        }


async def _try_import(
    config: Config, name: str, one: Worker, lineage: Lineage, servers: Forkservers
) -> str | None:
    (reports, their_reports), (their_lifeline, lifeline) = Pipe(False), Pipe(False)
    with reports, lifeline:
        with their_reports, their_lifeline:
            fds = their_reports.fileno(), sys.stderr.fileno(), their_lifeline.fileno()
            forked = await servers.for_env(one.env).fork(fds)
        lineage.enter(tag := lineage.new_tag(worker=True), forked.pid)
        try:
            await forked.call(worker.check, setup_of(config, name, one, 0), tag)
            await asyncio.wait_for(process_end(forked.pid), one.start_timeout)
        except TimeoutError:
            return "the import takes longer than start_timeout"
        finally:
            await lineage.kill_family(tag)
            await forked.reap()
        if not (reports.poll() and (report := os.read(reports.fileno(), 2**16))):
            return "the process died while importing it"
    frame = wire.decode(report)
    return frame.summary if isinstance(frame, wire.LoadFailed) else None
