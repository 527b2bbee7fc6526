"""Carries out the session and run commands, with the Python client on the node's Unix socket."""

import asyncio
import contextlib
import shlex
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from msgspec import json

from supervisord_lite.runtime.events import DONE, FAILED, RESERVED, TOKEN
from supervisord_lite.runtime.kernel import socket_address

from ..api.address import Address, LoggedEvent, Pages, Recipient
from ..api.client import AsyncClient
from ..config import DEFAULT_FILE
from ..core.errors import Error, NotFound, Unavailable
from .remote import ANSWER_TIMEOUT, call, connect, no_answer
from .text import printable, say
from .values import value_in
lazy from .tables import waited_for

type Printer = Callable[[list[LoggedEvent]], None]

SILENCE = 1.0  # seconds with no event, after which `send` checks that the worker is running


def printer(as_json: bool, text: bool) -> Printer:
    def show(page: list[LoggedEvent]) -> None:
        if as_json:
            out = json.Encoder().encode_lines(page).decode()
        elif not text:
            data = json.Encoder().encode_lines([event.data for event in page]).decode().split("\n")
            out = "".join(f"{e.id} {e.name} {line}\n" for e, line in zip(page, data, strict=False))
        elif page[0].name == TOKEN:
            out = "".join(
                e.data if type(e.data) is str else json.encode(e.data).decode() for e in page
            )
        else:
            out = "\n" if page[0].terminal else ""
            for event in page if page[0].name in RESERVED - {DONE} else ():
                say(f"[{event.name}] {json.encode(event.data).decode()}")
        sys.stdout.buffer.write((printable(out) if sys.stdout.isatty() else out).encode())
        sys.stdout.buffer.flush()

    return show


def send(
    config: Path, worker: str, session: str | None, body: bytes, show: Printer, **options: Any
) -> int:
    """Sends a message, as a job if `session` is None, and prints its events.

    Returns the exit status.
    """
    message, run = value_in(body), None

    def explain(fate: str) -> None:
        explain_silence(config, worker, f"the message {fate}")
        with contextlib.suppress(Error):
            if session and (why := _why_held_up(config, worker, session, run)):
                say(f"the message {fate}: {why}")

    async def converse(client: AsyncClient) -> LoggedEvent:
        nonlocal run
        later = asyncio.get_running_loop().call_later
        silence = later(SILENCE, explain, "waits for room in the mailbox")
        run = await _recipient(client, worker, session).send(message, **options)
        silence.cancel()
        silence = later(SILENCE, explain, "is queued")
        async for page in client.run(run).event_pages():
            silence.cancel()
            show(page)
        return page[-1]

    try:
        end = with_client(config, converse, worker)
    except KeyboardInterrupt:
        if run:
            words = ("cancel", worker, session, "--run") if session else ("runs", "cancel")
            how = _command(config, *words, run)
            say(f"\nthe run goes on; {how} cancels it")
        raise
    if end.name == FAILED and end.data["reason"] == "max_restarts":
        say(f"{_command(config, 'runs', 'show', end.run)} shows the traceback")
    return 0 if end.name == DONE else 1


def send_later(config: Path, worker: str, session: str | None, body: bytes, **options: Any) -> str:
    message = value_in(body)
    return with_client(
        config, lambda client: _recipient(client, worker, session).send(message, **options), worker
    )


def signal(config: Path, worker: str, session: str, name: str, body: bytes, run: str | None) -> str:
    value = value_in(body)

    async def send_signal(client: AsyncClient) -> str:
        signalled = await client.session(worker, session).signal(name, value, run=run)
        await _note_other_waits(client, signalled, name)
        return signalled

    return with_client(config, send_signal, worker)


def events(
    config: Path, worker: str, session: str, show: Printer, first: int | None, **which: Any
) -> None:
    after = None if first is None else first - 1
    _with_session(
        config, worker, session, lambda to: _show_all(to.event_pages(after, **which), show)
    )


