"""A client for a node's HTTP API that reconnects, and resumes where it was."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any, Literal, Self
from urllib.parse import urlencode
from weakref import WeakValueDictionary

from msgspec import json
lazy import httpx2

from supervisord_lite.runtime.values import decode_json

from ..core import errors
from ..core.keys import key_of
from ..core.outcomes import result_of
from ..core.urls import segment, session_path
from .address import (
    Address,
    LoggedEvent,
    Options,
    Pages,
    RunAddress,
    checked_name,
    encoded,
    page_of,
)
from .finding import PAGE, Finder, RowPages
from .http.connection import Head, Request
from .http.connections import Exchange, Interrupted
from .http.link import RETRYABLE, Link, error_for
from .jobs import WorkerAddress
from .window import OpenMaps

_BLOCK = "1d"
_HEALTHY_AFTER = 1.0  # seconds; a stream that lasts this long was working, even with no events
_NDJSON = {"Accept": "application/x-ndjson"}

#: What the response to a message should contain: the run's id, its events, or its last event.
type _Wanted = Literal["id", "events", "last event"]


class _Lane(asyncio.Lock):
    """A lock that keeps a session's messages in order.

    It is held from when a message is sent until the node accepts it, so the next can't overtake it.
    """

    senders = 0  # the number of tasks that hold the lock or wait for it


_Lanes = WeakValueDictionary[tuple[str, bool], _Lane]


class AsyncClient(Finder):
    """An asyncio client for a node's HTTP API.

    `patience` is how many seconds it goes on trying to reach a node that is not answering.

    Requests go through `transport` or to the path `unix_socket`, if either is given.
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        patience: float = 60,
        transport: httpx2.AsyncBaseTransport | None = None,
        unix_socket: str | None = None,
    ) -> None:
        self._link = Link(url, token, patience, transport, unix_socket)
        self._lanes = _Lanes()
        self._maps = OpenMaps()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._maps.close()
        await self._link.aclose()

    def session(self, worker: str, name: str) -> Address:
        path = session_path(key_of(segment(worker), checked_name(name)))
        return Address(_Remote(self._link, path, self._lanes))

    def worker(self, name: str) -> WorkerAddress:
        path = f"/jobs/{segment(name)}"
        return WorkerAddress(_RemoteJobs(self._link, path, self._lanes), self._maps)

    def run(self, id: str) -> RunAddress:
        async def find() -> _Remote:
            return _RemoteRun(self._link, _run_path(id), self._lanes)

        return RunAddress(id, find)

    def _session_pages(self, worker: str, prefix: str) -> RowPages:
        return self._list_pages("sessions", f"/sessions/{segment(worker)}", prefix=prefix)

    def _run_pages(
        self, worker: str | None, status: str | None, since: datetime | None
    ) -> RowPages:
        earliest = since.isoformat() if since else None
        return self._list_pages("runs", "/runs", worker=worker, status=status, since=earliest)

    async def _list_pages(self, field: str, path: str, **filters: str | None) -> RowPages:
        given = {name: value for name, value in filters.items() if value}
        url = f"{path}?{urlencode(given | {'limit': PAGE}, errors='surrogatepass')}"
        while url:
            request = self._link.request("GET", url)
            exchange = await self._link.send(request, lasting=False, streamed=False)
            page = decode_json(exchange.content)
            yield page[field]
            url = page["next"]


