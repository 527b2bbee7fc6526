"""One HTTP connection: uvicorn's protocol, with added limits and with upgrades declined.

This is the only module that imports uvicorn. uvicorn has no setting for the size of a head, for a
client that stalls or for the depth of a pipeline, so this subclasses its protocol, which is not a
public API. tests/http/test_uvicorn.py lists every name that is relied on.
"""

import asyncio
import functools
import logging
import socket
import struct
import time
from collections import deque
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from http import HTTPStatus
from typing import Any, override

import uvicorn
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.types import ASGIApp, Message, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from ..core.errors import Error
from . import heads
from .bodies import LONGEST_STALL
from .formats import error_body
from .receiver import Receiver
from .transport import AnswerTransport

_DEEPEST_PIPELINE = 32
_KEEP_ALIVE = 75  # seconds; longer than proxies keep theirs, so that they close first


class Site:
    """An application, and the requests that it is working on."""

    def __init__(self, app: ASGIApp) -> None:
        self.state = ServerState()
        self.config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE,
        )
        self.config.load()

    @property
    def requests(self) -> set[asyncio.Task[None]]:
        return self.state.tasks


class Connection(HttpToolsProtocol):
    """A client's connection.

    The listener calls `drop_if_stalled` every few seconds, so a request needs no timer of its own.
    """

    transport: AnswerTransport  # type: ignore[assignment]

    def __init__(self, site: Site, on_lost: Callable[[Connection], None]) -> None:
        super().__init__(site.config, site.state, {})
        self.access_log = False  # URLs hold signatures
        self.logger = logging.getLogger("supervisord_lite.http")
        self.app = self._serve
        self._on_lost = on_lost
        self._loss: asyncio.Future[None] = self.loop.create_future()
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._framing = 0  # bytes in a row that were not body: a head, chunk extensions, trailers
        self._in_body = False
        self._awaits_head = True
        self._ignoring = False  # if True, whatever else the client sends is discarded
        self._streams_unchunked = False
        self._unsent = 0
        self._moved_at = time.monotonic()

    @property
    def is_made(self) -> bool:
        return self.transport is not None

    def close_after_answer(self) -> None:
        self.shutdown()

    def abort(self) -> None:
        self.transport.abort()

    def refuse(self, status: int, error: Error) -> None:
        """Answers without the application, and closes."""
        body = error_body(error)
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\ncache-control: no-store\r\n"
            f"date: {formatdate(usegmt=True)}\r\n"
        )
        head += "retry-after: 1\r\n" if status == 503 else ""
        if not self.transport.is_closing():
            self.transport.write(f"{head}\r\n".encode() + body)
            self.transport.close()

    def refuse_if_silent(self, error: Error) -> None:
        """Refuses and closes the connection now, unless a request on it awaits an answer."""
        if self._awaits_head:
            self.refuse(error.http_status, error)
        if self.transport.is_lingering:
            self.abort()

    def drop_if_stalled(self, now: float) -> None:
        """Aborts the connection if the client is too slow to send a head or to read an answer.

        Bodies and streams of events have rules of their own, in bodies.py and writes.py.
        """
        unsent, before = self.transport.get_write_buffer_size(), self._unsent
        self._unsent = unsent
        waiting = unsent == before and not self._is_streaming() if unsent else self._awaits_head
        if not unsent and self.transport.is_overdue(now):
            self.abort()
        elif not waiting:
            self._moved_at = now
        elif now - self._moved_at > LONGEST_STALL:
            self.abort()

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = AnswerTransport(transport, self._prepare_to_close)

    @override
    def resume_writing(self) -> None:
        self._moved_at = time.monotonic()
        super().resume_writing()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost(self)
        self._disconnect_requests()
        super().connection_lost(exc)
        self.app = self.config.loaded_app  # breaks a reference cycle

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        if self._ignoring:
            self.transport.discard(len(data))
            return
        super().data_received(b"")  # stops uvicorn's keep-alive timer
        self._awaits_head = not self._unanswered
        self._framing += len(data)
        try:
            self._parse(memoryview(data))
        except HttpParserError as error:
            why = error.__context__ or error  # httptools wraps what a callback raises
            self._reject(why if isinstance(why, heads.Unservable) else heads.malformed(why))
            return
        if self._framing > heads.LONGEST_HEAD:
            self._reject(heads.too_long())

    @override
    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if len(self._unanswered) >= _DEEPEST_PIPELINE:
            raise HttpParserError("the pipeline is too deep")
        heads.check(version := self.parser.get_http_version(), self.url, self.headers)
        self.url, self.headers[:] = heads.in_origin_form(self.url, self.headers)
        if version == "1.0":
            self.expect_100_continue = False  # HTTP/1.0 would take a 100 for the final answer
        self.server_state.default_headers = _date_header(int(time.time()))
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._framing, self._in_body, self._awaits_head = 0, True, False
        self._moved_at = time.monotonic()
        self.headers = []  # or trailers would be added to the request's headers

    @override
    def on_body(self, body: bytes) -> None:
        self._framing = 0
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        if self._in_body:
            self._framing, self._in_body = 0, False
            super().on_message_complete()

    @override
    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()

    def _is_streaming(self) -> bool:
        if not self._unanswered or self.transport.is_closing():
            return False
        return self._streams_unchunked or bool(self._unanswered[0].chunked_encoding)

    def _reject(self, why: heads.Unservable) -> None:
        """Stops parsing after an invalid request, and arranges to close the connection.

        Complete requests that came before it still get their answers, and the last answer closes
        the connection.
        """
        self._ignoring = True
        broken = self.cycle if self._in_body else None
        if whole := [cycle for cycle in self._unanswered if cycle is not broken]:
            whole[-1].keep_alive = False
        elif broken and broken.response_started:
            self.transport.close()
        else:
            self.refuse(why.status, Error(why.reason, str(why)))

    def _prepare_to_close(self) -> bool:
        """Returns True if the client may still be sending, and discards its data from now on."""
        may_send = self._in_body or self._ignoring or self._framing or len(self._unanswered) > 1
        # An unchunked stream may have to end in a reset.
        if not may_send or self._streams_unchunked:
            return False
        self._ignoring = True
        self._disconnect_requests()
        self.flow.resume_reading()
        return True

    def _disconnect_requests(self) -> None:
        """Tells every unanswered request that its client has gone.

        uvicorn tells only the last request of a pipeline, but the first is the one that is running.
        """
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        if not self._loss.done():
            self._loss.set_result(None)

    def _parse(self, data: memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except HttpParserUpgrade as offer:
                data = data[offer.args[0] :]
            self._decline_upgrade()

    def _decline_upgrade(self) -> None:
        """Parses the head again without its Upgrade header, or httptools would skip the body.

        Java's client offers HTTP/2 by default.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":
            raise HttpParserError("this is no proxy, so it takes no CONNECT")
        lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"\r\n"]))

    def _serve(self, scope: Any, receive: Any, send: Any) -> Awaitable[None]:
        cycle = self._unanswered[0]
        self.transport.hold_next_write()
        if not cycle.more_body:
            receive = Receiver(receive, self._watch_for_loss)
        if scope["http_version"] == "1.0":
            send = self._unchunked(cycle, send)
        answering: Awaitable[None] = self.config.loaded_app(scope, receive, send)
        return answering

    def _watch_for_loss(self) -> asyncio.Future[None]:
        if not self.transport.is_closing():
            self.flow.resume_reading()  # a large body pauses reading, which would hide a hang-up
        return self._loss

    def _unchunked(self, cycle: RequestResponseCycle, send: Send) -> Send:
        """Wraps `send` so that a stream to an HTTP/1.0 client is not chunked.

        HTTP/1.0 has no chunks, but uvicorn would send them. Without them, closing the connection
        marks the end of the stream. So until the stream is complete, the socket is set to reset on
        close. A client then can't mistake a stream that a kill cut off for a whole one.
        """

        async def send_unchunked(message: Message) -> None:
            if message["type"] == "http.response.start":
                if all(name != b"content-length" for name, _ in message["headers"]):
                    self._streams_unchunked, cycle.chunked_encoding = True, False
                    self._reset_on_close(True)
            elif self._streams_unchunked:
                cycle.expected_content_length = len(message.get("body", b""))
                if not message.get("more_body"):
                    self._reset_on_close(False)
            await send(message)

        return send_unchunked

    def _reset_on_close(self, reset: bool) -> None:
        if not self.transport.is_closing():
            option = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0)
            self.transport.get_extra_info("socket").setsockopt(*option)


@functools.lru_cache(maxsize=1)
def _date_header(second: int) -> list[tuple[bytes, bytes]]:
    return [(b"date", formatdate(second, usegmt=True).encode())]
