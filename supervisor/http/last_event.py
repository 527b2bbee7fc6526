"""Sends a message, and answers with a stream that has only its run's terminal event.

It is for a caller who wants the result, and also needs to know when the message is on disk and that
the node is still there. `?wait=1` tells neither, and a whole stream costs far more.

Most runs are short, so the headers are held back for a moment after the message is accepted. If the
run ends by then, the whole answer is one write. If not, a task sends the headers and keep-alives.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.errors import Error
from ..core.records import Batch, Run
from .bodies import Body
from .formats import Format
from .responses import refusal, send_last, stream_headers, while_connected
from .writes import write

_HELD_FOR = 0.05  # seconds
_KEEP_ALIVE = 15.0  # seconds

#: Sends the message and gives the terminal event. It calls its argument once the run is on disk.
type Ask = Callable[[Callable[[Run], None]], Awaitable[Batch]]


class LastEvent(Response):
    def __init__(
        self, ask: Ask, body: Body, format: Format, headers_of: Callable[[str], dict[str, str]]
    ) -> None:
        """It takes `body` over, and releases it. `headers_of` is given the run's id."""
        self.status_code = 200
        self._ask = ask
        self._body = body.keep()
        self._format = format
        self._headers_of = headers_of
        self._run: str | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._waiting: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            last = self._format.render(await while_connected(receive, self._ask(self._accepted)))
        except ClientDisconnect:
            return
        except Error as error:
            if self._run is None:
                await refusal(error)(scope, receive, send)
                return
            last = self._format.cut_short(error)
        finally:
            self._body.release()
            if self._timer:
                self._timer.cancel()
            if self._waiting:
                self._has_ended.set()
        await (self._waiting or self._start({"Content-Length": str(len(last))}))
        await send_last(send, last)

    def _accepted(self, run: Run) -> None:
        self._run = run.id
        self._body.release()
        self._timer = asyncio.get_running_loop().call_later(_HELD_FOR, self._stop_holding)

    def _stop_holding(self) -> None:
        self._has_ended = asyncio.Event()
        self._waiting = asyncio.create_task(self._keep_alive())

    async def _keep_alive(self) -> None:
        with suppress(OSError):  # some servers raise it once the client has gone
            await self._start({})
            while not self._has_ended.is_set():
                try:
                    await asyncio.wait_for(self._has_ended.wait(), _KEEP_ALIVE)
                except TimeoutError:
                    await write(self._send, self._format.keep_alive)

    async def _start(self, more: dict[str, str]) -> None:
        assert self._run
        self.init_headers(stream_headers(self._format) | self._headers_of(self._run) | more)
        start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
        await self._send(start)
