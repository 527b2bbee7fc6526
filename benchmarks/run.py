"""Runs benchmarks and prints each figure as a row of a Markdown table."""

import gc
import importlib
import json
import os
import re
import resource
import subprocess
import time
import traceback
from pathlib import Path

import click
import pytest
from figures import BENCHMARKS

HERE = Path(__file__).parent
# The other rows compare us with ourselves.
PEERS = re.compile("Redis|LitServe|DBOS|Restate|huey|supervisor")


def number(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(figure):
    advantage, target = figure.advantage, figure.target
    verdict = (
        "" if target is None else f"{target:.3g}x, {'met' if advantage >= target else 'missed'}"
    )
    cells = [figure.work, figure.unit, number(figure.ours), figure.peer, number(figure.theirs)]
    return f"| {' | '.join([*cells, f'{number(advantage)}x' if advantage else '', verdict])} |"


@click.command()
@click.argument("names", nargs=-1)
@click.option("--list", "list_them", is_flag=True, help="List the benchmarks.")
@click.option("--plot", type=click.Path(), help="Draw the ratios into this SVG file.")
def main(names, list_them, plot):
    """Runs the benchmarks or suites with these NAMES, in that order, or else all."""
    for suite in sorted((HERE / "suites").glob("*.py")):
        importlib.import_module(f"suites.{suite.stem}")
    suites = {name: f.__module__.removeprefix("suites.") for name, f in BENCHMARKS.items()}
    if unknown := set(names) - {*suites, *suites.values()}:
        raise click.UsageError(f"there is no benchmark {unknown.pop()!r}; see --list")
    if list_them:
        return print("\n".join(f"{suite}: {name}" for name, suite in suites.items()))
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    print("| work | unit | supervisord-lite | beside | theirs | advantage | target |")
    print("| --- " * 7 + "|")
    figures, failed = [], []
    chosen = [name for given in names for name, suite in suites.items() if given in (name, suite)]
    for name in dict.fromkeys(chosen or BENCHMARKS):
        # Or one full collection, of all that is loaded here, would add half a second to some row.
        gc.collect()
        gc.freeze()
        began = time.monotonic()
        try:
            for figure in BENCHMARKS[name]():
                print(row(figure), flush=True)
                figures.append(figure)
        except Exception, pytest.fail.Exception:  # the rest of a long run is still worth having
            traceback.print_exc()
            failed.append(name)
        click.echo(f"{name} took {time.monotonic() - began:.0f} s", err=True)
    if plot:
        bars = [(f"{f.work} ({f.peer})", f.advantage) for f in figures if PEERS.search(f.peer)]
        command = [Path(os.environ["PEERS_VENV"]) / "bin" / "python", HERE / "plot.py", plot]
        subprocess.run(command, input=json.dumps(bars), text=True, check=True)
    if failed:
        raise click.ClickException(f"these failed: {', '.join(failed)}")
    return None


if __name__ == "__main__":
    main()
