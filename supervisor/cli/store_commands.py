"""The commands that back the store up, restore it and move it, and their help."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
lazy from rich import progress as bars
lazy from rich.console import Console, RenderableType

from ..config import load
from ..core.units import show_duration, show_size
from .options import config_option
from .remote import call
from .text import printable
lazy from .. import moving
lazy from ..config import parsers
lazy from ..config.environments import withheld_since


def _file(ctx: click.Context, _: click.Parameter, text: str) -> Path:
    if "://" in text:  # the error does not quote the URL, since it may hold a password
        raise click.BadParameter("give the name of a file, not a URL")
    if text in ("", "-"):
        raise click.BadParameter("give the name of a file; a backup can't go through a pipe")
    return Path(text)


_file_argument = click.argument("file", type=click.Path(readable=False), callback=_file)


@click.group()
@config_option
def store(config: Path) -> None:
    """Back up, restore or move the stored sessions."""


@store.command()
@_file_argument
@click.option("--replace", is_flag=True, help="Replace FILE if it exists.")
@config_option
def backup(file: Path, replace: bool, config: Path) -> None:
    """Save the whole store in FILE. The node may be running.

    A backup of SQLite or of PostgreSQL can be restored into either.
    """

    def ask_node(draft: Path) -> None:
        call(config, "copy_store_file", draft=str(draft))

    with _showing_progress() as progress:
        outcome = moving.back_up(load(config), file, progress, ask_node, replace=replace)
    _report("backed up", outcome, f" ({show_size(file.stat().st_size)})")


@store.command()
@_file_argument
@click.option("--replace", is_flag=True, help="Restore even if the store has data.")
@config_option
def restore(file: Path, replace: bool, config: Path) -> None:
    """Put a backup in place of the store. Stop every node first.

    With --replace, a SQLite store is set aside, and the data in a PostgreSQL store is deleted.
    """
    with _showing_progress() as progress:
        outcome = moving.restore(load(config), file, progress, replace=replace)
    _report("restored", outcome)


@store.command()
@click.argument("url", required=False)
@config_option
def copy(url: str | None, config: Path) -> None:
    """Move the sessions from SQLite to PostgreSQL. Stop the node first.

    The node then starts on the copy. URL is supervisor.store if left out, which keeps its password
    out of `ps`. The copy goes into supervisor.schema, which must have no data. If this is
    interrupted, run it again.
    """
    loaded = load(config)
    if not (url := loaded.settings.store if url is None else url):
        raise click.UsageError("give a URL, or set supervisor.store")
    try:
        parsers.store(url)
    except ValueError:
        raise click.UsageError('URL must begin with "postgresql://"') from None
    with _showing_progress() as progress:
        outcome = moving.copy(loaded, url, progress)
    if outcome.sessions is None:
        click.echo(printable(f"the sessions are already in {outcome.place}"))
    else:
        _report("copied", outcome)
    if loaded.settings.store in (None, url):
        click.echo("the node will start on the copy")
    else:
        click.echo("supervisor.store is another URL; make sure that it leads to the copy")
    for name, variables in withheld_since(loaded, load(config, url)).items():
        click.echo(
            f"warning: {name} runs as another user, so it no longer gets {' or '.join(variables)}. "
            f'If it needs one, name it, as in env.{variables[0]} = "${{{variables[0]}}}"',
            err=True,
        )


def _report(verb: str, outcome: moving.Outcome, detail: str = "") -> None:
    count = f"{outcome.sessions:,} session{'s' * (outcome.sessions != 1)}"
    click.echo(printable(f"{verb} {count} to {outcome.place}{detail}"))
    if outcome.shift:
        gap = f"{show_duration(abs(outcome.shift))} {'ahead' if outcome.shift > 0 else 'behind'}"
        click.echo(f"the database's clock is {gap}, so the stored times were moved by as much")
    if outcome.old_store:
        click.echo(printable(f"the old store is kept as {outcome.old_store}"))


@contextmanager
def _showing_progress() -> Iterator[moving.Progress]:
    """Shows a progress bar on a terminal. Treats TERM as Ctrl-C, so partial files are deleted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    progress = moving.Progress()
    if not sys.stderr.isatty():
        yield progress
        return

    class Bar(bars.Progress):
        def get_renderables(self) -> Iterator[RenderableType]:
            # Set the fields directly, since `update` can't reset a total to None.
            for task in self.tasks:
                task.description, task.completed = progress.stage, progress.done
                task.total = max(progress.total, progress.done + 1) if progress.total else None
            yield from super().get_renderables()

    columns = "{task.description}", bars.BarColumn(), bars.TaskProgressColumn()
    bar = Bar(*columns, bars.TimeElapsedColumn(), console=Console(stderr=True), transient=True)
    bar.add_task("")
    with bar:
        yield progress
