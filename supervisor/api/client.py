"""A client for a node's HTTP API that reconnects, and resumes where it was."""

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, Self

import httpx
import msgspec

from supervisord_lite.runtime.signals import Violation
from supervisord_lite.runtime.values import Codec, decode_json

from ..core import errors
from ..sessions.links import session_path
from .address import Address, LoggedEvent, Options, Pages, page_of

_ERRORS: dict[int, type[errors.Error]] = {
    401: errors.Unauthorized,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    410: errors.Expired,
    413: errors.TooLarge,
    429: errors.MailboxFull,
}
_SILENCE = 45.0  # seconds; a stream has a keep-alive every 15
_BLOCK = "1d"
_UNLIMITED = 2**62
_CODEC = Codec(nesting=400, session_name=_UNLIMITED)  # the node knows its own limits


class AsyncClient:
    """`patience` is how many seconds it goes on trying to reach a node that is not answering."""

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        patience: float = 60,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._patience = patience
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {token.strip()}"} if token else None,
            timeout=httpx.Timeout(_SILENCE, connect=5),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
            transport=transport,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

    def session(self, worker: str, name: str) -> Address:
        try:
            _CODEC.check_session_name(name)
        except Violation as error:
            raise errors.BadRequest(error.reason, str(error)) from None
        return Address(_Remote(self._http, session_path(f"{worker}/{name}"), self._patience))


class _Retries:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self.reset()

    def reset(self) -> None:
        self._failing_since: float | None = None
        self._pause = 0.01

    async def after(self, error: Exception) -> None:
        """Waits for the next try, or raises."""
        now = time.monotonic()
        if isinstance(error, httpx.ReadTimeout):
            return self.reset()  # a long run is no failure, and asking again is harmless
        self._failing_since = self._failing_since or now
        if isinstance(error, errors.Error):
            if error.reason == "worker_failed" or now - self._failing_since >= self._patience:
                raise error
        elif now - self._failing_since >= self._patience:
            raise errors.Unavailable("unreachable", f"can't reach the node: {error!r}") from error
        self._pause = min(self._pause * 2, 0.5)
        return await asyncio.sleep(self._pause * random.uniform(0.5, 1))


_PASSING = (
    httpx.NetworkError,
    httpx.TimeoutException,
    httpx.RemoteProtocolError,
    errors.Unavailable,
)


class _Remote:
    """Each message has an idempotency key, so any request can be made again."""

    def __init__(self, http: httpx.AsyncClient, path: str, patience: float) -> None:
        self._http = http
        self._path = path
        self._patience = patience

    async def send(self, message: Any, options: Options, *, wait_for_room: bool) -> str:
        extra = {"block": _BLOCK} if wait_for_room else {}
        return str((await self._call("POST", "", **_posting(message, options, extra)))["run"])

    async def ask(self, message: Any, options: Options) -> Any:
        posting = _posting(message, options, {"block": _BLOCK, "wait": "1"})
        return (await self._call("POST", "", **posting))["result"]

    def stream(self, message: Any, options: Options) -> Pages:
        return self._pages(_posting(message, options, {"block": _BLOCK}), None, {})

    def events(self, cursor: int | None, run: str | None, follow: bool) -> Pages:
        return self._pages(
            None, cursor, {"follow": str(int(follow))} | ({"run": run} if run else {})
        )

    async def cancel(self, run: str | None) -> bool:
        # By its id, so that a repeated request can't cancel the run after it.
        run = run or (await self._call("GET", ""))["run"]
        return bool(run and (await self._call("POST", "/cancel", params={"run": run}))["cancelled"])

    async def state(self) -> Any:
        return await self._call("GET", "/state")

    async def delete(self) -> None:
        await self._call("DELETE", "")

    async def _call(self, method: str, path: str, **request: Any) -> Any:
        retries = _Retries(self._patience)
        while True:
            try:
                response = await self._http.request(method, self._path + path, **request)
                _check(response)
                return decode_json(response.content or b"null")
            except _PASSING as error:
                await retries.after(error)

    async def _pages(
        self, posting: dict[str, Any] | None, cursor: int | None, params: dict[str, str]
    ) -> Pages:
        retries = _Retries(self._patience)
        while True:
            request = posting or {
                "params": params | ({} if cursor is None else {"from": str(cursor)})
            }
            request["headers"] = {**request.get("headers", {}), "Accept": "application/x-ndjson"}
            method, path = ("POST", self._path) if posting else ("GET", f"{self._path}/events")
            try:
                async with self._http.stream(method, path, **request) as response:
                    if not response.is_success:
                        await response.aread()
                        _check(response)
                    retries.reset()
                    if posting:
                        posting, params = None, {"run": response.headers["X-Run-Id"]}
                    async for record in _records(response):
                        page = _page(record)
                        cursor = page[-1].id + 1
                        yield page
                return
            except _PASSING as error:
                await retries.after(error)


async def _records(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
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


def _posting(message: Any, options: Options, params: dict[str, str]) -> dict[str, Any]:
    try:
        content = _CODEC.json(message, "the message", _UNLIMITED)
    except Violation as error:
        raise errors.BadRequest(error.reason, str(error)) from None
    if (timeout := options.get("timeout")) is not None:
        params["timeout"] = f"{timeout:f}"
    if deadline := options.get("deadline"):
        params["deadline"] = deadline.isoformat()
    key = options.get("idempotency_key") or secrets.token_hex(16)
    return {"content": content, "params": params, "headers": {"Idempotency-Key": key.encode()}}


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    status = response.status_code
    try:
        body = decode_json(response.content)
        reason, message = body["error"]["reason"], body["error"]["message"]
    except (msgspec.DecodeError, LookupError, TypeError):  # a proxy's page, say
        body, reason, message = {}, "http_error", f"HTTP {status} {response.reason_phrase}"
    if "run" in body:
        raise (errors.RunCancelled if status == 409 else errors.RunFailed)(
            reason, message, body["run"]
        )
    if status in (502, 503, 504):
        raise errors.Unavailable(reason, message)
    raise _ERRORS.get(status, errors.BadRequest if status < 500 else errors.Error)(reason, message)
