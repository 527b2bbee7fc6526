"""Shares a client's connections between any number of calls.

HTTP/1.1 needs a connection for each request that is under way.

A *brief* request is one that the node answers without waiting for a run. Brief requests have a few
connections of their own, so a cancel never waits behind the runs that it would end. A *lasting*
request waits for a run or for room in a mailbox, perhaps for ever. Lasting requests start a few at
a time, and each keeps its connection for as long as there are descriptors to spare, here and on the
node. When descriptors run short they take turns: the oldest request is interrupted so that a
waiting one can start, and its caller repeats it. That is safe because a message has an idempotency
key and a stream has a cursor.
"""

import asyncio
import math
import resource
import time
from collections import deque
from collections.abc import Awaitable, Callable

lazy import psutil

from .connection import Connection, Head, Request

_BRIEF_AT_ONCE = 32
_STARTING_AT_ONCE = 128
_FEWEST_LASTING = 16
_INITIAL_LIMIT = 64  # the limit on lasting requests until the descriptors have been counted
_IDLE_KEPT = 128
_SLOW_UPLOAD = 2**14  # bytes a second; a turn is long enough for its body at this rate

# Seconds.
_REVIEW_EVERY = 0.1
_STARTED_AFTER = 1.0  # a request with no answer by then is assumed to be waiting for mailbox room
_TURN = 5.0
_SHORT_TURN = 0.5  # a stream's turn, while a request that has had no turn yet is stuck
_NODE_FULL_FOR = 60.0

type OnClose = Callable[[Exchange, Connection | None], Awaitable[None]]


class Interrupted(Exception):
    """The request lost its connection to a waiting request. The caller should repeat it."""


class Exchange:
    """One request and its answer, which hold a connection until `aclose`."""

    head: Head
    content: bytes  # set by `read_all`

    def __init__(self, request: Request, on_close: OnClose) -> None:
        self._connection: Connection | None = None
        self.is_answered = False
        self.turn_began = 0.0
        self._on_close = on_close
        self._upload_time = len(request.body) / _SLOW_UPLOAD
        self._waiting: asyncio.Timeout | None = None
        self._finishing: asyncio.Task[None] | None = None
        self._is_interrupted = False

    @property
    def is_success(self) -> bool:
        return self.head.status < 300

    async def send(self, connection: Connection, request: Request) -> None:
        self._connection = connection
        self.head = await self._wait(connection.send, request)
        self.is_answered = True

    async def read(self) -> bytes:
        """Returns the next part of the response's body, or b"" at its end."""
        assert self._connection
        return await self._wait(self._connection.read)

    async def read_all(self) -> None:
        chunks = []
        while chunk := await self.read():
            chunks.append(chunk)
        self.content = b"".join(chunks)

    def renew_turn(self) -> None:
        self.turn_began = time.monotonic()

    def has_had_its_turn(self, now: float, *, short: bool) -> bool:
        if not self.is_answered:
            return now - self.turn_began > _TURN + self._upload_time
        return now - self.turn_began > (_SHORT_TURN if short else _TURN)

    def interrupt(self) -> None:
        self._is_interrupted = True
        if self._waiting:
            self._waiting.reschedule(0)
        elif self._connection:  # its caller is busy elsewhere, and may never come back
            self._finishing = asyncio.create_task(self._connection.finish())

    async def aclose(self) -> None:
        connection, self._connection = self._connection, None
        try:
            if connection:
                await (self._finishing or connection.finish())
        finally:
            await self._on_close(self, connection)

    async def _wait[T, *Ts](self, step: Callable[[*Ts], Awaitable[T]], *arguments: *Ts) -> T:
        """Awaits one operation on the connection, in a way that `interrupt` can end."""
        if not self._is_interrupted:
            try:
                async with asyncio.timeout(None) as self._waiting:
                    result = await step(*arguments)
            except TimeoutError:
                if not self._is_interrupted:
                    raise
            finally:
                self._waiting = None
        if self._is_interrupted:
            raise Interrupted
        return result