def cancel(config: Path, worker: str, session: str, run: str | None) -> bool:
    return _with_session(config, worker, session, lambda to: to.cancel(run))


def run_events(config: Path, run: str, show: Printer, first: int | None) -> None:
    after = None if first is None else first - 1
    with_client(config, lambda client: _show_all(client.run(run).event_pages(after), show))


def cancel_run(config: Path, run: str) -> bool:
    return with_client(config, lambda client: client.run(run).cancel())


def signal_run(config: Path, run: str, name: str, body: bytes) -> None:
    value = value_in(body)

    async def send_signal(client: AsyncClient) -> None:
        await client.run(run).signal(name, value)
        await _note_other_waits(client, run, name)

    with_client(config, send_signal)


async def _note_other_waits(client: AsyncClient, run: str, name: str) -> None:
    """A signal may come before its wait, so one with a mistaken name would pass in silence."""
    with contextlib.suppress(Error):  # the signal is stored, so the command has not failed
        waits = [one for one in (await client.run(run).info())["steps"] if one["kind"] == "signal"]
        awaited = [repr(one["name"]) for one in waits if one["status"] == "waiting"]
        if awaited and name not in {one["name"] for one in waits}:
            say(f"note: the run is waiting for {', '.join(awaited[:5])}, and not yet for {name!r}")


def explain_silence(config: Path, worker: str, what: str) -> None:
    """Prints why there is no output yet, if the reason is that the worker is not running."""
    with contextlib.suppress(Error):
        if why := _why_not_running(config, worker):
            say(f"{what}: {why}")


async def _show_all(pages: Pages, show: Printer) -> None:
    async for page in pages:
        show(page)


def _why_not_running(config: Path, worker: str) -> str | None:
    rows = call(config, "status", timeout=ANSWER_TIMEOUT, name=worker)
    if not rows or rows[0]["state"] == "running":
        return None
    if rows[0]["state"] in ("stopping", "stopped"):
        return f"{worker} is stopped; {_command(config, 'start', worker)} starts it"
    notes = (row.get("note") for row in rows if row["kind"] != "schedule")
    why = next(filter(None, notes), "it is loading")
    return f"{worker} is not ready, as {why}; see {_command(config, 'status')}"


def _why_held_up(config: Path, worker: str, session: str, run: str | None) -> str | None:
    found = call(config, "show_session", timeout=ANSWER_TIMEOUT, worker=worker, session=session)
    if found["waiting_for"] and found["run"] != run:
        return (
            f"run {found['run']} is ahead of it, and waits for {waited_for(found['waiting_for'])}"
        )
    return None


def _command(config: Path, *words: str) -> str:
    """Formats a command to suggest to the user, quoted so that it can be pasted into a shell."""
    file = () if config == Path(DEFAULT_FILE) else ("-c", str(config))
    return f"`{shlex.join(['supervisord-lite', *words, *file])}`"


def _with_session[T](
    config: Path, worker: str, session: str, use: Callable[[Address], Awaitable[T]]
) -> T:
    return with_client(config, lambda client: use(client.session(worker, session)), worker)


def _recipient(client: AsyncClient, worker: str, session: str | None) -> Recipient[Any]:
    return client.worker(worker) if session is None else client.session(worker, session)


def with_client[T](
    config: Path, use: Callable[[AsyncClient], Awaitable[T]], worker: str | None = None
) -> T:
    connection, folder = connect(config, wait_for_start=True)
    connection.close()
    if not folder.http_socket.exists():
        if worker is None:
            raise NotFound("unknown_run", "there are no workers, and so no runs")
        raise NotFound("unknown_worker", f"no worker is named {worker!r}; there are none")

    async def talk(address: str) -> T:
        async with AsyncClient("http://localhost", unix_socket=address) as client:
            return await use(client)

    with socket_address(folder.http_socket) as address:
        try:
            return asyncio.run(talk(address))
        except Unavailable as error:  # the client's message would name a placeholder URL
            raise no_answer(folder) if error.reason == "unreachable" else error from None
