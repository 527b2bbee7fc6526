"""A node that runs inside an application."""

import asyncio
import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from typing import Any, Self, cast

from msgspec import json
from starlette.types import ASGIApp, Receive, Scope, Send

from supervisord_lite.runtime.values import decode_json

from .. import status
from ..assembly import assemble
from ..config import DEFAULT_FILE, Config, load
from ..core.errors import BadRequest, StartError, Unavailable
from ..core.keys import name_of, worker_of
from ..core.outcomes import result_of
from ..core.sending import Terms
from ..http.app import session_app
from ..http.formats import values_of
from ..http.sessions import Authorize, try_later
from ..sessions.service import Message, Reader, Sessions, messages
from .address import Address, Options, Pages, RunAddress, checked_name, page_of
from .finding import PAGE, Finder, Row, RowPages
from .jobs import WorkerAddress
from .window import OpenMaps

log = logging.getLogger("supervisord_lite")


class _Outbox(list[Message]):
    """The messages of one transaction.

    A task inherits the outbox with its context, and may outlive the transaction. So `open` is set
    to False when the transaction ends.
    """

    def __init__(self, outer: _Outbox | None) -> None:
        self.open = True
        # The run for each session and idempotency key.
        self.runs: dict[tuple[str, str], str] = {} if outer is None else outer.runs


class Supervisor(Finder):
    """A node that runs in the application's event loop. Use it with `async with`.

    It does not change signal handlers, logging or the event loop policy.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._node = assemble(config)
        self._entered = False
        self._outbox: ContextVar[_Outbox | None] = ContextVar("outbox", default=None)
        self._maps = OpenMaps()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str] = DEFAULT_FILE) -> Self:
        """Makes a Supervisor from a TOML file. Raises ConfigError."""
        return cls(load(path))

    async def __aenter__(self) -> Self:
        """Starts the node, or raises StartError.

        Messages are accepted at once, and wait for their worker to load.
        """
        if self._entered:  # a failed second start would take the first one down with it
            raise StartError("this Supervisor is running already; enter it once, and share it")
        if self._node.stopping:
            self._node = assemble(self._config)
        self._entered = True
        try:
            await self._node.start()
        except BaseException:
            self._entered = False
            raise
        self._watch = asyncio.create_task(self._stop_when_due())
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._maps.close()
        finally:
            self._node.should_stop.set()
            try:
                await self._watch
            finally:
                self._entered = False

    @property
    def url(self) -> str | None:
        """The URL of the node's own HTTP server, or None if `listen` is "off"."""
        return self._node.url

    @property
    def token(self) -> str | None:
        return self._node.token

    def dashboard_link(self) -> str | None:
        """Returns a new link that signs a browser in, or None if `listen` is "off"."""
        return self._node.sign_in_link()

    def session(self, worker: str, name: str) -> Address:
        return Address(_Local(self, worker, checked_name(name)))

    def worker(self, name: str) -> WorkerAddress:
        return WorkerAddress(_LocalJobs(self, name), self._maps)

    def run(self, id: str) -> RunAddress:
        async def find() -> _Local:
            key = await self._node.sessions.queries.key_of_run(id)
            return _Local(self, worker_of(key), name_of(key))

        return RunAddress(id, find)

    def _session_pages(self, worker: str, prefix: str) -> RowPages:
        self._node.sessions.check_worker(worker)
        return _list_pages(partial(self._node.sessions.lists.sessions, worker, prefix))

    def _run_pages(
        self, worker: str | None, status: str | None, since: datetime | None
    ) -> RowPages:
        if worker is not None:
            self._node.sessions.check_worker(worker)
        workers = None if worker is None else [worker]
        earliest = since.timestamp() if since else None
        return _list_pages(partial(self._node.sessions.lists.runs, workers, status, earliest))

    async def status(self) -> list[dict[str, Any]]:
        """Returns the rows that `status --json` prints."""
        return await status.rows(self._node)

    def asgi(self, *, authorize: Authorize) -> ASGIApp:
        """Returns an ASGI application with the routes for sessions, jobs and chat formats.

        It can be made and mounted before the node starts.

        `authorize(request, worker, session)` says whether a request may use a session.
        """
        apps: dict[Sessions, ASGIApp] = {}

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                sessions = self._node.sessions
            except Unavailable as error:
                return await try_later(scope, error)(scope, receive, send)
            if sessions not in apps:
                apps.clear()
                apps[sessions] = session_app(sessions, authorize)
            return await apps[sessions](scope, receive, send)

        return app

    @asynccontextmanager
    async def transaction(self, connection: object = None) -> AsyncIterator[None]:
        """Accepts the messages sent in the block together at its end, or none if it raises.

        Given a psycopg connection to the store's database, they commit with its transaction.
        """
        outbox = _Outbox(outer := self._open_outbox())
        if connection is not None:
            if outer is not None:
                raise BadRequest(
                    "bad_connection", "give the connection to the outermost transaction"
                )
            self._node.sessions.check_connection(connection)
        token = self._outbox.set(outbox)
        try:
            yield
        finally:
            outbox.open = False
            self._outbox.reset(token)
        if outer is not None and outer.open:
            outer += outbox
        elif outbox:
            await self._node.sessions.send_together(outbox, connection)

    def _open_outbox(self) -> _Outbox | None:
        outbox = self._outbox.get()
        return outbox if outbox is not None and outbox.open else None

    async def _stop_when_due(self) -> None:
        try:
            await self._node.should_stop.wait()
            if self._node.failure:
                log.error("stopping: %s", self._node.failure)
        finally:
            await self._node.stop()


