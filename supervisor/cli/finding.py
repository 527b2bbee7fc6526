"""The commands that list sessions and runs, and the one that deletes sessions."""

import asyncio
import json
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from datetime import datetime
from pathlib import Path

import click
from rich import progress
from rich.console import Console

from ..api.client import AsyncClient
from ..api.finding import Row
from ..core.errors import NotFound
from . import run_views
from .client_calls import with_client
from .text import say

_DELETED_AT_ONCE = 50


def list_sessions(config: Path, worker: str, prefix: str, limit: int, as_json: bool) -> None:
    rows = _first(config, worker, lambda client: client.sessions(worker, prefix), limit)
    click.echo(json.dumps(rows) if as_json else run_views.sessions_table(rows))


def list_runs(
    config: Path,
    worker: str | None,
    status: str | None,
    since: datetime | None,
    limit: int,
    as_json: bool,
) -> None:
    rows = _first(config, worker, lambda client: client.runs(worker, status, since), limit)
    click.echo(json.dumps(rows) if as_json else run_views.runs_table(rows))


def delete(config: Path, worker: str, session: str | None, prefix: str | None) -> int:
    """Deletes `session`, or else all sessions with the prefix. Returns how many were deleted."""
    columns = progress.SpinnerColumn(), "deleted {task.completed:,} sessions"
    bar = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
    task, semaphore = bar.add_task(""), asyncio.Semaphore(_DELETED_AT_ONCE)

    async def delete_one(client: AsyncClient, name: str) -> None:
        try:
            with suppress(NotFound):  # the session was removed after it was listed
                await client.session(worker, name).delete()
                bar.advance(task)
        finally:
            semaphore.release()

    async def delete_all(client: AsyncClient) -> int:
        if session is not None:
            await client.session(worker, session).delete()
            return 1
        try:
            async with asyncio.TaskGroup() as deletions:
                async for row in client.sessions(worker, prefix or ""):
                    await semaphore.acquire()
                    deletions.create_task(delete_one(client, row["session"]))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return int(bar.tasks[0].completed)

    with bar:
        return with_client(config, delete_all, worker)


def _first(
    config: Path, worker: str | None, find: Callable[[AsyncClient], AsyncGenerator[Row]], limit: int
) -> list[Row]:
    async def take(client: AsyncClient) -> list[Row]:
        rows: list[Row] = []
        async with aclosing(find(client)) as found:
            async for row in found:
                if limit and len(rows) == limit:
                    say(f"these are the first {limit:,}; --limit shows more")
                    break
                rows.append(row)
        return rows

    return with_client(config, take, worker)
