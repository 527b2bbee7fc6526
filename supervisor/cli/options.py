"""The options and arguments that several commands have."""

import os
from collections.abc import Callable
from pathlib import Path

import click

from ..config import DEFAULT_FILE, load
from ..core.errors import Error


def names_in(*sections: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
        try:
            config = load(ctx.params.get("config") or _default_config())
        except Error:
            return []
        return [n for section in sections for n in getattr(config, section) if n.startswith(typed)]

    return complete


def _default_config() -> Path:
    """Returns the file from a -c before the command's name, the environment, or the default."""
    ctx = click.get_current_context(silent=True)
    earlier = ctx and ctx.parent and ctx.parent.params["config"]
    return Path(earlier or os.environ.get("SUPERVISORD_LITE_CONFIG") or DEFAULT_FILE)


config_option = click.option(
    "-c",
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    default=_default_config,
    help="The configuration. Default: $SUPERVISORD_LITE_CONFIG, or ./supervisord-lite.toml.",
)
any_name = names_in("workers", "programs", "groups")
names_argument = click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=any_name
)
worker_argument = click.argument("worker", shell_complete=names_in("workers"))
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
now_option = click.option("--now", is_flag=True, help="Kill at once; runs are retried elsewhere.")
text_option = click.option("--text", is_flag=True, help="Print the tokens alone, run together.")
