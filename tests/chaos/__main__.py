"""The long runs, as bin/chaos starts them."""

import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import pytest

from harness import ROOT

from .failovers import Failovers
from .faults import Faults
from .old_manual import EVERYTHING, run_old_tests
from .partitions import Partitions
from .power_cuts import PowerCuts
from .trial import run_trial
from .upgrades import Upgrade

# The sort of faults, and their usual number on SQLite and in a cluster.
_TRIALS = {
    "kills": (Faults, 10_000, 1000),
    "power-cuts": (PowerCuts, 200, 50),
    "partitions": (Partitions, None, 200),
    "failovers": (Failovers, None, 50),
    "upgrades": (Upgrade, 100, 50),
}
_UPGRADES = 10  # trials, as a store can be upgraded only once
_PROPERTIES = "parsers", "runtime/test_wire.py", "runtime/test_chat.py", "importing"


@click.command()
@click.argument("what", type=click.Choice([*_TRIALS, "old-manual", "parsers"]), default="kills")
@click.option("--cluster", is_flag=True, help="Three nodes on PostgreSQL, not one on SQLite.")
@click.option("--faults", type=click.IntRange(10), help="How many, in place of the usual number.")
@click.option("--seed", type=int, help="Fixes the order of the faults.  [default: a random one]")
@click.option("--sync", type=click.Choice(["disk", "os"]), default="disk", help="The nodes' key.")
def main(what, cluster, faults, seed, sync):
    """Checks the promises under faults. Status 1 if one is broken or if resources grow.

    \b
    kills       10,000 kills, freezes and reloads; 1,000 with --cluster. The default.
    power-cuts  200 cuts of a node's power; 50 of PostgreSQL's with --cluster. Needs root.
    partitions  200 times, nodes are cut off from PostgreSQL. Needs root.
    failovers   50 failovers to a synchronous standby.
    upgrades    10 upgrades from the first release, under load; also with --cluster.
    old-manual  The first release's manual, examples and tests, on today's code.
    parsers     Thousands of made-up inputs for each parser.
    """
    seed = random.randrange(10**6) if seed is None else seed
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    click.echo(f"seed {seed}; logs are in {folder}, which is kept if the run fails")
    try:
        if what == "old-manual":
            passed = not run_old_tests(folder, *EVERYTHING, f"--basetemp={folder / 'nodes'}")
        elif what == "parsers":
            passed = _try_the_parsers(folder, seed)
        else:
            passed = _run_trials(folder, what, cluster, faults, seed, sync)
    except pytest.skip.Exception as missing:
        shutil.rmtree(folder)
        raise click.ClickException(f"{what} {missing.msg}") from None
    if not passed:
        sys.exit(1)
    shutil.rmtree(folder)


def _run_trials(folder, what, cluster, count, seed, sync):
    sort, on_sqlite, in_a_cluster = _TRIALS[what]
    cluster = cluster or on_sqlite is None
    count = count or (in_a_cluster if cluster else on_sqlite)
    options = {"sort": sort, "cluster": cluster, "settings": {"sync": sync}}

    def show_progress(landed):
        if landed % (count // 10) == 0 and sort is not Upgrade:
            click.echo(f"{landed:,} of {count:,} faults", err=True)

    for number in range(_UPGRADES if sort is Upgrade else 1):
        (place := folder / f"trial{number}").mkdir()
        report = run_trial(place, count, seed=seed + number, on_fault=show_progress, **options)
        click.echo(report)
        if not report.passed:
            return False
    return True


def _try_the_parsers(folder, seed):
    options = ["--hypothesis-profile=long", f"--hypothesis-seed={seed}", "--timeout=3600"]
    command = sys.executable, "-m", "pytest", "-m", "hypothesis", f"--basetemp={folder}", *options
    return not subprocess.run([*command, *_PROPERTIES], cwd=ROOT / "tests", check=False).returncode


main(prog_name="bin/chaos")
