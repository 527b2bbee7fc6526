"""`send`, `events` and `cancel`: the Python client, over the socket in the state folder."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import httpx
from msgspec import json

from supervisord_lite.runtime.kernel import socket_address
from supervisord_lite.runtime.signals import DONE, RESERVED, TOKEN, Violation
from supervisord_lite.runtime.values import decode_json

from ..api.address import CODEC, Address, LoggedEvent, Pages
from ..api.client import AsyncClient
from ..core.errors import BadRequest, NotFound
from .remote import connect
from .text import printable

Printer = Callable[[list[LoggedEvent]], None]
T = TypeVar("T")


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
                print(
                    printable(f"[{event.name}] {json.encode(event.data).decode()}"), file=sys.stderr
                )
        sys.stdout.buffer.write((printable(out) if sys.stdout.isatty() else out).encode())
        sys.stdout.buffer.flush()

    return show


def send(config: Path, worker: str, session: str, body: bytes, show: Printer) -> int:
    try:
        message = decode_json(CODEC.message_from(body))
    except Violation as error:
        raise BadRequest("bad_json", f"{error}; a string needs its own quotes: '\"hi\"'") from None
    last = _at(config, worker, session, lambda to: _show_all(to.stream_pages(message), show))
    return 0 if last and last.name == DONE else 1


def events(
    config: Path, worker: str, session: str, show: Printer, first: int | None, **which: Any
) -> None:
    after = None if first is None else first - 1
    _at(config, worker, session, lambda to: _show_all(to.event_pages(after, **which), show))


def cancel(config: Path, worker: str, session: str, run: str | None) -> bool:
    return _at(config, worker, session, lambda to: to.cancel(run))


async def _show_all(pages: Pages, show: Printer) -> LoggedEvent | None:
    last = None
    async for page in pages:
        show(page)
        last = page[-1]
    return last


def _at(config: Path, worker: str, session: str, use: Callable[[Address], Awaitable[T]]) -> T:
    connection, folder = connect(config)
    connection.close()
    if not folder.http_socket.exists():
        raise NotFound("unknown_worker", f"no worker is named {worker!r}; there are none")

    async def talk(address: str) -> T:
        transport = httpx.AsyncHTTPTransport(uds=address, verify=False)
        async with AsyncClient("http://localhost", transport=transport) as client:
            return await use(client.session(worker, session))

    with socket_address(folder.http_socket) as address:
        return asyncio.run(talk(address))
