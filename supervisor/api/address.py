"""The addresses of a session and of a run, and the transport that they call.

An address checks its arguments and passes them to a `Transport`. `client.py` implements that over
HTTP, and `embedded.py` for a node in this process.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from datetime import datetime
from itertools import count, repeat
from typing import Any, Protocol, TypedDict, Unpack

from msgspec import Struct

from supervisord_lite.runtime import tracing
from supervisord_lite.runtime.durations import Duration, seconds_in
from supervisord_lite.runtime.errors import Violation
from supervisord_lite.runtime.events import DONE, TERMINAL
from supervisord_lite.runtime.values import Codec

from ..core.errors import BadRequest, MailboxFull
from ..core.idempotency import check_idempotency_key
from ..core.outcomes import refusal_of, result_of
from ..core.sending import IfBusy, check_if_busy, check_priority

UNLIMITED = 2**62
CODEC = Codec(message=UNLIMITED, nesting=400, session_name=UNLIMITED)  # the node applies its limits


class LoggedEvent(Struct, frozen=True):
    """An event as a session's log holds it. Times are seconds since 1970."""

    id: int
    name: str
    data: Any
    run: str
    occurred_at: float | None  # by the clock of the node that ran it
    recorded_at: float  # by the store's clock

    @property
    def terminal(self) -> bool:
        """Whether it is the run's `done`, `failed` or `cancelled`."""
        return self.name in TERMINAL


class Options(TypedDict, total=False):
    idempotency_key: str  # a repeat with the same key and message gets the same run
    timeout: Duration  # seconds, or like "30s", after which the run is failed
    deadline: datetime  # when the run is failed if it has not ended; it needs a time zone
    delay: Duration  # how long the message is held back
    at: datetime  # until when the message is held back; it needs a time zone
    priority: int  # higher goes first among the sessions that wait; 0 by default
    if_busy: IfBusy  # what to do if the session has open runs: "wait", "cancel" or "refuse"
    traceparent: str | None  # W3C trace context; by default, that of OpenTelemetry's current span


type Events = AsyncGenerator[LoggedEvent]
type Pages = AsyncGenerator[list[LoggedEvent]]


class Sending(Protocol):
    """Sends messages to one session, or as jobs. Durations in the options are in seconds."""

    async def send(self, message: Any, options: Options, *, wait_for_room: bool) -> str: ...

    async def ask(self, message: Any, options: Options) -> Any: ...

    def stream(self, message: Any, options: Options) -> Pages: ...


class Transport(Sending, Protocol):
    """Carries out the calls for one session, over HTTP or in this process."""

    def events(self, cursor: int | None, run: str | None, follow: bool) -> Pages: ...

    async def cancel(self, run: str | None) -> bool: ...

    async def signal(self, name: str, value: Any, run: str | None) -> str: ...

    async def run_page(self, run: str, steps_from: int | None) -> dict[str, Any]:
        """Returns the run and its first steps or, given `steps_from`, only the steps from there."""

    async def retry(self, run: str, fresh: bool) -> str: ...

    async def state(self) -> Any: ...

    async def delete(self) -> None: ...


class Recipient[T: Sending]:
    """The base of addresses that take messages: a session's, and a worker's for its jobs."""

    def __init__(self, transport: T) -> None:
        self._transport = transport

    async def tell(self, message: Any = None, **options: Unpack[Options]) -> bool:
        """Sends a message without waiting for room. Returns False if the mailbox is full."""
        try:
            await self._transport.send(message, checked(options), wait_for_room=False)
        except MailboxFull:
            return False
        return True

    async def send(self, message: Any = None, **options: Unpack[Options]) -> str:
        """Sends a message, waiting for room in the mailbox. Returns the run's id."""
        return await self._transport.send(message, checked(options), wait_for_room=True)

    async def ask(self, message: Any = None, **options: Unpack[Options]) -> Any:
        """Sends a message and returns the run's result. Raises RunFailed or RunCancelled."""
        return await self._transport.ask(message, checked(options))

    def stream(self, message: Any = None, **options: Unpack[Options]) -> Events:
        """Sends a message and gives the run's events, ending with the terminal one.

        Like any generator, it does nothing until it is iterated.
        """
        return one_by_one(self.stream_pages(message, **options))

    def stream_pages(self, message: Any = None, **options: Unpack[Options]) -> Pages:
        """As `stream`, in lists of whatever has arrived."""
        return self._transport.stream(message, checked(options))


class Address(Recipient[Transport]):
    """The address of a session, which need not exist yet. It holds no resources."""

    def events(
        self, after: int | None = None, *, run: str | None = None, follow: bool = False
    ) -> Events:
        """Yields the events after the id `after`, or all that are kept, until the session is idle.

        `run` limits them to one run. With `follow`, it keeps waiting for new events.
        """
        return one_by_one(self.event_pages(after, run=run, follow=follow))

    def event_pages(
        self, after: int | None = None, *, run: str | None = None, follow: bool = False
    ) -> Pages:
        """As `events`, in lists of whatever has arrived."""
        if after is not None and after < -1:
            raise BadRequest("bad_cursor", f"{after} is not an event's id")
        return self._transport.events(None if after is None else after + 1, run, follow)

    async def cancel(self, run: str | None = None) -> bool:
        """Cancels that run, or the current one. Returns False if there was nothing to cancel."""
        return await self._transport.cancel(_named(run))

    async def signal(self, name: str, value: Any = None, *, run: str | None = None) -> str:
        """Sends a signal to that run, or to the current one, and returns the run's id.

        The signal ends the run's `ctx.wait(name)`, even if that wait has not begun yet. Raises
        Conflict if no such run is open, or if this name was already signalled with another value.
        """
        return await self._transport.signal(name, value, _named(run))

    async def run_info(self, run: str) -> dict[str, Any]:
        """Returns the run's status, message, outcome and times, and all its steps."""
        info = await self._transport.run_page(run, None)
        following = info.pop("next_steps")
        while following:
            page = await self._transport.run_page(run, int(following.rpartition("=")[2]))
            info["steps"] += page["steps"]
            following = page["next_steps"]
        return info

    async def state(self) -> Any:
        """Returns the session's state as of the last commit, as JSON values."""
        return await self._transport.state()

    async def delete(self) -> None:
        """Cancels the session's runs, and deletes the session."""
        await self._transport.delete()


