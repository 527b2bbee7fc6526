"""The long run, as bin/chaos starts it."""

import random
import shutil
import sys
import tempfile
from pathlib import Path

import click

from .trial import run_trial


@click.command()
@click.option("--cluster", is_flag=True, help="Three nodes on PostgreSQL, not one on SQLite.")
@click.option("--faults", type=click.IntRange(10), help="[default: 10000; 1000 with --cluster]")
@click.option("--seed", type=int, help="Fixes the order of the faults.  [default: a random one]")
def main(cluster, faults, seed):
    """Checks the promises under faults. Status 1 if one is broken or if resources grow."""
    count = faults or (1000 if cluster else 10_000)
    seed = random.randrange(10**6) if seed is None else seed
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    click.echo(f"seed {seed}; logs are in {folder}, which is kept if the run fails")

    def show_progress(landed):
        if landed % (count // 10) == 0:
            click.echo(f"{landed:,} of {count:,} faults", err=True)

    report = run_trial(folder, count, seed=seed, cluster=cluster, on_fault=show_progress)
    click.echo(report)
    if not report.passed:
        sys.exit(1)
    shutil.rmtree(folder)


main(prog_name="bin/chaos")
