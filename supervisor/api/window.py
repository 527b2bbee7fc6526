"""The jobs of one `map` that are under way: taken from its input, and not yet given back.

    input --put--> unsent --a batch in each request--> sent --a page in each request--> results

The caller puts messages in while there is room, and takes pages of results out. A task sends
whatever has been put in since its last request, so batches grow with the load, and a lone message
goes at once. A message is forgotten once it is sent, and only its run's id is kept.

Messages are numbered, and the map has one idempotency key. The node knows a job by the key, its
number and its body, so any batch can be sent again after a restart.

`put` and `end` may be called from a thread other than the loop's, so that a blocking caller's input
is read on its own thread. That takes no lock, as each counter is written by one side only.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched, islice, takewhile
from typing import Any, Protocol

from supervisord_lite.runtime.errors import error_of
from supervisord_lite.runtime.events import DONE

from ..core.errors import BadRequest, Error, Expired, MailboxFull, NotFound, TooLarge
from ..core.sending import MOST_AT_ONCE
from .address import Options, Sending, encoded

_BATCH = 250  # jobs; small enough not to delay the streams that share the batch's commit
_BATCH_BYTES = 2**20
_UNSENT_BYTES = 2**22
_SMALLEST_PAGE = 64  # runs, in a request for results
_MANY_JOBS = 250  # with more jobs under way than this, requests for results are spaced out
# Seconds.
_RESULTS_INTERVAL = 0.02  # between requests for results while many jobs are under way
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5  # between tries while the worker is at its limits
_CANCELLING = 5.0  # the timeout for each request of a closing map, as the node may be down


class JobTransport(Sending, Protocol):
    """Carries out the calls for one worker's jobs, over HTTP or in this process."""

    async def send_some(self, bodies: Sequence[bytes], first: int, options: Options) -> list[str]:
        """Sends jobs, numbered from `first`, until one is refused. Returns the accepted runs' ids.

        It raises the refusal only if no job was accepted.
        """

    async def outcomes(self, runs: Sequence[str]) -> list[tuple[str, Any]]:
        """Returns the status and the result or error of the first few runs, in order.

        It waits for the first to end, and gives an empty list if that takes long.
        """

    async def cancel_all(self, runs: Sequence[str]) -> None: ...