class RunAddress:
    """The address of a run, by its id alone. Its methods raise NotFound if there is no such run."""

    def __init__(self, id: str, find: Callable[[], Awaitable[Transport]]) -> None:
        """`find` returns the transport for the run's session."""
        if not (isinstance(id, str) and id and id.isprintable()):
            raise BadRequest("bad_parameter", f"{id!r} is not a run's id")
        self.id = id
        self._find = find

    async def result(self) -> Any:
        """Waits for the run to end, and returns its result. Raises RunFailed or RunCancelled."""
        info = await (await self._find()).run_page(self.id, None)
        if info["last_id"] is not None:  # a failed run is kept for longer than its events
            return result_of(info["status"], info["result" if info["status"] == DONE else "error"])
        async for page in self.event_pages():
            end = page[-1]
        return result_of(end.name, end.data)

    def events(self, after: int | None = None) -> Events:
        """Yields the run's events after the id `after`, or all, ending with the terminal one."""
        return one_by_one(self.event_pages(after))

    async def event_pages(self, after: int | None = None) -> Pages:
        """As `events`, in lists of whatever has arrived."""
        session = Address(await self._find())
        async with aclosing(session.event_pages(after, run=self.id)) as pages:
            async for page in pages:
                yield page

    async def cancel(self) -> bool:
        """Cancels the run. Returns False if it had already ended."""
        return await Address(await self._find()).cancel(self.id)

    async def signal(self, name: str, value: Any = None) -> None:
        """Sends a signal that ends the run's `ctx.wait(name)`, even if that has not begun yet."""
        await Address(await self._find()).signal(name, value, run=self.id)

    async def retry(self, *, fresh: bool = False) -> str:
        """Sends a dead letter's message again, and returns the new run's id. Raises Conflict.

        The new run continues from the last checkpoint and the finished steps, unless `fresh` is
        true.
        """
        return await (await self._find()).retry(self.id, fresh)

    async def info(self) -> dict[str, Any]:
        """Returns the run's worker, session, status, message, outcome and times, and its steps."""
        return await Address(await self._find()).run_info(self.id)


def encoded(message: Any) -> bytes:
    try:
        return CODEC.json(message, "the message", UNLIMITED)
    except Violation as error:
        raise refusal_of(error) from None


def checked_name(name: str) -> str:
    try:
        CODEC.check_session_name(name)
    except Violation as error:
        raise refusal_of(error) from None
    return name


def page_of(first_id: int, name: str, values: list[Any], *shared: Any) -> list[LoggedEvent]:
    """Makes an event of each value. `shared` is the run's id, `occurred_at` and `recorded_at`."""
    return list(map(LoggedEvent, count(first_id), repeat(name), values, *map(repeat, shared)))


async def one_by_one[T](pages: AsyncGenerator[list[T]]) -> AsyncGenerator[T]:
    async with aclosing(pages):
        async for page in pages:
            for item in page:
                yield item


def checked(options: Options) -> Options:
    if traceparent := tracing.parsed(options.pop("traceparent", None)) or tracing.current():
        options["traceparent"] = traceparent
    if not options:
        return options
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {unknown.pop()!r}")
    checked_time("deadline", options.get("deadline"))
    checked_time("at", options.get("at"))
    if (key := options.get("idempotency_key")) is not None:
        check_idempotency_key(key)
        if not key.isascii():
            raise BadRequest("bad_idempotency_key", "an idempotency key must be ASCII, for HTTP")
    if (priority := options.get("priority")) is not None:
        check_priority(priority)
    if (if_busy := options.get("if_busy")) is not None:
        check_if_busy(if_busy)
    # A negative delay is allowed, since a computed one may have passed. A negative timeout is a
    # mistake, so a numeric timeout is passed on unchanged, to be refused.
    if (timeout := options.get("timeout")) is not None and not isinstance(timeout, int | float):
        options["timeout"] = _seconds("timeout", timeout)
    if (delay := options.get("delay")) is not None:
        options["delay"] = _seconds("delay", delay)
    return options


def checked_time(name: str, when: datetime | None) -> datetime | None:
    if when is not None and not getattr(when, "tzinfo", None):
        raise BadRequest("bad_parameter", f"{name}: it must be a datetime with a time zone")
    return when


def _seconds(name: str, length: Duration) -> float:
    try:
        return seconds_in(length)
    except ValueError as error:
        raise BadRequest("bad_parameter", f"{name}: {error}") from None


def _named(run: str | None) -> str | None:
    """Refuses an empty id, as from an unset variable, which must not mean the current run."""
    if run == "":
        raise BadRequest("bad_parameter", "the run's id is empty; leave it out for the current run")
    return run
