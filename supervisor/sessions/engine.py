"""Assembles the parts of sessions/ on one store, and starts and stops them.

The parts communicate in only two ways. They ask for changes through the commit queue, and the
engine tells them what each commit has done, whether this node made it or another.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from ..config import Settings, Worker
from ..core.errors import Error, StartError, stopping
from ..core.keys import worker_of
from ..core.records import Batch, Session
from ..core.urls import UrlSigner
from ..store.port import Hint, Store, StoreError
from ..store.read_pool import ReadPool
from .commit.committer import Committer
from .commit.queue import CommitQueue
from .commit.record import Commit
from .dispatch.scheduler import Scheduler
from .lease import Lease
from .maintenance import Maintenance
from .metrics import Metrics
from .rules.commands import Claim
from .rules.policy import Policy
from .streams.feeds import Feeds
from .streams.watcher import Watcher
from .waiting_room import WaitingRoom

_LAST_COMMIT = 5.0  # seconds that shutdown waits for the last commits, if the store is failing

type Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Engine:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        spool: Path,
        kill_workers_at: Callable[[float], None],
    ) -> None:
        self.policy = Policy(settings.limits)
        try:
            self.policy.set_totals(store.sessions.backlogs(), store.deliveries.backlogs())
            self.urls = UrlSigner(store.secret)
        except StoreError as error:
            raise StartError(f"can't read the store: {error}") from None
        self.store = store
        self.accepting = True
        # A removed worker's scheduler is closed but kept, as its runs may still be ending.
        self.schedulers: dict[str, Scheduler] = {}
        self.metrics = Metrics()
        self.read = ReadPool(store)
        self.commits = CommitQueue()
        self.feeds = Feeds(self._pace)
        self.lease = Lease(store, settings, self, kill_workers_at)
        self.committer = Committer(
            store, self.lease.node, self.policy, self.commits, self, self.feeds.stuck
        )
        self.waiting_room = WaitingRoom(self.commits, self.feeds, self.policy)
        self.maintenance = Maintenance(
            self.policy, self.lease, self.read, self.commits, self.committer
        )
        self._watcher = Watcher(self.read, self.feeds, self)
        self._spool = spool
        self._lapses = 0  # the lease's count of lapses when claims were last granted
        self._tasks: list[asyncio.Task[None]] = []

    def configure(self, workers: Mapping[str, Worker]) -> None:
        for name in self.schedulers.keys() - workers.keys():
            self.schedulers[name].close()
        for name, config in workers.items():
            if name not in self.schedulers:
                self.schedulers[name] = self._new_scheduler(name, config)
            self.schedulers[name].config, self.schedulers[name].is_open = config, True
        self.policy.workers = frozendict(workers)
        self.commits.look_for_work(workers)
        self.maintenance.workers_changed()

    def set_failure(self, worker: str, failure: str | None) -> None:
        """Records why none of the worker's processes will start. None clears the failure."""
        if failure != self.schedulers[worker].failure:
            self.schedulers[worker].failure = failure
            self.maintenance.workers_changed()

    async def start(self, spawn: Spawn) -> None:
        try:
            await self.lease.renew()
        except StoreError as error:
            raise StartError(f"can't write to the store: {error}") from None
        loop = asyncio.get_running_loop()

        def hinted(hint: Hint) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._watcher.hinted, hint)

        self.store.listen(self.lease.node, hinted)
        periodic = (task.run() for task in (*self.maintenance.tasks, self._watcher.task))
        self._tasks = list(map(spawn, (self.committer.run(), self.lease.keep(), *periodic)))

    def refuse_new_work(self) -> None:
        self.accepting = False
        self.waiting_room.refuse_all(stopping())
        for scheduler in self.schedulers.values():
            scheduler.close()

    async def stop(self) -> None:
        """Commits what is queued and gives up the lease. Call it once the processes have ended."""
        self.refuse_new_work()
        with contextlib.suppress(TimeoutError, Error, StoreError):
            async with asyncio.timeout(_LAST_COMMIT):
                if self._tasks and not self._tasks[0].done():
                    await self.commits.drain()
                await self.lease.give_up()
        self.feeds.close(stopping())
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    # Called by the committer (`CommitListener`).

    def wants(self, worker: str) -> int | None:
        scheduler = self.schedulers.get(worker)
        return scheduler.wanted() if scheduler and scheduler.is_open and self.lease.held else None

    def publish(self, commit: Commit) -> None:
        if commit.grants:
            # If the lease lapsed while these claims were being made, another node may release them
            # at any time.
            lapses, self._lapses = self._lapses, self.lease.lapses
            is_safe = lapses == self._lapses and self.lease.held
            for worker, grants in groupby(commit.grants, attrgetter("session.worker")):
                self.schedulers[worker].take(list(grants), commit.seconds, is_safe=is_safe)
        self.sessions_changed(commit.sessions.values(), commit.batches)
        for worker in commit.unclaimed & self.schedulers.keys():
            self.schedulers[worker].make_room()
        self.maintenance.note(commit)
        self.metrics.note(commit)

    def interrupt(self, claim: Claim) -> None:
        scheduler = self.schedulers[worker_of(claim.key)]
        if (run := scheduler.runs.get(claim.key)) and run.claim == claim:
            run.handle("claim_lost")

    def tell_waiters(self, key: str | None, error: Error) -> None:
        for feed in self.feeds.among(self.feeds if key is None else [key]):
            feed.fail(error)

    # Called by the watcher (`Listener`).

    def claimed_among(self, keys: Collection[str] | None) -> Iterator[str]:
        for scheduler in self.schedulers.values():
            yield from scheduler.runs if keys is None else scheduler.runs.keys() & keys

    def look_for_work(self, workers: Collection[str] | None) -> None:
        self.commits.look_for_work(self.schedulers if workers is None else workers)

    def sessions_changed(
        self, sessions: Collection[Session], batches: Mapping[str, Sequence[Batch]]
    ) -> None:
        self._watcher.read_again(self.feeds.publish(sessions, batches))
        self.waiting_room.sessions_changed(sessions)
        for session in sessions:
            if scheduler := self.schedulers.get(session.worker):
                scheduler.observe(session)

    # Called by the lease (`Holder`).

    def workers(self) -> tuple[list[str], list[str]]:
        known = self.policy.workers
        able = [
            n for n, config in known.items() if config.processes and not self.schedulers[n].failure
        ]
        return list(known), able

    def fence(self) -> None:
        for scheduler in self.schedulers.values():
            scheduler.fence()

    def _new_scheduler(self, name: str, config: Worker) -> Scheduler:
        return Scheduler(
            name,
            config,
            commits=self.commits,
            lease=self.lease,
            feeds=self.feeds,
            read=self.read,
            urls=self.urls,
            limits=self.policy.limits,
            spool=self._spool,
        )

    def _pace(self, key: str) -> None:
        if (scheduler := self.schedulers.get(worker_of(key))) and (run := scheduler.runs.get(key)):
            scheduler.pace(run)
