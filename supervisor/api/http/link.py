"""Sends requests to a node, and retries each until it is answered or `patience` runs out."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from urllib.parse import urlencode
lazy from urllib.request import getproxies

import msgspec
lazy import httpx2

from supervisord_lite.runtime.values import decode_json

from ...core import errors
from .connection import Broken, Connection, Request, Silent
from .connections import Connections, Exchange, Interrupted
from .direct import DirectConnection, connect_tcp, connect_unix
from .url import NodeUrl
lazy from .httpx import Cookies, HttpxConnection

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
_PROXY_ERRORS = dict.fromkeys((408, 502, 504), errors.Unavailable)
_ERRORS = {kind.http_status: kind for kind in _REFUSALS} | _PROXY_ERRORS
# These errors are chosen by their reason. The status does not tell them apart, and an error at the
# end of a stream has no status.
_ERRORS_BY_REASON = {
    "expired": errors.Expired,
    "store_damaged": errors.StoreFault,
    "store_refused": errors.StoreFault,
}
_HEADERS = {"User-Agent": "supervisord-lite", "Accept-Encoding": "identity"}

#: Failures after which another try may work.
RETRYABLE = (Broken, errors.Unavailable)


class Link:
    def __init__(
        self,
        url: str,
        token: str | None,
        patience: float,
        transport: httpx2.AsyncBaseTransport | None,
        unix_socket: str | None,
    ) -> None:
        self._url = NodeUrl(url)
        self._patience = patience
        self._transport = transport
        self._headers = {"Host": self._url.authority, **_HEADERS}
        if credentials := self._url.credentials or (token and _bearer(token)):
            self._headers["Authorization"] = credentials
        self._cookies: Cookies | None = None
        self._connections = Connections(_connection_factory(self._url, transport, unix_socket))

    async def aclose(self) -> None:
        try:
            await self._connections.aclose()
        finally:
            if self._transport:
                await self._transport.aclose()

    def request(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        params: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Request:
        query = f"?{urlencode(params, errors='surrogatepass')}" if params else ""
        target = self._url.prefix + path + query
        return Request(method, target, {**self._headers, **(headers or {})}, body)

    def retries(self) -> Retries:
        return Retries(self._url, self._patience)

    async def send(
        self, request: Request, *, lasting: bool, streamed: bool, again: bool = False
    ) -> Exchange:
        """Sends the request until it succeeds. Raises if it is refused, or `patience` runs out.

        If `streamed` is true, the caller reads the response's body and closes the exchange.
        `connections.py` explains `lasting` and `again`.
        """
        retries = self.retries()
        while True:
            try:
                exchange = await self._try(request, lasting=lasting, streamed=streamed, again=again)
                if exchange.is_success:
                    return exchange
                raise _error_in(exchange)
            except Interrupted:
                again = True
            except RETRYABLE as error:
                if isinstance(error, errors.Error) and error.reason == "too_many_connections":
                    self._connections.turns.node_is_full()
                if isinstance(error, Silent) and await self._is_alive():
                    retries = self.retries()  # the request was only waiting for mailbox room
                else:
                    await retries.after(error)
            request.was_repeated = True

    async def _try(
        self, request: Request, *, lasting: bool, streamed: bool, again: bool
    ) -> Exchange:
        if self._cookies:
            self._cookies.add_to(request)
        exchange = await self._connections.send(request, lasting=lasting, again=again)
        if exchange.head.header(b"set-cookie"):  # from a load balancer, for example
            self._cookies = self._cookies or Cookies(self._url.origin)
            self._cookies.take_from(exchange.head, request)
        if not (streamed and exchange.is_success):
            try:
                await exchange.read_all()
            finally:
                await exchange.aclose()
        return exchange

    async def _is_alive(self) -> bool:
        request = self.request("GET", "/healthz")
        request.longest_silence = 5
        try:
            exchange = await self._try(request, lasting=False, streamed=False, again=False)
        except Broken:
            return False
        return exchange.head.status < 500


def _connection_factory(
    url: NodeUrl, transport: httpx2.AsyncBaseTransport | None, unix_socket: str | None
) -> Callable[[], Connection]:
    """Returns the function that makes each of the client's connections."""
    if transport and unix_socket:
        raise TypeError("give a client `transport` or `unix_socket`, and not both")
    if transport:
        return partial(HttpxConnection.through, transport, url.origin)
    if unix_socket:
        return partial(DirectConnection, partial(connect_unix, unix_socket))
    # HTTP_PROXY would send the token to another machine, whose loopback is not this one.
    if not url.is_loopback and getproxies().keys() & {url.scheme, "all"}:
        return partial(HttpxConnection.by_environment, httpx2.create_ssl_context(), url.origin)
    tls = httpx2.create_ssl_context() if url.scheme == "https" else None
    return partial(DirectConnection, partial(connect_tcp, url.host, url.port, tls))


def _bearer(token: str) -> str:
    if not ((token := token.strip()).isascii() and token.isprintable()):
        raise errors.BadRequest("bad_token", "a token is one line of printable ASCII characters")
    return f"Bearer {token}"


class Retries:
    """The pauses between the tries of one request."""

    def __init__(self, url: NodeUrl, patience: float) -> None:
        self._url = url
        self._patience = patience
        self._failing_since: float | None = None
        self._pause = 0.01

    async def after(self, error: Exception) -> None:
        """Sleeps until the next try. Raises if the error is final, or `patience` has run out."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        out_of_patience = now - self._failing_since >= self._patience
        if isinstance(error, errors.Error):
            is_final = isinstance(error, errors.StoreFault) or error.reason == "worker_failed"
            if out_of_patience or is_final:
                raise error
        elif out_of_patience:
            problem = f"can't reach the node at {self._url}: {error}"
            raise errors.Unavailable("unreachable", problem) from error
        self._pause = min(self._pause * 2, 0.5)
        await asyncio.sleep(self._pause * random.uniform(0.5, 1))


def error_for(status: int, reason: str, message: str) -> errors.Error:
    kind = _ERRORS.get(status, errors.BadRequest if status < 500 else errors.Error)
    return _ERRORS_BY_REASON.get(reason, kind)(reason, message)


def _error_in(exchange: Exchange) -> errors.Error:
    status = exchange.head.status
    try:
        error = decode_json(exchange.content)["error"]
        reason, message = error["reason"], error["message"]
    except ValueError, msgspec.DecodeError, LookupError, TypeError:  # a proxy's error page, say
        reason, message = "http_error", f"HTTP {status}"
        with suppress(ValueError):
            message += f" {HTTPStatus(status).phrase}"
    return error_for(status, reason, message)
