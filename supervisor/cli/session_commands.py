"""The commands that act on sessions and runs, and their help."""

import contextlib
import json
import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from ..core.lifecycles import LISTED_STATUSES
from ..core.sending import IF_BUSY
from ..core.units import duration, moment, moment_or_age
from .options import config_option, json_option, names_in, text_option, worker_argument
from .remote import ANSWER_TIMEOUT, call
lazy from . import client_calls, finding, mapping, run_views, views

_priority_option = click.option(
    "--priority", type=int, metavar="N", help="Higher goes first. Default: 0."
)
_traceparent_option = click.option(
    "--traceparent", envvar="TRACEPARENT", metavar="TEXT", help="Default: $TRACEPARENT."
)
_from_option = click.option(
    "--from", "first", type=click.IntRange(0), metavar="ID", help="Start with this id."
)
_prefix_option = click.option("--prefix", metavar="TEXT", help="Only names with this prefix.")
_limit_option = click.option(
    "--limit", type=click.IntRange(0), default=100, show_default=True, help="0 is for all."
)


def _time_or_age(text: str) -> datetime:
    return moment_or_age(text, datetime.now(UTC))


# So that a message like -1 is not taken for an option.
@click.command(context_settings={"ignore_unknown_options": True})
@worker_argument
@click.argument("session", metavar="SESSION|--job", required=False)
@click.argument("message", metavar="[JSON]", required=False)
@click.option("--job", is_flag=True, help="Send it as a job, in place of naming a session.")
@_priority_option
@click.option("--if-busy", type=click.Choice(IF_BUSY), help="If the session has open runs.")
@click.option("--delay", type=duration, metavar="DURATION", help="Deliver after a delay, like 4h.")
@click.option("--at", type=moment, metavar="TIME", help="Deliver at this RFC 3339 time.")
@_traceparent_option
@json_option
@text_option
@config_option
def send(
    worker: str,
    session: str | None,
    message: str | None,
    job: bool,
    as_json: bool,
    text: bool,
    config: Path,
    **options: Any,
) -> None:
    """Send a message and print the run's events.

    JSON is null if left out, and is read from standard input if it is "-". The exit status is 0
    only if the run ends as done. Ctrl-C does not cancel the run. With --delay or --at, it prints
    only the run's id.
    """
    if job and message is not None:
        raise click.UsageError("a job has no session; write `send WORKER --job JSON`")
    if job:
        session, message = None, session
    elif session is None or (message is None and _is_structured(session)):
        advice = "put a name, such as s1, before the JSON, or add --job"
        raise click.UsageError(f"SESSION is missing; {advice}")
    if options["delay"] is not None or options["at"] is not None:
        run = client_calls.send_later(config, worker, session, _body(message), **options)
        return click.echo(json.dumps({"run": run}) if as_json else run)
    show = client_calls.printer(as_json, text)
    sys.exit(client_calls.send(config, worker, session, _body(message), show, **options))


@click.command("map")
@worker_argument
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True), default="-")
@_priority_option
@click.option("--fresh", is_flag=True, help="Run every line, even after an interruption.")
@_traceparent_option
@config_option
def map_lines(worker: str, file: str, fresh: bool, config: Path, **options: Any) -> None:
    """Run a job for each line of JSON, and print the results.

    It reads FILE or standard input, and keeps the order. A failed job gives {"error": ...} and exit
    status 1. After an interruption, run it again: it prints all the results, and runs no finished
    line a second time.
    """
    sys.exit(mapping.run(config, worker, file, fresh=fresh, **options))


def _is_structured(argument: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(argument), dict | list)
    return False


def _body(argument: str | None) -> bytes:
    return sys.stdin.buffer.read() if argument == "-" else os.fsencode(argument or "")


@click.command()
@worker_argument
@click.argument("session")
@_from_option
@click.option("--run", metavar="RUN", help="Print only this run's events.")
@click.option("-f", "--follow", is_flag=True, help="Wait for more, even when the session is idle.")
@json_option
@text_option
@config_option
def events(
    worker: str, session: str, as_json: bool, text: bool, config: Path, **which: Any
) -> None:
    """Print a session's events, until it is idle."""
    client_calls.events(config, worker, session, client_calls.printer(as_json, text), **which)


@click.command()
@worker_argument
@click.argument("session")
@click.option("--run", metavar="RUN", help="Cancel this run, not the current one.")
@config_option
def cancel(worker: str, session: str, run: str | None, config: Path) -> None:
    """Cancel a session's current run."""
    click.echo(
        "cancelled" if client_calls.cancel(config, worker, session, run) else "nothing to cancel"
    )