class _Remote:
    """The HTTP transport for one session.

    Each message is given an idempotency key, so any request can safely be repeated.
    """

    def __init__(self, link: Link, path: str, lanes: _Lanes) -> None:
        self._link = link
        self._path = path
        self._lanes = lanes

    async def send(self, message: Any, options: Options, *, wait_for_room: bool) -> str:
        exchange = await self._post(message, options, wait_for_room=wait_for_room, wanted="id")
        return str(decode_json(exchange.content)["run"])

    async def ask(self, message: Any, options: Options) -> Any:
        # This avoids ?wait=1, whose response does not show when the message was accepted. The
        # session's next message can't be sent until then.
        async for page in self._send_and_read(message, options, "last event"):
            end = page[-1]
        return result_of(end.name, end.data)

    def stream(self, message: Any, options: Options) -> Pages:
        return self._send_and_read(message, options, "events")

    def events(self, cursor: int | None, run: str | None, follow: bool) -> Pages:
        return self._pages(None, cursor, run, follow=follow)

    async def cancel(self, run: str | None) -> bool:
        # Name the run by its id, so that a repeated request can't cancel the next run.
        run = run or (await self._call("GET", ""))["run"]
        return bool(run and (await self._call("POST", "/cancel", run=run))["cancelled"])

    async def signal(self, name: str, value: Any, run: str | None) -> str:
        body = encoded(value)
        with suppress(errors.NotFound):  # name the run by its id, as `cancel` does
            run = run or (await self._call("GET", ""))["run"]
        url, params = f"{self._path}/signals/{segment(name)}", {"run": run} if run else None
        request = self._link.request("POST", url, body, params)
        try:
            exchange = await self._link.send(request, lasting=False, streamed=False)
        except errors.Conflict:
            # An earlier try, whose answer was lost, may have delivered the signal and let the run
            # end.
            steps = (
                (await Address(self).run_info(run))["steps"] if run and request.was_repeated else []
            )
            taken = name, "done", decode_json(body)
            if run and any((one["name"], one["status"], one["result"]) == taken for one in steps):
                return run
            raise
        return str(decode_json(exchange.content)["run"])

    async def run_page(self, run: str, steps_from: int | None) -> dict[str, Any]:
        path = self._path_to(run)
        if steps_from is None:
            return dict(await self._call("GET", path))
        return dict(await self._call("GET", f"{path}/steps", **{"from": str(steps_from)}))

    async def retry(self, run: str, fresh: bool) -> str:
        request = self._link.request("POST", f"{_run_path(run)}/retry?fresh={fresh:d}")
        try:
            exchange = await self._link.send(request, lasting=True, streamed=False)
        except errors.Conflict:  # an earlier try, whose answer was lost, may have succeeded
            if request.was_repeated and (new := (await self.run_page(run, None))["retried_as"]):
                return str(new)
            raise
        return str(decode_json(exchange.content)["run"])

    async def state(self) -> Any:
        return await self._call("GET", "/state")

    async def delete(self) -> None:
        request = self._link.request("DELETE", self._path)
        try:
            await self._link.send(request, lasting=False, streamed=False)
        except errors.NotFound:  # an earlier try, whose answer was lost, may have succeeded
            if not request.was_repeated:
                raise

    def _transport_for(self, run: str) -> _Remote:
        """Returns the transport from which to read a run that was sent through this one."""
        return self

    def _path_to(self, run: str) -> str:
        """Returns the run's path, relative to this transport's path."""
        return _run_path(run)

    def _lane(self, *, may_be_held: bool) -> _Lane:
        """Returns the lock that makes this session's messages go one at a time.

        Requests on separate connections could overtake one another. Messages that never wait for
        room in the mailbox have a separate lock, so that they are not stuck behind those that do.
        The node treats them in the same way.
        """
        return self._lanes.setdefault((self._path, may_be_held), _Lane())

    async def _call(self, method: str, path: str, **params: str) -> Any:
        request = self._link.request(method, self._path + path, params=params)
        exchange = await self._link.send(request, lasting=False, streamed=False)
        return decode_json(exchange.content or b"null")

    async def _post(
        self, message: Any, options: Options, *, wait_for_room: bool, wanted: _Wanted
    ) -> Exchange:
        """Posts a message, and returns once the node has accepted it."""
        body, params, headers = encoded(message), _parameters(options), _headers(options)
        if wait_for_room:
            params["block"] = _BLOCK
        if streamed := wanted != "id":
            headers |= _NDJSON
        waits_its_turn = options.get("if_busy") in (None, "wait")
        lane = self._lane(may_be_held=wait_for_room and waits_its_turn)
        lane.senders += 1
        try:
            async with lane:
                # ?last=1 is cheaper, but it reports acceptance a moment late. So use it only if no
                # other message is waiting for the lock.
                if wanted == "last event" and lane.senders == 1:
                    params["last"] = "1"
                request = self._link.request("POST", self._path, body, params, headers)
                return await self._link.send(request, lasting=wait_for_room, streamed=streamed)
        finally:
            lane.senders -= 1

    async def _send_and_read(self, message: Any, options: Options, wanted: _Wanted) -> Pages:
        exchange = await self._post(message, options, wait_for_room=True, wanted=wanted)
        if not (run := exchange.head.header(b"x-run-id")):
            await exchange.aclose()
            raise errors.Error("http_error", "the answer has no X-Run-Id; is the URL a node's?")
        async with aclosing(
            self._transport_for(run)._pages(exchange, None, run, follow=False)
        ) as pages:
            async for page in pages:
                yield page

    async def _pages(
        self, exchange: Exchange | None, cursor: int | None, run: str | None, *, follow: bool
    ) -> Pages:
        """Yields pages of events from `exchange`, if given, and reconnects as often as needed.

        A proxy can end a response cleanly at any point. So the events are over only after a 204, or
        after the terminal event if `run` is given.
        """
        at_an_end = False  # whether the last event was a run's terminal event
        first = exchange and exchange.head
        again, retries = False, self._link.retries()
        while True:
            if exchange is None:
                sig = first and _signature(first)
                wanted = {"from": cursor, "run": run, "follow": int(follow), "sig": sig}
                params = {name: value for name, value in wanted.items() if value is not None}
                url = f"{self._path}/events"
                request = self._link.request("GET", url, params=params, headers=_NDJSON)
                try:
                    exchange = await self._link.send(
                        request, lasting=True, streamed=True, again=again
                    )
                except errors.NotFound as error:
                    if at_an_end and error.reason == "unknown_session":
                        return  # the session was deleted, with no events after the cursor
                    raise
            began_at, again, opened_at = cursor, False, time.monotonic()
            try:
                async with aclosing(exchange):
                    async for record in _records(exchange):
                        page = _page(record)
                        cursor, at_an_end = page[-1].id + 1, page[-1].terminal
                        yield page
                if exchange.head.status == 204 or (at_an_end and run is not None):
                    return
                if not at_an_end or cursor == began_at:
                    raise errors.Unavailable("cut_short", "the stream ended early")
            except Interrupted:
                again = True
            except RETRYABLE as error:
                if cursor != began_at or time.monotonic() - opened_at > _HEALTHY_AFTER:
                    retries = self._link.retries()  # the node was reached, so patience starts over
                await retries.after(error)
            exchange = None