class Window:
    def __init__(
        self,
        jobs: JobTransport,
        options: Options,
        open_maps: OpenMaps,
        *,
        size: int,
        return_exceptions: bool,
    ) -> None:
        """Create the window on the event loop, and call `close` when the map ends."""
        self._jobs = jobs
        self._can_be_resumed = options.get("idempotency_key") is not None
        self._options = options.copy()
        if not self._can_be_resumed:
            self._options["idempotency_key"] = secrets.token_hex(16)
        self._size = size
        self._return_exceptions = return_exceptions
        self._open_maps = open_maps
        self._loop = asyncio.get_running_loop()
        # An error stands in the place of a message that could not be encoded, or was refused.
        self._unsent: deque[bytes | Error] = deque()
        self._sent: deque[str | Error] = deque()
        self._put_count = self._put_bytes = 0
        self._sent_count = self._sent_bytes = 0
        self._given_count = 0
        self._has_ended = False
        self._failure: Exception | None = None  # to raise after the results that came before it
        self._batch_bytes = _BATCH_BYTES
        self._page_size = _SMALLEST_PAGE
        self._ask_at = 0.0
        self._sender_sleeps = False
        self._more_input, self._more_sent, self._more_room = (asyncio.Event() for _ in range(3))
        self._closing: asyncio.Task[None] | None = None
        self._sender = self._loop.create_task(self._send_all())
        self._sender.add_done_callback(self._wake_all)
        open_maps.add(self)

    @property
    def wants_more(self) -> bool:
        """Whether the input is still open, and fewer than `size` jobs are under way."""
        return not self._has_ended and self._put_count - self._given_count < self._size

    @property
    def is_backed_up(self) -> bool:
        """Whether the messages that wait to be sent are over their memory limit."""
        return self._put_bytes - self._sent_bytes > _UNSENT_BYTES

    def put(self, message: Any) -> None:
        try:
            self._unsent.append(body := encoded(message))
            self._put_bytes += len(body)
        except BadRequest as error:
            self._unsent.append(error)
        self._put_count += 1
        self._wake_sender()

    def end(self, failure: Exception | None = None) -> None:
        """Says that the input has ended. `failure` is what it raised, if anything."""
        self._failure = self._failure or failure
        self._has_ended = True
        self._wake_sender()

    async def wait_for_room(self) -> bool:
        """Waits until the window can take a message. Returns False if it never will again."""
        while not self._has_ended and (self.is_backed_up or not self.wants_more):
            self._more_room.clear()
            await self._more_room.wait()
        return not self._has_ended

    async def next_page(self) -> list[Any] | None:
        """Returns the next results, or None after the last."""
        while True:
            if self._closing:
                raise RuntimeError("the map was ended, as its client or node was closed")
            if self._sent:
                if page := await self._take():
                    return page
            elif not self._sender.done():
                self._more_sent.clear()
                await self._more_sent.wait()
            elif self._failure:
                raise self._failure
            else:
                return None

    async def close(self) -> None:
        """Cancels the jobs whose results were not returned, unless the map can be resumed."""
        self._closing = self._closing or self._loop.create_task(self._cancel_rest())
        await asyncio.shield(self._closing)

    async def _take(self) -> list[Any]:
        """Removes and returns the next page of results.

        A page stops before a failure, so the failure is raised only after the earlier results have
        been returned.
        """
        if isinstance(first := self._sent[0], Error):
            if not self._return_exceptions:
                first.add_note(
                    f"This is for the map's message {self._given_count}, counting from 0."
                )
                raise first
            page: list[Any] = [first]
        else:
            page = await self._results()
        for _ in page:
            self._sent.popleft()
        self._given_count += len(page)
        self._more_room.set()
        return page

    async def _results(self) -> list[Any]:
        """Fetches the next results. A failure that is to be raised replaces its run in `_sent`."""
        if len(self._sent) > _MANY_JOBS:
            await asyncio.sleep(self._ask_at - self._loop.time())
        self._ask_at = self._loop.time() + _RESULTS_INTERVAL
        runs = list(map(str, takewhile(_is_run, islice(self._sent, self._page_size))))
        try:
            outcomes = await self._jobs.outcomes(runs)
        except NotFound as error:
            if error.reason != "unknown_run":
                raise
            problem = "was deleted, or expired before it was read; see its worker's keep_events"
            self._sent[0] = Expired("expired", f"the result of run {runs[0]} {problem}")
            return []
        self._page_size = min(max(len(outcomes) * 4, _SMALLEST_PAGE), MOST_AT_ONCE)
        page: list[Any] = []
        for status, data in outcomes:
            if status != DONE and not self._return_exceptions:
                self._sent[len(page)] = error_of(status, data)
                break
            page.append(data if status == DONE else error_of(status, data))
        return page

    async def _send_all(self) -> None:
        try:
            while not self._closing:
                # Keep this order, since another thread may call `put` and `end` at any moment.
                self._more_input.clear()
                self._sender_sleeps = True
                has_ended = self._has_ended
                if self._unsent:
                    self._sender_sleeps = False
                    self._note_sent(await self._send_next())
                elif has_ended:
                    return
                else:
                    await self._more_input.wait()
        except Exception as error:
            self._failure = error

    async def _send_next(self) -> Sequence[str | Error]:
        """Sends one batch. Returns the accepted runs' ids, or the error of its first message."""
        if isinstance(first := self._unsent[0], Error):
            return [first]
        pause = _FIRST_PAUSE
        while not self._closing:
            bodies = self._next_batch()
            try:
                return await self._jobs.send_some(bodies, self._sent_count, self._options)
            except MailboxFull:
                await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            except BadRequest as error:
                # The node or a proxy refused it.
                if isinstance(error, TooLarge) and len(bodies) > 1:
                    self._batch_bytes = sum(map(len, bodies)) // 2
                elif error.reason in ("too_large", "too_deep"):
                    return [error]
                else:
                    raise
        return []

    def _next_batch(self) -> list[bytes]:
        bodies: list[bytes] = []
        size = 0
        for place in range(min(len(self._unsent), _BATCH)):  # a deque that grows can't be iterated
            body = self._unsent[place]
            if isinstance(body, Error) or (bodies and size + len(body) > self._batch_bytes):
                break
            bodies.append(body)
            size += len(body)
        return bodies

    def _note_sent(self, runs: Sequence[str | Error]) -> None:
        for run in runs:
            if isinstance(body := self._unsent.popleft(), bytes):
                self._sent_bytes += len(body)
            self._sent.append(run)
            if isinstance(run, Error) and not self._return_exceptions:
                raise run  # the map ends there, so nothing after it is sent
        self._sent_count += len(runs)
        self._more_sent.set()
        self._more_room.set()

    def _wake_sender(self) -> None:
        if self._sender_sleeps:
            self._sender_sleeps = False
            self._loop.call_soon_threadsafe(self._more_input.set)

    def _wake_all(self, _: object) -> None:
        self._has_ended = True
        self._more_sent.set()
        self._more_room.set()

    async def _cancel_rest(self) -> None:
        self._more_input.set()
        try:
            with suppress(Error, TimeoutError):
                async with asyncio.timeout(0 if self._can_be_resumed else _CANCELLING):
                    await self._sender  # to learn the run ids of a batch that is being sent
            with suppress(Error, TimeoutError):
                runs = [] if self._can_be_resumed else list(map(str, filter(_is_run, self._sent)))
                for some in batched(runs, MOST_AT_ONCE, strict=False):
                    async with asyncio.timeout(_CANCELLING):
                        await self._jobs.cancel_all(some)
        finally:
            self._open_maps.discard(self)


class OpenMaps(set[Window]):
    """A client's or node's open maps. It closes them at its end, as `break` can leave one open."""

    async def close(self) -> None:
        await asyncio.gather(*(window.close() for window in self))


def _is_run(sent: str | Error) -> bool:
    return isinstance(sent, str)
