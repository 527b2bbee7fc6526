"""A client for a node's HTTP API that reconnects, and resumes where it was."""

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, Self
from urllib.parse import quote
from weakref import WeakValueDictionary

import httpx2
import msgspec

from supervisord_lite.runtime.errors import Violation
from supervisord_lite.runtime.values import decode_json

from ..core import errors
from ..core.outcomes import refusal_of, result_of
from ..core.records import key_of
from ..core.urls import session_path
from .address import CODEC, UNLIMITED, Address, LoggedEvent, Options, Pages, checked_name, page_of

_REFUSALS: list[type[errors.Error]] = [
    errors.Unauthorized,
    errors.Forbidden,
    errors.NotFound,
    errors.Conflict,
    errors.Expired,
    errors.TooLarge,
    errors.MailboxFull,
    errors.Unavailable,
]
_FROM_A_PROXY = dict.fromkeys((502, 504), errors.Unavailable)
_ERRORS = {kind.http_status: kind for kind in _REFUSALS} | _FROM_A_PROXY
_SILENCE = 45.0  # seconds; a stream has a keep-alive every 15
_BLOCK = "1d"
_NDJSON = {"Accept": "application/x-ndjson"}

_Lanes = WeakValueDictionary[tuple[str, bool], asyncio.Lock]