class _LocalSending(ABC):
    def __init__(self, supervisor: Supervisor, worker: str) -> None:
        self._supervisor = supervisor
        self._worker = worker

    async def send(self, message: Any, options: Options, *, wait_for_room: bool) -> str:
        addressed = self._addressed(message, options)
        if (outbox := self._supervisor._open_outbox()) is not None:
            outbox.append(addressed)
            if addressed.idempotency is None:
                return addressed.run
            addressed.run = outbox.runs.setdefault(
                (addressed.key, addressed.idempotency), addressed.run
            )
            earlier = await self._sessions.queries.run_with_key(
                addressed.key, addressed.idempotency
            )
            return earlier.id if earlier else addressed.run
        return (await self._sessions.send(addressed, math.inf if wait_for_room else 0)).id

    async def ask(self, message: Any, options: Options) -> Any:
        self._check_outside_transaction()
        end = await self._sessions.ask(self._addressed(message, options), math.inf)
        return result_of(end.name, decode_json(end.data))

    async def stream(self, message: Any, options: Options) -> Pages:
        self._check_outside_transaction()
        addressed = self._addressed(message, options)
        with self._sessions.reader(addressed.key) as reader:
            await self._sessions.stream(reader, addressed, math.inf)
            del addressed  # the message may be large, and the stream may last long
            async for page in _pages(reader):
                yield page

    @property
    def _sessions(self) -> Sessions:
        return self._supervisor._node.sessions

    @abstractmethod
    def _addressed(self, message: Any, options: Options) -> Message: ...

    def _check_outside_transaction(self) -> None:
        if self._supervisor._open_outbox() is not None:
            problem = "nothing runs until the transaction ends; use tell() or send() inside it"
            raise BadRequest("in_transaction", problem)


class _LocalJobs(_LocalSending):
    async def send_some(self, bodies: Sequence[bytes], first: int, options: Options) -> list[str]:
        self._check_outside_transaction()
        sessions = self._sessions
        sessions.check_worker(self._worker)
        batch = messages.batch(self._worker, bodies, first, _terms(options), sessions.limits.codec)
        return [run.id for run in await sessions.send_some(batch)]

    async def outcomes(self, runs: Sequence[str]) -> list[tuple[str, Any]]:
        ended = await self._sessions.outcomes(runs)
        return [(run.status, decode_json(run.data or b"null")) for run in ended]

    async def cancel_all(self, runs: Sequence[str]) -> None:
        await self._sessions.cancel_all(runs)

    def _addressed(self, message: Any, options: Options) -> Message:
        self._sessions.check_worker(self._worker)
        return messages.job(self._worker, self._sessions.encode(message), _terms(options))


class _Local(_LocalSending):
    def __init__(self, supervisor: Supervisor, worker: str, name: str) -> None:
        super().__init__(supervisor, worker)
        self._name = name

    async def events(self, cursor: int | None, run: str | None, follow: bool) -> Pages:
        self._check_outside_transaction()
        with self._sessions.reader(self._key) as reader:
            await reader.seek(cursor, run, follow=follow)
            async for page in _pages(reader):
                yield page

    async def cancel(self, run: str | None) -> bool:
        return await self._sessions.cancel(self._key, run) is not None

    async def signal(self, name: str, value: Any, run: str | None) -> str:
        self._check_outside_transaction()
        return (await self._sessions.signal(self._key, name, self._sessions.encode(value), run)).id

    async def run_page(self, run: str, steps_from: int | None) -> dict[str, Any]:
        queries, key = self._sessions.queries, self._key
        if steps_from is None:
            view = await queries.describe_run(key, run)
        else:
            view = await queries.steps(key, run, steps_from)
        return dict(decode_json(json.encode(view)))

    async def retry(self, run: str, fresh: bool) -> str:
        self._check_outside_transaction()
        return (await self._sessions.retry(self._key, run, fresh=fresh)).id

    async def state(self) -> Any:
        return await self._sessions.queries.state(self._key)

    async def delete(self) -> None:
        self._check_outside_transaction()
        await self._sessions.delete(self._key)

    @property
    def _key(self) -> str:
        return self._sessions.key(self._worker, self._name)

    def _addressed(self, message: Any, options: Options) -> Message:
        return messages.to_session(self._key, self._sessions.encode(message), _terms(options))


def _terms(options: Options) -> Terms:
    deadline, at = options.get("deadline"), options.get("at")
    return Terms(
        idempotency=options.get("idempotency_key"),
        timeout=cast("float | None", options.get("timeout")),  # the address has parsed it
        deadline=deadline.timestamp() if deadline else None,
        delay=cast("float | None", options.get("delay")),
        at=at.timestamp() if at else None,
        priority=options.get("priority") or 0,
        if_busy=options.get("if_busy") or "wait",
        traceparent=options.get("traceparent"),
    )


async def _pages(reader: Reader) -> Pages:
    while (batches := await reader.next()) is not None:
        for batch in batches:
            times = batch.occurred_at, batch.recorded_at
            page = page_of(batch.first_id, batch.name, values_of(batch), batch.run, *times)
            if not reader.paced:
                yield page
                continue
            for event in page:  # so that the paced handler advances as each event is taken
                yield [event]
                reader.taken(event.id + 1)


async def _list_pages(
    page_after: Callable[[str | None, int], Awaitable[tuple[list[Row], str | None]]],
) -> RowPages:
    cursor = None
    while True:
        rows, cursor = await page_after(cursor, PAGE)
        yield decode_json(json.encode(rows))
        if cursor is None:
            return