class Connections:
    def __init__(self, new_connection: Callable[[], Connection]) -> None:
        self._new_connection = new_connection
        self._all: set[Connection] = set()
        self._idle: list[Connection] = []
        self._brief = asyncio.Semaphore(_BRIEF_AT_ONCE)
        self._is_closed = False
        self.turns = Turns()

    async def send(self, request: Request, *, lasting: bool, again: bool) -> Exchange:
        """Sends the request, and returns once the response's head has arrived.

        `again` means that the request was interrupted before, so it queues behind new requests.
        """
        exchange = Exchange(request, self._end_lasting if lasting else self._end_brief)
        if not lasting:
            await self._brief.acquire()
        try:
            if lasting:
                await self.turns.enter(exchange, again=again)
            await exchange.send(self._take(), request)
        except BaseException:
            await exchange.aclose()
            raise
        self.turns.started(exchange)
        return exchange

    async def aclose(self) -> None:
        self._is_closed = True
        while self._all:
            await self._all.pop().aclose()

    def _take(self) -> Connection:
        if self._is_closed:
            raise RuntimeError("the client is closed")
        if self._idle:
            return self._idle.pop()
        self._all.add(connection := self._new_connection())
        return connection

    async def _end_lasting(self, exchange: Exchange, connection: Connection | None) -> None:
        self.turns.leave(exchange)
        await self._give_back(connection)

    async def _end_brief(self, exchange: Exchange, connection: Connection | None) -> None:
        self._brief.release()
        await self._give_back(connection)

    async def _give_back(self, connection: Connection | None) -> None:
        if connection is None:
            return
        if len(self._idle) < _IDLE_KEPT and not self._is_closed:
            self._idle.append(connection)
        else:
            self._all.discard(connection)
            await connection.aclose()


class Turns:
    """Decides which lasting requests have a connection."""

    def __init__(self) -> None:
        self._holding: dict[Exchange, None] = {}  # oldest first
        self._starting: set[Exchange] = set()
        self._new: deque[tuple[Exchange, asyncio.Future[None]]] = deque()
        self._again: deque[tuple[Exchange, asyncio.Future[None]]] = deque()
        self._limit = _INITIAL_LIMIT
        self._has_counted = False
        self._limit_on_node = 0
        self._node_full_at = -math.inf
        self._freed_at = -math.inf  # when a request last ended within its turn
        self._timer: asyncio.TimerHandle | None = None

    async def enter(self, exchange: Exchange, *, again: bool) -> None:
        """Waits for the exchange's turn. Call `leave` afterwards, even if this is cancelled."""
        turn = asyncio.get_running_loop().create_future()
        (self._again if again else self._new).append((exchange, turn))
        if not self._has_counted and len(self._holding) >= self._limit:
            self._update_limit(time.monotonic())
        self._admit()
        await turn

    def started(self, exchange: Exchange) -> None:
        self._starting.discard(exchange)
        self._admit()

    def leave(self, exchange: Exchange) -> None:
        if exchange in self._holding:
            del self._holding[exchange]
            if exchange.is_answered and exchange.is_success:
                self._freed_at = time.monotonic()
        self.started(exchange)

    def node_is_full(self) -> None:
        """Lowers the limit on lasting requests, so that the node has a connection for a cancel."""
        now = time.monotonic()
        if now - self._node_full_at > _TURN:  # refusals come in bursts
            self._node_full_at, self._limit_on_node = now, len(self._holding) * 3 // 4
            self._review_soon()

    def _admit(self) -> None:
        while line := self._new or self._again:
            if len(self._holding) >= self._limit or len(self._starting) >= _STARTING_AT_ONCE:
                self._review_soon()
                return
            exchange, turn = line.popleft()
            if not turn.cancelled():
                exchange.renew_turn()
                self._holding[exchange] = None
                self._starting.add(exchange)
                turn.set_result(None)

    def _review_soon(self) -> None:
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_REVIEW_EVERY, self._review)

    def _review(self) -> None:
        self._timer, now = None, time.monotonic()
        self._starting = {one for one in self._starting if now - one.turn_began < _STARTED_AFTER}
        self._update_limit(now)
        waiting = min(len(self._new) + len(self._again), _STARTING_AT_ONCE)
        if (excess := len(self._holding) + waiting - self._limit) > 0:
            # While requests are ending by themselves, interruptions would only add to a busy node's
            # work.
            is_stuck = bool(self._new) and now - self._freed_at > _SHORT_TURN
            short = is_stuck or len(self._holding) > self._limit
            due = [one for one in self._holding if one.has_had_its_turn(now, short=short)]
            for exchange in due[:excess]:
                del self._holding[exchange]
                exchange.interrupt()
        if len(self._holding) > self._limit:
            self._review_soon()
        self._admit()

    def _update_limit(self, now: float) -> None:
        # Half of what is spare, since other clients in this process see the same descriptors.
        room = len(self._holding) + _spare_descriptors() // 2
        if now - self._node_full_at < _NODE_FULL_FOR:
            room = min(room, self._limit_on_node)
        self._limit = max(room, _FEWEST_LASTING)
        self._has_counted = True


def _spare_descriptors() -> int:
    """Returns how many more descriptors lasting requests may use, which can be negative.

    A quarter of the limit is left for brief requests and the rest of the program.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        return limit * 3 // 4 - psutil.Process().num_fds()
    except OSError, psutil.Error:  # counting needs a descriptor too, and there may be none
        return -limit // 4
