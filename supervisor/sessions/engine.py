"""Puts the session machinery together on one store, and starts and stops it."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

from ..config import Settings, Worker
from ..core.errors import StartError, Unavailable, stopping
from ..core.records import worker_of
from ..store.port import Store, StoreError
from .committer import Committer
from .feeds import Feeds
from .intake import Intake
from .lease import Lease
from .ledger import Ledger, Want
from .links import Links
from .mailboxes import Capacity
from .pool import Pool, Services
from .reading import Reading
from .upkeep import Upkeep
from .watcher import Watcher

_LAST_COMMIT = 5.0  # seconds that a stop waits for a store that is failing

type Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Engine:
    def __init__(self, store: Store, settings: Settings, spool: Path) -> None:
        try:
            backlogs, self.links = store.sessions.backlogs(), Links(store.secret())
        except StoreError as error:
            raise StartError(f"can't read the store: {error}") from None
        self.store = store
        self.limits = settings.limits
        self.pools: dict[str, Pool] = {}  # of the workers that are configured
        self.accepting = True
        self.on_commit: Callable[[Ledger], None] = lambda ledger: None
        self.lease = Lease(store, settings)
        self.lease.on_lapse = self._fence
        self.lease.workers = self._workers
        self.reading = Reading(store)
        self.feeds = Feeds(self._pace)
        capacity = Capacity(self.limits, {}, backlogs)
        self.committer = Committer(store, self.lease.node, capacity, self._wants, self._committed)
        self.committer.loop_is_needed = lambda: any(p.is_hurried for p in self.pools.values())
        self.intake = Intake(self.committer, self.feeds)
        self._services = Services(
            self.committer,
            self.reading,
            self.feeds,
            self.intake,
            self.lease,
            self.links,
            self.limits,
            spool,
        )
        self._all_pools: dict[str, Pool] = {}  # a removed worker's runs may still be ending
        self._watcher = Watcher(self._services, self._all_pools)
        self.upkeep = Upkeep(self._services, self.pools)
        self._tasks: list[asyncio.Task[None]] = []

    def configure(self, workers: Mapping[str, Worker]) -> None:
        for name in self.pools.keys() - workers.keys():
            self.pools.pop(name).close()
        for name, config in workers.items():
            pool = self.pools[name] = self._all_pools.get(name) or Pool(config, self._services)
            pool.config, pool.open = config, True
        self._all_pools.update(self.pools)
        self.committer.capacity.mailboxes = {name: w.mailbox for name, w in workers.items()}
        self.committer.look_for_work(workers)
        self.upkeep.workers.wake()
        self.upkeep.retention.wake()

    async def start(self, spawn: Spawn) -> None:
        try:
            await self.lease.renew()
        except StoreError as error:
            raise StartError(f"can't write to the store: {error}") from None
        loop = asyncio.get_running_loop()

        def hinted(hint: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._watcher.hinted, hint)

        self.store.listen(self.lease.node, hinted)
        chores = (chore.run() for chore in (*self.upkeep.chores, self._watcher.chore))
        self._tasks = list(map(spawn, (self.committer.run(), self.lease.keep(), *chores)))

    def refuse_new_work(self) -> None:
        self.accepting = False
        self.intake.refuse_all(stopping())
        for pool in self._all_pools.values():
            pool.close()

    async def stop(self) -> None:
        """Call it once the processes have ended."""
        self.refuse_new_work()
        with contextlib.suppress(TimeoutError, Unavailable, StoreError):
            async with asyncio.timeout(_LAST_COMMIT):
                if self._tasks and not self._tasks[0].done():
                    await self.committer.drain()
                await self.lease.give_up()
        self.feeds.close(stopping())
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _wants(self) -> dict[str, Want]:
        pools = self.pools.items() if self.lease.held else ()
        return {name: want for name, pool in pools if (want := pool.want)}

    def _committed(self, ledger: Ledger) -> None:
        self._watcher.committed(ledger)
        self.upkeep.expect_deadline(ledger.books.soonest_deadline)
        self.on_commit(ledger)

    def _workers(self) -> tuple[list[str], list[str]]:
        able = (name for name, p in self.pools.items() if p.config.processes and not p.failure)
        return list(self.pools), list(able)

    def _fence(self) -> None:
        for pool in self._all_pools.values():
            pool.fence()

    def _pace(self, key: str) -> None:
        if (pool := self._all_pools.get(worker_of(key))) and (turn := pool.turns.get(key)):
            turn.pace()
