"""Sends a message, and answers with a stream that has only its run's terminal event.

It is for a caller who wants the result, and also needs to know when the message is on disk and that
the node is still there. `?wait=1` tells neither, and a whole stream costs far more.

Most runs are short, so the headers are held back for a moment after the message is accepted. If the
run ends by then, the whole answer is one write. If not, a timer sends the headers and keep-alives.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.errors import Error
from ..core.records import Batch
from .bodies import Body
from .formats import Format
from .responses import next_keep_alive, refusal, send_last, stream_headers, while_connected
from .writes import write

_HELD_FOR = 0.1  # seconds

#: Sends the message and returns the terminal event. It calls its argument once the run is on disk.
type Ask = Callable[[Callable[[], None]], Awaitable[Batch]]


class LastEvent(Response):
    def __init__(
        self, ask: Ask, body: Body, format: Format, run_headers: Callable[[], dict[str, str]]
    ) -> None:
        """Takes over `body`, and releases it. `run_headers` is called once the run is known."""
        self.status_code = 200
        self._ask = ask
        self._body = body.keep()
        self._format = format
        self._run_headers = run_headers
        self._timer: asyncio.TimerHandle | None = None  # None until the message is accepted
        self._early_write: asyncio.Task[None] | None = None  # the timer's latest write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            last = self._format.render(await while_connected(receive, self._ask(self._accepted)))
        except ClientDisconnect:
            return
        except Error as error:
            if self._timer is None:
                await refusal(error)(scope, receive, send)
                return
            last = self._format.cut_short(error)
        finally:
            self._body.release()
            if self._timer:
                self._timer.cancel()
        await (self._early_write or self._start({"Content-Length": str(len(last))}))
        await send_last(send, last)

    def _accepted(self) -> None:
        self._body.release()
        self._timer = asyncio.get_running_loop().call_later(_HELD_FOR, self._tick)

    def _tick(self) -> None:
        self._timer = next_keep_alive(self._tick)
        if self._early_write is None:
            self._early_write = asyncio.create_task(_quietly(self._start({})))
        elif self._early_write.done():
            keep_alive = write(self._send, self._format.keep_alive)
            self._early_write = asyncio.create_task(_quietly(keep_alive))

    async def _start(self, more: dict[str, str]) -> None:
        self.init_headers(stream_headers(self._format) | self._run_headers() | more)
        start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
        await self._send(start)


async def _quietly(sending: Awaitable[None]) -> None:
    with suppress(OSError):  # some servers raise it once the client has gone
        await sending
