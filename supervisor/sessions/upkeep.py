"""The chores that no request sets off: deadlines, lost owners, dead workers and retention."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping

from ..config import Worker
from ..core.clocks import StoreTime
from ..core.errors import Unavailable
from ..core.records import Run, Session
from ..store.port import StoreError
from . import commands as do
from .pool import Pool, Services

_AT_ONCE = 500
_SWEEPS_AT_ONCE = 20
_HORIZON = 1.0  # seconds between looks for deadlines
_KEEP_OF_REMOVED_WORKERS = Worker(handler="").keep_events


class Chore:
    """Runs again after the seconds that it returns, or when it is woken."""

    def __init__(self, step: Callable[[], Awaitable[float]]) -> None:
        self._step = step
        self._woken = asyncio.Event()
        self.wake = self._woken.set

    async def run(self) -> None:
        while True:
            self._woken.clear()
            try:
                delay = await self._step()
            except (Unavailable, StoreError):
                delay = 0.25  # the committer reports the store's troubles
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._woken.wait()


class Upkeep:
    def __init__(self, services: Services, pools: Mapping[str, Pool]) -> None:
        self._services = services
        self._pools = pools
        self._read = services.reading
        self._store = services.reading.store
        self._ask = services.committer.ask
        self.served_elsewhere: set[str] = set()
        self.deadlines = Chore(self._end_overdue)
        self.owners = Chore(self._free_abandoned)
        self.workers = Chore(self._fail_hopeless)
        self.retention = Chore(self._sweep)
        self.chores = (self.deadlines, self.owners, self.workers, self.retention)

    def note(self, run: Run) -> None:
        """Call it for a run that was just accepted with a deadline."""
        if run.deadline and run.submitted and run.deadline - run.submitted < 2 * _HORIZON:
            self.deadlines.wake()

    async def _end_overdue(self) -> float:
        def due() -> tuple[StoreTime, list[Run]]:
            now = self._store.now()
            return now, self._store.runs.deadlines(now + _HORIZON, _AT_ONCE)

        now, runs = await self._read(due)
        waits = {run.id: run.deadline - now for run in runs if run.deadline is not None}
        overdue = [do.Stop(run.key, do.OVERDUE, run.id) for run in runs if waits[run.id] <= 0]
        await asyncio.gather(*map(self._ask, overdue))
        return 0 if overdue else min(waits.values(), default=_HORIZON)

    async def _free_abandoned(self) -> float:
        def abandoned() -> list[Session]:
            return self._store.sessions.abandoned(self._store.now(), _AT_ONCE)

        sessions = await self._read(abandoned)
        releases = (do.Release(do.Claim(session.key, session.claim), "") for session in sessions)
        await asyncio.gather(*map(self._ask, releases))
        return 0 if sessions else 0.25 if self._store.shared else 3600

    async def _fail_hopeless(self) -> float:
        """Fails the runs that no node will ever take."""
        store, capacity = self._store, self._services.committer.capacity
        now, nodes = await self._read(lambda: (store.now(), store.nodes.all()))
        others = [node for node in nodes if node.id != self._services.lease.node]
        known = {worker for node in others for worker in node.workers.split()}
        live = (node for node in others if now < node.expires_at)
        self.served_elsewhere = {worker for node in live for worker in node.serving.split()}
        if store.shared:
            capacity.backlogs = await self._read(store.sessions.backlogs)
        stops = []
        for worker in [worker for worker, backlog in capacity.backlogs.items() if backlog.runs]:
            pool = self._pools.get(worker)
            if pool is None and worker not in known:
                ending = do.Ending("failed", "worker_removed", f"{worker} is no longer configured")
            elif pool and pool.failure and worker not in self.served_elsewhere:
                ending = do.Ending("failed", "worker_failed", pool.failure)
            else:
                continue
            for session in await self._read(store.sessions.busy, worker, _AT_ONCE):
                stops.append(do.Stop(session.key, ending, count=_AT_ONCE))
        await asyncio.gather(*map(self._ask, stops))
        return 0 if stops else 2

    async def _sweep(self) -> float:
        store = self._store
        keeps = {worker: pool.config.keep_events for worker, pool in self._pools.items()}

        def sweepable() -> list[do.Sweep]:
            now, sweeps = store.now(), []
            for worker in store.sessions.workers():
                before = max(now + -keeps.get(worker, _KEEP_OF_REMOVED_WORKERS), StoreTime(0))
                keys = store.sessions.sweepable(worker, before, _SWEEPS_AT_ONCE)
                sweeps += [do.Sweep(key, before) for key in keys]
            return sweeps

        sweeps = await self._read(sweepable)
        began = asyncio.get_running_loop().time()
        for command in sweeps:
            await self._ask(command)
        compacting = await self._services.committer.call(store.compact)
        if sweeps or compacting:
            return asyncio.get_running_loop().time() - began  # half of the writer's time at most
        return min(max(min(keeps.values(), default=60) / 4, 0.25), 30)
