"""The client for code that is not async: an AsyncClient that runs on a thread of its own.

A fork has none of its parent's threads, and must not use its connections. So each process that uses
a client gets a thread and an AsyncClient of its own, and an address looks them up at each call.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Self, Unpack

from .address import Address, LoggedEvent, Options, Recipient, RunAddress, checked_time
from .client import AsyncClient
from .finding import Row
from .jobs import AHEAD, LONGEST_READ, WorkerAddress
from .window import Window


class Client:
    """The blocking form of AsyncClient. It can be shared between threads, and with forks."""

    def __init__(self, url: str, token: str | None = None, *, patience: float = 60) -> None:
        self._make = partial(AsyncClient, url, token, patience=patience)
        # The loops by pid. A fork keeps its parent's entry alive, because finalizing that could
        # disturb the descriptors that the two processes share.
        self._loops = {os.getpid(): _LoopThread(self._make())}

    @property
    def _loop(self) -> _LoopThread:
        if (pid := os.getpid()) not in self._loops:
            made = _LoopThread(self._make())
            if self._loops.setdefault(pid, made) is not made:  # another thread was quicker
                made.close()
        return self._loops[pid]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._loop.close()

    def session(self, worker: str, name: str) -> BlockingAddress:
        return BlockingAddress(self, lambda client: client.session(worker, name))

    def worker(self, name: str) -> BlockingWorkerAddress:
        return BlockingWorkerAddress(self, lambda client: client.worker(name))

    def run(self, id: str) -> BlockingRunAddress:
        return BlockingRunAddress(self, lambda client: client.run(id))

    def sessions(self, worker: str, prefix: str = "") -> Generator[Row]:
        return self._loop.iterate(self._loop.client._session_pages(worker, prefix))

    def runs(
        self, worker: str | None = None, status: str | None = None, since: datetime | None = None
    ) -> Generator[Row]:
        pages = self._loop.client._run_pages(worker, status, checked_time("since", since))
        return self._loop.iterate(pages)


class _LoopThread:
    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self._pid = os.getpid()
        self._is_open = True
        self._submitting = threading.RLock()  # so that no work is submitted after the shutdown
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if os.getpid() != self._pid:
            work.close()
            raise RuntimeError("this iterator was made before a fork; make another in this process")
        with self._submitting:
            if self._is_open:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise RuntimeError("the client is closed")

    def run[T](self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    def iterate[T](self, pages: AsyncGenerator[list[T]]) -> Generator[T]:
        """Iterates over the pages' items. If it is abandoned, the loop's hook closes `pages`."""

        async def next_page() -> list[T] | None:
            return await anext(pages, None)

        while (page := self.run(next_page())) is not None:
            yield from page

    def close(self) -> None:
        with self._submitting:
            was_open, self._is_open = self._is_open, False
        if was_open:
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _shut_down(self) -> None:
        await self.client._maps.close()  # before cancelling the tasks, since closing needs them
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_asyncgens()
        await self.client.aclose()
        await self._loop.shutdown_default_executor()


class _Blocking[T]:
    """Wraps the async address that `find` gives."""

    def __init__(self, client: Client, find: Callable[[AsyncClient], T]) -> None:
        self._client = client
        self._find = find
        find(self._loop.client)  # so that a bad name is refused at once

    @property
    def _loop(self) -> _LoopThread:
        return self._client._loop

    @property
    def _address(self) -> T:
        return self._find(self._loop.client)


class _BlockingRecipient[T: Recipient[Any]](_Blocking[T]):
    def tell(self, message: Any = None, **options: Unpack[Options]) -> bool:
        return self._loop.run(self._address.tell(message, **options))

    def send(self, message: Any = None, **options: Unpack[Options]) -> str:
        return self._loop.run(self._address.send(message, **options))

    def ask(self, message: Any = None, **options: Unpack[Options]) -> Any:
        return self._loop.run(self._address.ask(message, **options))

    def stream(self, message: Any = None, **options: Unpack[Options]) -> Iterator[LoggedEvent]:
        return self._loop.iterate(self._address.stream_pages(message, **options))


class BlockingAddress(_BlockingRecipient[Address]):
    """The blocking form of Address."""

    def events(
        self, after: int | None = None, *, run: str | None = None, follow: bool = False
    ) -> Iterator[LoggedEvent]:
        return self._loop.iterate(self._address.event_pages(after, run=run, follow=follow))

    def cancel(self, run: str | None = None) -> bool:
        return self._loop.run(self._address.cancel(run))

    def signal(self, name: str, value: Any = None, *, run: str | None = None) -> str:
        return self._loop.run(self._address.signal(name, value, run=run))

    def run_info(self, run: str) -> dict[str, Any]:
        return self._loop.run(self._address.run_info(run))

    def state(self) -> Any:
        return self._loop.run(self._address.state())

    def delete(self) -> None:
        self._loop.run(self._address.delete())


class BlockingWorkerAddress(_BlockingRecipient[WorkerAddress]):
    """The blocking form of WorkerAddress."""

    def map(
        self,
        messages: Iterable[Any],
        return_exceptions: bool = False,
        *,
        ahead: int = AHEAD,
        **options: Unpack[Options],
    ) -> Generator[Any]:
        """As WorkerAddress.map. `messages` is read on the caller's thread, as a cursor may need."""
        loop, source = self._loop, iter(messages)
        window = loop.run(self._address._open_window(messages, return_exceptions, ahead, options))
        coming = loop.start(window.next_page())
        try:
            while True:
                self._fill(window, source, coming)
                if not (page := coming.result()):
                    return
                coming = loop.start(window.next_page())
                yield from page
        except Exception:
            loop.run(window.close())
            raise
        finally:
            # Don't wait here, since the garbage collector may run this on the loop's own thread.
            with suppress(RuntimeError):  # the client is closed, and so is the window
                coming.cancel()
                loop.start(window.close())

    def _fill(self, window: Window, source: Iterator[Any], coming: Future[Any]) -> None:
        """Reads input until the window is full or, if it is slow, until results are ready."""
        pause_at = time.monotonic() + LONGEST_READ
        while window.wants_more and not (time.monotonic() > pause_at and coming.done()):
            if window.is_backed_up and not self._loop.run(window.wait_for_room()):
                return
            try:
                window.put(next(source))
            except StopIteration:
                window.end()
            except Exception as error:
                window.end(error)


class BlockingRunAddress(_Blocking[RunAddress]):
    """The blocking form of RunAddress."""

    @property
    def id(self) -> str:
        return self._address.id

    def result(self) -> Any:
        return self._loop.run(self._address.result())

    def events(self, after: int | None = None) -> Iterator[LoggedEvent]:
        return self._loop.iterate(self._address.event_pages(after))

    def cancel(self) -> bool:
        return self._loop.run(self._address.cancel())

    def signal(self, name: str, value: Any = None) -> None:
        self._loop.run(self._address.signal(name, value))

    def retry(self, *, fresh: bool = False) -> str:
        return self._loop.run(self._address.retry(fresh=fresh))

    def info(self) -> dict[str, Any]:
        return self._loop.run(self._address.info())
