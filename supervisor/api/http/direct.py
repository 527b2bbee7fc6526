"""A connection straight to the node: asyncio moves the bytes, and httptools parses them."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from ssl import SSLContext
from typing import cast, override

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
lazy from aiohappyeyeballs import start_connection

from .connection import CONNECT_TIMEOUT, Broken, Head, Request, Silent

_READ_AHEAD = 2**16  # unread bytes at which reading pauses, so a slow reader slows the node
_LONGEST_HEAD = 2**17  # bytes
_LONGEST_IDLE = 5.0  # seconds; a firewall may forget a quiet connection and tell neither end
_NEXT_ADDRESS_AFTER = 0.25  # seconds (RFC 8305)

type Connect = Callable[[], Awaitable[Socket]]


async def connect_tcp(host: str, port: int, tls: SSLContext | None) -> Socket:
    loop = asyncio.get_running_loop()
    try:
        found = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
    except socket.gaierror:  # the host is a name, and resolving it needs a thread
        found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # A name's first address may be one that never answers, as IPv6 does on some networks.
    sock = await start_connection(found, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER)
    name = host if tls else None
    return (await loop.create_connection(Socket, sock=sock, ssl=tls, server_hostname=name))[1]


async def connect_unix(path: str) -> Socket:
    return (await asyncio.get_running_loop().create_unix_connection(Socket, path))[1]


class DirectConnection:
    _socket: Socket

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._has_socket = False

    async def send(self, request: Request) -> Head:
        if not (self._has_socket and self._socket.is_reusable):
            await self.aclose()
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    self._socket = await self._connect()
            except OSError as error:
                raise Broken(repr(error)) from error
            self._has_socket = True
        return await self._socket.send(request)

    async def read(self) -> bytes:
        return await self._socket.read()

    async def finish(self) -> None:
        if self._has_socket and not self._socket.is_reusable:
            await self.aclose()

    async def aclose(self) -> None:
        if self._has_socket:
            self._has_socket = False
            self._socket.abort("the connection was closed")
            await asyncio.sleep(0)  # lets the loop close the descriptor


class Socket(asyncio.Protocol):
    """One open socket. The loop calls `data_received`, and the parser calls the `on_` methods."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = HttpResponseParser(self)
        self._waiter: asyncio.Future[bool] | None = None
        self._problem: str | None = None  # why nothing more will come
        self._reusable_until = 0.0
        self._expect_answer(0)

    @property
    def is_reusable(self) -> bool:
        return (
            self._problem is None
            and time.monotonic() < self._reusable_until
            and not self._unread
            and self._loop is asyncio.get_running_loop()
        )

    async def send(self, request: Request) -> Head:
        lines = [f"{request.method} {request.target} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in request.headers.items()]
        if request.method == "POST":
            lines.append(f"Content-Length: {len(request.body)}")
        self._expect_answer(request.longest_silence)
        if not self._transport.is_closing():
            self._transport.write("\r\n".join([*lines, "\r\n"]).encode("latin-1") + request.body)
        while self._head is None:
            await self._more()
        return self._head

    async def read(self) -> bytes:
        while not (self._unread or self._is_complete):
            await self._more()
        data = bytes(self._unread)
        self._unread.clear()
        if len(data) > _READ_AHEAD and self._problem is None:
            self._transport.resume_reading()
        return data

    def abort(self, problem: str) -> None:
        self._problem = self._problem or problem
        with suppress(RuntimeError):  # its loop has been closed
            self._transport.abort()

    def _expect_answer(self, longest_silence: float) -> None:
        self._longest_silence = longest_silence
        self._headers: list[tuple[bytes, bytes]] = []
        self._head: Head | None = None
        self._head_size = 0
        self._unread = bytearray()
        self._is_complete = False
        self._reusable_until = 0.0

    async def _more(self) -> None:
        """Waits until data arrives or the connection closes.

        Raises Silent if nothing arrives in time, unless more of the request was sent meanwhile.
        """
        if self._problem is not None:
            raise Broken(self._problem)
        unsent = self._transport.get_write_buffer_size()
        self._waiter = self._loop.create_future()
        timer = self._loop.call_later(self._longest_silence, self._wake, False)
        try:
            if not await self._waiter and unsent == self._transport.get_write_buffer_size():
                raise Silent(f"nothing came for {self._longest_silence:g} s")
        finally:
            timer.cancel()

    def _wake(self, has_news: bool = True) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(has_news)

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)

    @override
    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self.abort(f"the answer is not valid HTTP: {error.__context__ or error}")
        if self._head is None:
            self._head_size += len(data)
            if self._head_size > _LONGEST_HEAD:
                self.abort(f"the answer's headers are past {_LONGEST_HEAD:,} bytes")
        elif len(self._unread) > _READ_AHEAD and self._problem is None:
            self._transport.pause_reading()
        self._wake()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        if self._head and not (exc or self._problem):
            # A body with no length of its own ends with its connection.
            length = self._head.header(b"content-length") or self._head.header(b"transfer-encoding")
            self._is_complete |= length is None
        self._problem = self._problem or (repr(exc) if exc else "the connection was closed")
        self._wake()

    def on_message_begin(self) -> None:
        if self._is_complete:  # some proxies send a 408 on a connection that is idle
            raise HttpParserError("the server sent a response without a request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._head is None:  # after the head, it would be a trailer
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # skip interim (1xx) responses
            self._head = Head(status, self._headers)
        self._headers = []

    def on_body(self, body: bytes) -> None:
        self._unread += body

    def on_message_complete(self) -> None:
        if self._head:
            self._is_complete = True
            # A refusal can come before the whole request has been sent.
            if self._parser.should_keep_alive() and not self._transport.get_write_buffer_size():
                self._reusable_until = time.monotonic() + _LONGEST_IDLE