@click.command("dead-letters")
@click.argument(
    "action",
    type=click.Choice(["list", "retry", "purge"]),
    default="list",
    metavar="[list|retry|purge [WORKER]]",
)
@click.argument("worker", required=False, metavar="", shell_complete=names_in("workers"))
@click.option("--run", metavar="RUN", help="Retry only this run.")
@click.option("--fresh", is_flag=True, help="Retry without the checkpoint and the steps.")
@json_option
@config_option
def dead_letters(
    action: str, worker: str | None, run: str | None, fresh: bool, as_json: bool, config: Path
) -> None:
    """List, retry or purge failed runs and refused messages.

    With no arguments it lists the dead letters of every worker. For one worker, write
    `dead-letters list WORKER`. A retry sends a failed run's message again, as a new run that starts
    from the last checkpoint.
    """
    if (run or fresh) and action != "retry":
        raise click.UsageError(f"{'--run' if run else '--fresh'} goes with retry")
    result = call(config, "dead_letters", action=action, worker=worker, run=run, fresh=fresh)
    if as_json:
        click.echo(json.dumps(result))
    else:
        views.show_dead_letters(action, result)


@click.group()
@config_option
def sessions(config: Path) -> None:
    """Find sessions, look at them and act on them."""


@sessions.command("list")
@worker_argument
@_prefix_option
@_limit_option
@json_option
@config_option
def list_sessions(worker: str, prefix: str | None, limit: int, as_json: bool, config: Path) -> None:
    """List a worker's sessions, by name."""
    finding.list_sessions(config, worker, prefix or "", limit, as_json)


@sessions.command("show")
@worker_argument
@click.argument("session")
@json_option
@config_option
def show_session(worker: str, session: str, as_json: bool, config: Path) -> None:
    """Show a session: its status, its state and its latest runs."""
    found = call(config, "show_session", timeout=ANSWER_TIMEOUT, worker=worker, session=session)
    click.echo(json.dumps(found) if as_json else run_views.session_text(found))


@sessions.command("delete")
@worker_argument
@click.argument("session", required=False)
@_prefix_option
@config_option
def delete_sessions(worker: str, session: str | None, prefix: str | None, config: Path) -> None:
    """Cancel a session's runs and erase it, or all those with a prefix."""
    if (session is None) == (prefix is None):
        raise click.UsageError("name either a SESSION or a --prefix")
    if prefix == "":  # probably an unset shell variable
        raise click.UsageError("--prefix is empty, which would erase all of the worker's sessions")
    count = finding.delete(config, worker, session, prefix)
    click.echo(f"deleted {count:,} session{'s' * (count != 1)}")


@sessions.command(context_settings={"ignore_unknown_options": True})
@worker_argument
@click.argument("session")
@click.argument("name")
@click.argument("value", metavar="[JSON]", required=False)
@click.option("--run", metavar="RUN", help="Signal this run, not the current one.")
@config_option
def signal(
    worker: str, session: str, name: str, value: str | None, run: str | None, config: Path
) -> None:
    """Give a value to a run that waits for NAME, now or later.

    JSON is null if left out, and is read from standard input if it is "-".
    """
    click.echo(
        f"signalled run {client_calls.signal(config, worker, session, name, _body(value), run)}"
    )


@click.group()
@config_option
def runs(config: Path) -> None:
    """Find runs, look at them and act on them."""


@runs.command("list")
@click.argument("worker", required=False, shell_complete=names_in("workers"))
@click.option("--status", type=click.Choice(LISTED_STATUSES))
@click.option("--since", type=_time_or_age, metavar="WHEN", help="A time, or an age like 2h.")
@_limit_option
@json_option
@config_option
def list_runs(worker: str | None, config: Path, **options: Any) -> None:
    """List the runs of one worker or of all, newest first."""
    finding.list_runs(config, worker, **options)


@runs.command("show")
@click.argument("run")
@click.option(
    "--from",
    "first",
    type=click.IntRange(0, 2**31 - 1),
    default=0,
    metavar="NUMBER",
    help="Start with this step.",
)
@json_option
@config_option
def show_run(run: str, first: int, as_json: bool, config: Path) -> None:
    """Show a run by its id: its message, attempts, steps, outcome, log and last traceback."""
    found = call(config, "show_run", timeout=ANSWER_TIMEOUT, run=run, steps_from=first)
    click.echo(json.dumps(found) if as_json else run_views.run_text(found))


@runs.command("events")
@click.argument("run")
@_from_option
@json_option
@text_option
@config_option
def run_events(run: str, first: int | None, as_json: bool, text: bool, config: Path) -> None:
    """Print a run's events, until it ends."""
    client_calls.run_events(config, run, client_calls.printer(as_json, text), first)


@runs.command("cancel")
@click.argument("run")
@config_option
def cancel_run(run: str, config: Path) -> None:
    """Cancel a run."""
    click.echo("cancelled" if client_calls.cancel_run(config, run) else "nothing to cancel")


@runs.command("signal", context_settings={"ignore_unknown_options": True})
@click.argument("run")
@click.argument("name")
@click.argument("value", metavar="[JSON]", required=False)
@config_option
def signal_run(run: str, name: str, value: str | None, config: Path) -> None:
    """Give a value to a run that waits for NAME, now or later."""
    client_calls.signal_run(config, run, name, _body(value))
    click.echo(f"signalled run {run}")


COMMANDS = (send, map_lines, events, cancel, dead_letters, sessions, runs)