class _RemoteRun(_Remote):
    """The transport for /runs/{id}, which has the same routes for a run as its session does."""

    def _path_to(self, run: str) -> str:
        return ""


class _RemoteJobs(_Remote):
    """The transport for /jobs/{worker}, which takes messages as a session's path does."""

    async def send_some(self, bodies: Sequence[bytes], first: int, options: Options) -> list[str]:
        url, params = f"{self._path}/batch", _parameters(options) | {"from": str(first)}
        request = self._link.request("POST", url, b"\n".join(bodies), params, _headers(options))
        return await self._runs_in_answer(request, lasting=False)

    async def outcomes(self, runs: Sequence[str]) -> list[tuple[str, Any]]:
        request = self._link.request("POST", "/runs/results", json.encode(runs))
        ended = await self._runs_in_answer(request, lasting=True)
        return [(run["status"], run.get("error") or run["result"]) for run in ended]

    async def cancel_all(self, runs: Sequence[str]) -> None:
        request = self._link.request("POST", "/runs/cancel", json.encode(runs))
        await self._runs_in_answer(request, lasting=False)

    async def _runs_in_answer(self, request: Request, *, lasting: bool) -> list[Any]:
        exchange = await self._link.send(request, lasting=lasting, streamed=False)
        return list(decode_json(exchange.content)["runs"])

    def _transport_for(self, run: str) -> _Remote:
        return _RemoteRun(self._link, _run_path(run), self._lanes)

    def _lane(self, *, may_be_held: bool) -> _Lane:
        return _Lane()  # jobs have no order to keep


def _signature(head: Head) -> str | None:
    """Returns the signature that lets a sender without the right to read resume its answer."""
    return (head.header(b"content-location") or "").partition("&sig=")[2] or None


def _run_path(run: str) -> str:
    return f"/runs/{segment(run)}"


async def _records(exchange: Exchange) -> AsyncIterator[dict[str, Any]]:
    pending = bytearray()
    while chunk := await exchange.read():
        whole, newline, rest = chunk.rpartition(b"\n")
        if newline:
            for line in filter(None, (pending + whole).split(b"\n")):
                yield decode_json(line)
            pending.clear()
        else:
            exchange.renew_turn()  # or a large event could be interrupted at every turn
        pending += rest


def _page(record: dict[str, Any]) -> list[LoggedEvent]:
    if error := record.get("error"):
        raise error_for(errors.Unavailable.http_status, error["reason"], error["message"])
    times = record["occurred_at"], record["recorded_at"]
    return page_of(record["id"], record["event"], record["data"], record["run"], *times)


def _headers(options: Options) -> dict[str, str]:
    headers = {"Idempotency-Key": options.get("idempotency_key") or secrets.token_hex(16)}
    if traceparent := options.get("traceparent"):
        headers["traceparent"] = traceparent
    return headers


def _parameters(options: Options) -> dict[str, str]:
    def text(value: object) -> str:
        if isinstance(value, datetime):
            return value.isoformat()
        return f"{value:f}" if isinstance(value, float) else str(value)

    given = {name: value for name, value in options.items() if value is not None}
    in_headers = "idempotency_key", "traceparent"
    return {name: text(value) for name, value in given.items() if name not in in_headers}
