"""The address of a worker, which runs each message as a job."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from typing import Any, Unpack

from ..core.errors import BadRequest
from .address import Options, Recipient, checked, one_by_one
from .window import JobTransport, OpenMaps, Window

AHEAD = 2000  # jobs of a map that are under way at once, by default
LONGEST_READ = 0.01  # seconds for which a map reads its input before it lets other work run

type Messages = Iterable[Any] | AsyncIterable[Any]


class WorkerAddress(Recipient[JobTransport]):
    """The address of a worker.

    Each message gets a fresh session, so jobs run concurrently and share no state.
    """

    def __init__(self, transport: JobTransport, open_maps: OpenMaps) -> None:
        super().__init__(transport)
        self._open_maps = open_maps

    def map(
        self,
        messages: Messages,
        return_exceptions: bool = False,
        *,
        ahead: int = AHEAD,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Any]:
        """Runs a job for each message, and gives the results in the messages' order.

        It reads up to `ahead` messages beyond the last result that it gave. A job's failure is
        raised when its result is next or, with `return_exceptions`, given in place of its result.
        If the map is left early, its jobs are cancelled, unless it has an `idempotency_key` by
        which another call can find them.
        """
        return one_by_one(self.map_pages(messages, return_exceptions, ahead=ahead, **options))

    async def map_pages(
        self,
        messages: Messages,
        return_exceptions: bool = False,
        *,
        ahead: int = AHEAD,
        **options: Unpack[Options],
    ) -> AsyncGenerator[list[Any]]:
        """As `map`, in lists of whatever has arrived."""
        window = await self._open_window(messages, return_exceptions, ahead, options)
        filling = asyncio.create_task(_fill(window, messages))
        try:
            while page := await window.next_page():
                yield page
        finally:
            filling.cancel()
            await window.close()

    async def _open_window(
        self, messages: Messages, return_exceptions: bool, ahead: int, options: Options
    ) -> Window:
        if isinstance(messages, str | bytes | Mapping):
            kind = type(messages).__name__
            raise TypeError(f"map takes an iterable of messages; put a single {kind} in a list")
        if type(ahead) is not int or ahead < 1:
            raise BadRequest("bad_parameter", f"ahead: {ahead!r} is not a whole number above 0")
        return Window(
            self._transport,
            checked(options),
            self._open_maps,
            size=ahead,
            return_exceptions=return_exceptions,
        )


async def _fill(window: Window, messages: Messages) -> None:
    source = messages if isinstance(messages, AsyncIterable) else _as_async(messages)
    pause_at = time.monotonic() + LONGEST_READ
    try:
        async for message in source:
            window.put(message)
            if not await window.wait_for_room():
                return
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + LONGEST_READ
    except Exception as error:
        window.end(error)
    except asyncio.CancelledError:  # the map has ended, or its input awaited something cancelled
        window.end(RuntimeError("the map's input was cancelled before its end"))
        raise
    else:
        window.end()


async def _as_async(messages: Iterable[Any]) -> AsyncGenerator[Any]:
    for message in messages:
        yield message
