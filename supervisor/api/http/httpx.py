"""What the client leaves to httpx: proxies, a transport of the caller's own, and cookies."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from ssl import SSLContext
from typing import Self

import httpx2

from .connection import CONNECT_TIMEOUT, Broken, Head, Request, Silent


class HttpxConnection:
    """A connection with its own httpx client. A shared one would scan its pool for each request."""

    _chunks: AsyncIterator[bytes]

    def __init__(self, client: httpx2.AsyncClient, origin: str) -> None:
        self._client = client
        self._origin = origin
        self._response: httpx2.Response | None = None

    @classmethod
    def by_environment(cls, tls: SSLContext, origin: str) -> Self:
        """Makes a connection that obeys HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY."""
        return cls(httpx2.AsyncClient(verify=tls), origin)

    @classmethod
    def through(cls, transport: httpx2.AsyncBaseTransport, origin: str) -> Self:
        return cls(httpx2.AsyncClient(transport=_Borrowed(transport), verify=False), origin)

    async def send(self, request: Request) -> Head:
        timeout = httpx2.Timeout(request.longest_silence, connect=CONNECT_TIMEOUT)
        outgoing = httpx2.Request(
            request.method,
            self._origin + request.target,
            headers=request.headers,
            content=request.body,
            extensions={"timeout": timeout.as_dict()},
        )
        with _as_our_errors():
            self._response = response = await self._client.send(outgoing, stream=True)
        self._chunks = response.aiter_bytes()
        headers = [(name.lower(), value) for name, value in response.headers.raw]
        return Head(response.status_code, headers)

    async def read(self) -> bytes:
        with _as_our_errors():
            return await anext(self._chunks, b"")

    async def finish(self) -> None:
        response, self._response = self._response, None
        if response:
            await response.aclose()

    async def aclose(self) -> None:
        await self._client.aclose()


class _Borrowed(httpx2.AsyncBaseTransport):
    """Wraps the caller's transport so that no connection closes it, since they all share it."""

    def __init__(self, transport: httpx2.AsyncBaseTransport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await self._transport.handle_async_request(request)


@contextmanager
def _as_our_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.ReadTimeout as error:
        raise Silent(repr(error)) from error
    except (
        httpx2.NetworkError,
        httpx2.TimeoutException,
        httpx2.RemoteProtocolError,
        httpx2.ProxyError,
    ) as error:
        raise Broken(repr(error)) from error


class Cookies:
    """A cookie jar. The node sets no cookies for a client, but a load balancer may."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._jar = httpx2.Cookies()

    def take_from(self, head: Head, request: Request) -> None:
        asked = httpx2.Request(request.method, self._origin + request.target)
        self._jar.extract_cookies(httpx2.Response(head.status, headers=head.headers, request=asked))

    def add_to(self, request: Request) -> None:
        asking = httpx2.Request(request.method, self._origin + request.target)
        self._jar.set_cookie_header(asking)
        request.headers.pop("Cookie", None)
        for name, value in asking.headers.raw:
            if name.lower() == b"cookie":
                request.headers["Cookie"] = value.decode("latin-1")
