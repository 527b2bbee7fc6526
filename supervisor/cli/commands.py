"""The commands that act on the node and its processes. Lazy imports let `status` start fast."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from supervisord_lite.runtime.standard_streams import open_missing_streams

from ..config import load
from ..core.errors import Error
from .options import (
    any_name,
    config_option,
    json_option,
    names_argument,
    now_option,
)
from .remote import ANSWER_TIMEOUT, call
from .text import describe_changes, printable
lazy from ..config.parsers import stop_signal
lazy from ..importing import convert
lazy from . import run_views, views
lazy from .checking import check_everything
lazy from .foreground import run_in_foreground
lazy from .tailing import log_files, tail

_STATUS_OF_REASON = {"bad_config": 2, "bad_json": 2, "no_supervisor": 3}
_INSTEAD_OF = {  # supervisorctl's commands
    "tail": "use `logs NAME` for output, or `events WORKER SESSION` for a stream; -f follows",
    "reread": "use `check`",
    "update": "use `reload`",
    "shutdown": "send TERM to the supervisor, whose pid is the first in `status`",
}


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in _INSTEAD_OF and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}; {_INSTEAD_OF[args[0]]}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            click.echo(f"error: {printable(error.message)}", err=True)
            sys.exit(_STATUS_OF_REASON.get(error.reason, 1))
        except KeyboardInterrupt:
            sys.exit(130)  # Ctrl-C is the usual way to end `logs -f`, so skip click's "Aborted!"


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@config_option
@click.version_option(package_name="supervisord-lite")
@click.pass_context
def main(ctx: click.Context, config: Path) -> None:
    """Supervised workers and programs, with streams that survive any kill.

    The default command is `run`. A supervisord-lite.toml for `def reply(ctx, message)` in chat.py:

    \b
        [worker.chat]
        handler = "chat:reply"

    \b
    Exit status: 0 success, 1 failure, 2 bad configuration or usage, 3 no supervisor runs.
    Completion: eval "$(_SUPERVISORD_LITE_COMPLETE=bash_source supervisord-lite)"
    (or zsh_source, fish_source).
    """
    open_missing_streams()
    if ctx.invoked_subcommand is None:
        ctx.invoke(run, config=config)


@main.command()
@click.option("--reload", is_flag=True, help="Restart workers whose code changes. For development.")
@config_option
def run(reload: bool, config: Path) -> None:
    """Run in the foreground.

    TERM or INT stops gracefully, and a second signal stops at once. HUP reloads.
    """
    sys.exit(run_in_foreground(load(config), watch_code=reload))


@main.command()
@config_option
def check(config: Path) -> None:
    """Validate the configuration, and import each handler."""
    check_everything(load(config))


@main.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@config_option
def import_file(file: Path, config: Path) -> None:
    """Print the TOML for a supervisord.conf or a Procfile.

    What can't be carried over is listed in comments at the end, and on standard error.
    """
    draft = convert(file)
    click.echo(draft.text().encode(errors="replace"), nl=False)  # UTF-8, in any locale
    for note in () if sys.stdout.isatty() else draft.notes:
        click.echo(f"note: {note}", err=True)


@main.command()
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=any_name)
@json_option
@click.option("--watch", is_flag=True, help="Refresh every second until Ctrl-C.")
@config_option
def status(names: tuple[str, ...], as_json: bool, watch: bool, config: Path) -> None:
    """Show the tree of processes and sessions.

    With NAME, also show its recent exits and its resource history. The exit status is 1 if anything
    has failed.
    """

    def fetch() -> Any:
        return call(config, "status", timeout=ANSWER_TIMEOUT, name=names, history=bool(names))

    if watch:
        return views.watch(fetch, as_json)
    views.show_status(rows := fetch(), as_json)
    sys.exit(any(row["state"] == "failed" for row in rows))


@main.command()
@names_argument
@config_option
def start(names: tuple[str, ...], config: Path) -> None:
    """Start workers, programs and groups, or `all`.

    It also starts what they depend on, and waits until they are ready.
    """
    call(config, "start", name=names)
    _report(names, "started")


@main.command()
@names_argument
@now_option
@config_option
def stop(names: tuple[str, ...], now: bool, config: Path) -> None:
    """Stop workers, programs and groups, or `all`.

    Messages to a stopped worker stay queued until it starts again.
    """
    call(config, "stop", name=names, now=now)
    _report(names, "stopped")


@main.command()
@names_argument
@now_option
@config_option
def restart(names: tuple[str, ...], now: bool, config: Path) -> None:
    """Replace processes one by one, with the code on disk.

    A worker's old processes finish their runs, and go on serving if the new code fails to load.
    For a change to the configuration, use `reload`.
    """
    call(config, "restart", name=names, now=now)
    _report(names, "restarted")


@main.command("signal")
@names_argument
@click.argument("signal", metavar="SIG")
@config_option
def send_signal(names: tuple[str, ...], signal: str, config: Path) -> None:
    """Send a signal, such as HUP, to the processes of each NAME.

    To end a run's wait, use `sessions signal`.
    """
    try:
        number = stop_signal(signal)
    except ValueError as error:
        raise click.UsageError(f"{error}. It comes last, as in `signal web HUP`") from None
    counts = call(config, "signal", name=names, number=number)
    for name, count in counts.items():
        click.echo(f"{name}: sent {number.name}" if count else f"{name}: not running")
    # A group, or `all`, may well have members that are stopped.
    if not any(counts.values()) or any(counts.get(name) == 0 for name in names):
        sys.exit(1)


@main.command()
@config_option
def reload(config: Path) -> None:
    """Apply what has changed in the configuration. A bad file changes nothing."""
    click.echo(describe_changes(call(config, "reload")))


@main.command()
@names_argument
@click.option("-f", "--follow", is_flag=True, help="Go on printing what is added.")
@click.option("-n", "--lines", type=click.IntRange(0), default=200, show_default=True)
@config_option
def logs(names: tuple[str, ...], follow: bool, lines: int, config: Path) -> None:
    """Print the last output of workers, programs and groups.

    For the traceback of a run, use `runs show RUN`. For a handler that can't load, use
    `status NAME`.
    """
    tail(log_files(config, names), lines, follow)


@main.command()
@names_argument
@json_option
@config_option
def stack(names: tuple[str, ...], as_json: bool, config: Path) -> None:
    """Print where each thread and task of a worker is now.

    Each stack shows the session and the run that it is serving. The handler is not disturbed.
    """
    processes = call(config, "stack", name=names)
    click.echo(json.dumps(processes) if as_json else run_views.stacks_text(processes))
    sys.exit(not (processes and all(process["stacks"] for process in processes)))


@main.command()
@config_option
def dashboard(config: Path) -> None:
    """Print a link that signs in to the dashboard. It works for 15 minutes."""
    click.echo(call(config, "dashboard"))


def _report(names: tuple[str, ...], what: str) -> None:
    for name in dict.fromkeys(names):
        click.echo(f"{name}: {what}")
