"""Writes a reader's events to its socket."""

import asyncio
from collections.abc import Callable, Mapping

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.errors import Error
from ..core.records import Batch
from ..sessions.service import Reader
from .formats import Format
from .responses import next_keep_alive, stream_headers, while_connected
from .writes import write

_WITH_THE_END = 2**16  # final bytes up to this size are sent with the end of the response
_SHARED_BYTES = 2**21
_SHARED_FOR = 1.0  # seconds


class EventStream(Response):
    """A streaming response. It takes over an open, positioned reader, and closes it at the end."""

    def __init__(
        self,
        reader: Reader,
        format: Format,
        renderings: Renderings | None = None,
        headers: Mapping[str, str] | None = None,
        opening: bytes = b"",
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({**stream_headers(format), **(headers or {})})
        self._reader = reader
        self._format = format
        self._renderings = renderings
        self._opening = opening

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._timer = next_keep_alive(self._tick)
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            last = (
                b""
                if scope["method"] == "HEAD"
                else await while_connected(receive, self._pump(send))
            )
            await send({"type": "http.response.body", "body": last})
        except ClientDisconnect, OSError:  # `write` raises OSError for a dropped reader
            pass
        finally:
            self._timer.cancel()
            self._reader.close()

    async def _pump(self, send: Send) -> bytes:
        """Writes events until the stream is over. Returns the last bytes, still unsent."""
        body = self._opening
        try:
            while True:
                if body:
                    await write(send, body, self._reader.paced)
                del body  # it may be large, and the next wait may be long
                if self._is_over():
                    return b""
                body = await self._next()
                if self._is_over() and len(body) <= _WITH_THE_END:
                    return body
        except Error as error:
            return self._format.cut_short(error)

    def _is_over(self) -> bool:
        return self._reader.finished

    async def _next(self) -> bytes:
        batches = await self._reader.next()
        if batches is None:
            return b""
        return self._render(batches) if batches else self._format.keep_alive

    def _render(self, batches: list[Batch]) -> bytes:
        render, shared = self._format.render, self._renderings
        if shared and self._reader.has_company:
            return b"".join([shared.of(batch, render) for batch in batches])
        return b"".join(map(render, batches))

    def _tick(self) -> None:
        self._reader.nudge()
        self._timer = next_keep_alive(self._tick)


class Renderings:
    """A short-lived cache of rendered batches, so that a stream's readers render each only once."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, str, int, int], bytes] = {}
        self._size = 0
        self._timer: asyncio.TimerHandle | None = None

    def of(self, batch: Batch, render: Callable[[Batch], bytes]) -> bytes:
        key = render, batch.run, batch.first_id, batch.last_id
        if (text := self._kept.get(key)) is None:
            if self._size > _SHARED_BYTES:
                self._forget()
            if self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(_SHARED_FOR, self._forget)
            text = self._kept[key] = render(batch)
            self._size += len(text) + 200
        return text

    def _forget(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._kept, self._size, self._timer = {}, 0, None
