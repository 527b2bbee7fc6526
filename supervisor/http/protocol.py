"""One HTTP connection: uvicorn's, with the bounds that it leaves out, and never upgraded."""

import asyncio
import contextlib
import logging
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ..config import Settings
from ..core.errors import Error
from ..forks import withheld
from .app import overflow_app
from .formats import error_body
from .requests import LONGEST_STALL

_LONGEST_HEAD = 2**16


class Protocol(HttpToolsProtocol):
    settings: Settings

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.access_log = False  # URLs hold signatures
        self.logger = logging.getLogger("supervisord_lite.http")
        self._head = 0  # bytes of the head that is being read
        self._in_body = False
        self._timer: asyncio.TimerHandle | None = None
        self._while_open = contextlib.ExitStack()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._while_open.enter_context(withheld(transport.get_extra_info("socket").fileno()))
        self._over_limit = len(self.connections) > self.settings.limits.connections
        if self._over_limit:
            self.app = overflow_app(self.settings)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._while_open.close()
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        self._head += 0 if self._in_body else len(data)
        try:
            self._parse(memoryview(data))
        except HttpParserError as error:
            problem = error.__context__ or error  # httptools wraps what a callback raises
            self._refuse(400, Error("bad_request", f"the request is not valid HTTP/1.1: {problem}"))
            return
        if self._head > _LONGEST_HEAD:
            self._refuse(431, Error("too_large", f"the headers are past {_LONGEST_HEAD:,} bytes"))
        elif self._head or (self._in_body and self.cycle.response_complete):
            self._expect_head()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._stop_timer()
        self._head, self._in_body = 0, True
        super().on_headers_complete()
        if self._over_limit:
            self.shutdown()  # once it has its answer

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            super().on_message_complete()

    def _parse(self, data: memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except HttpParserUpgrade as offer:
                data = data[offer.args[0] :]
            self._decline_upgrade()

    def _decline_upgrade(self) -> None:
        """Reads the head again without the offer, or httptools would skip the request's body.

        Java's client offers HTTP/2 by default.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":
            raise HttpParserError("this is no proxy, so it takes no CONNECT")
        lines = [b"%s %s HTTP/%s" % (method, self.url, version.encode())]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"\r\n"]))

    def _expect_head(self) -> None:
        patience = 1 if self._over_limit else LONGEST_STALL
        self._timer = self._timer or self.loop.call_later(patience, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, status: int, error: Error) -> None:
        body = error_body(error)
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        if not self.transport.is_closing():
            self.transport.write(STATUS_LINE[status] + head % len(body) + body)
            self.transport.close()