class AsyncClient:
    """`patience` is how many seconds it goes on trying to reach a node that is not answering."""

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        patience: float = 60,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        self._patience = patience
        self._lanes = _Lanes()
        self._http = httpx2.AsyncClient(
            base_url=_checked_url(url),
            headers={"Authorization": f"Bearer {token.strip()}"} if token else None,
            timeout=httpx2.Timeout(_SILENCE, connect=5),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
            transport=transport,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

    def session(self, worker: str, name: str) -> Address:
        path = session_path(key_of(quote(worker, safe=""), checked_name(name)))
        return Address(_Remote(self._http, path, self._patience, self._lanes))


class _Retries:
    """The pauses between the tries of one request."""

    def __init__(self, url: httpx2.URL, patience: float) -> None:
        self._url = url
        self._patience = patience
        self._failing_since: float | None = None
        self._pause = 0.01

    async def after(self, error: Exception) -> None:
        """Waits for the next try, or raises."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        out_of_patience = now - self._failing_since >= self._patience
        if isinstance(error, errors.Error):
            if out_of_patience or error.reason == "worker_failed":
                raise error
        elif out_of_patience:
            problem = f"can't reach the node at {self._url.copy_with(userinfo=b'')}: {error!r}"
            raise errors.Unavailable("unreachable", problem) from error
        self._pause = min(self._pause * 2, 0.5)
        await asyncio.sleep(self._pause * random.uniform(0.5, 1))


_PASSING = (
    httpx2.NetworkError,
    httpx2.TimeoutException,
    httpx2.RemoteProtocolError,
    errors.Unavailable,
)


class _Remote:
    """Each message has an idempotency key, so any request can be made again."""

    def __init__(self, http: httpx2.AsyncClient, path: str, patience: float, lanes: _Lanes) -> None:
        self._http = http
        self._path = path
        self._patience = patience
        self._lanes = lanes

    async def send(self, message: Any, options: Options, *, wait_for_room: bool) -> str:
        response = await self._post(message, options, wait_for_room=wait_for_room, streamed=False)
        return str(decode_json(response.content)["run"])

    async def ask(self, message: Any, options: Options) -> Any:
        # Not ?wait=1, which can't say when the message was accepted and the next one may go.
        async for page in self.stream(message, options):
            end = page[-1]
        return result_of(end.name, end.data)

    async def stream(self, message: Any, options: Options) -> Pages:
        response = await self._post(message, options, wait_for_room=True, streamed=True)
        run = response.headers["X-Run-Id"]
        async with aclosing(self._pages(response, None, run, follow=False)) as pages:
            async for page in pages:
                yield page

    def events(self, cursor: int | None, run: str | None, follow: bool) -> Pages:
        return self._pages(None, cursor, run, follow=follow)

    async def cancel(self, run: str | None) -> bool:
        # By its id, so that a repeated request can't cancel the run after it.
        run = run or (await self._call("GET", ""))["run"]
        return bool(run and (await self._call("POST", "/cancel", run=run))["cancelled"])

    async def state(self) -> Any:
        return await self._call("GET", "/state")

    async def delete(self) -> None:
        await self._call("DELETE", "")

    async def _call(self, method: str, path: str, **params: str) -> Any:
        request = self._http.build_request(method, self._path + path, params=params)
        response = await self._insist(request, streamed=False)
        return decode_json(response.content or b"null")

    async def _post(
        self, message: Any, options: Options, *, wait_for_room: bool, streamed: bool
    ) -> httpx2.Response:
        """Returns once the message is accepted."""
        request = self._http.build_request(
            "POST",
            self._path,
            content=_encoded(message),
            params=_time_limits(options) | ({"block": _BLOCK} if wait_for_room else {}),
            headers=_NDJSON if streamed else None,
        )
        request.headers["Idempotency-Key"] = options.get("idempotency_key") or secrets.token_hex(16)
        # Requests on separate connections overtake one another, so a session's go one at a time.
        # Those that won't wait for room have a lane of their own, as they do inside the node.
        async with self._lanes.setdefault((self._path, wait_for_room), asyncio.Lock()):
            return await self._insist(request, streamed=streamed)

    async def _insist(self, request: httpx2.Request, *, streamed: bool) -> httpx2.Response:
        retries = self._retries()
        while True:
            try:
                response = await self._http.send(request, stream=streamed)
                if response.is_success:
                    return response
                await response.aread()
                raise _error_in(response)
            except _PASSING as error:
                if isinstance(error, httpx2.ReadTimeout) and await self._is_alive():
                    retries = self._retries()  # it was waiting for room, and goes on
                else:
                    await retries.after(error)

    def _retries(self) -> _Retries:
        return _Retries(self._http.base_url, self._patience)

    async def _is_alive(self) -> bool:
        try:
            return not (await self._http.get("/healthz", timeout=5)).is_server_error
        except httpx2.TransportError:
            return False

    async def _pages(
        self, response: httpx2.Response | None, cursor: int | None, run: str | None, *, follow: bool
    ) -> Pages:
        """Reads the response, if there is one, and then as many more as it takes.

        A proxy can end one cleanly at any point, and only a 204 says that a session has no more.
        """
        at_an_end = False  # of a run
        while True:
            if response is None:
                wanted = {"from": cursor, "run": run, "follow": follow}
                params = {name: value for name, value in wanted.items() if value is not None}
                url = f"{self._path}/events"
                request = self._http.build_request("GET", url, params=params, headers=_NDJSON)
                try:
                    response = await self._insist(request, streamed=True)
                except errors.NotFound as error:
                    if at_an_end and error.reason == "unknown_session":
                        return  # it was deleted, with nothing after the cursor
                    raise
            began_at = cursor
            try:
                async with aclosing(response):
                    async for record in _records(response):
                        page = _page(record)
                        cursor, at_an_end = page[-1].id + 1, page[-1].terminal
                        yield page
                if response.status_code == 204 or (at_an_end and run is not None):
                    return
                if not at_an_end or cursor == began_at:
                    raise errors.Unavailable("cut_short", "the stream ended early")
            except _PASSING as error:
                await self._retries().after(error)
            response = None


async def _records(response: httpx2.Response) -> AsyncIterator[dict[str, Any]]:
    pending = bytearray()
    async for chunk in response.aiter_bytes():
        whole, newline, rest = chunk.rpartition(b"\n")
        if newline:
            for line in filter(None, (pending + whole).split(b"\n")):
                yield decode_json(line)
            pending.clear()
        pending += rest


def _page(record: dict[str, Any]) -> list[LoggedEvent]:
    if error := record.get("error"):
        kind = errors.Expired if error["reason"] == "expired" else errors.Unavailable
        raise kind(error["reason"], error["message"])
    times = record["occurred_at"], record["recorded_at"]
    return page_of(record["id"], record["event"], record["data"], record["run"], *times)


def _checked_url(url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        if (parsed := httpx2.URL(url)).scheme in ("http", "https") and parsed.host:
            return parsed
    raise errors.BadRequest("bad_url", f'{url!r} is not a URL; write like "http://127.0.0.1:9911"')


def _encoded(message: Any) -> bytes:
    try:
        return CODEC.json(message, "the message", UNLIMITED)
    except Violation as error:
        raise refusal_of(error) from None


def _time_limits(options: Options) -> dict[str, str]:
    params = {}
    if (timeout := options.get("timeout")) is not None:
        params["timeout"] = f"{timeout:f}"
    if deadline := options.get("deadline"):
        params["deadline"] = deadline.isoformat()
    return params


def _error_in(response: httpx2.Response) -> errors.Error:
    status = response.status_code
    try:
        error = decode_json(response.content)["error"]
        reason, message = error["reason"], error["message"]
    except ValueError, msgspec.DecodeError, LookupError, TypeError:  # a proxy's page, say
        reason, message = "http_error", f"HTTP {status} {response.reason_phrase}"
    return _ERRORS.get(status, errors.BadRequest if status < 500 else errors.Error)(reason, message)
