"""The chores that no request sets off: deadlines, lost owners, dead workers and retention."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..config import Worker
from ..core.clocks import StoreTime
from ..core.errors import Unavailable
from ..core.records import Node, Run, Session
from ..store.port import StoreError
from . import commands as do
from .pool import Pool, Services
from .retention import SESSIONS_AT_ONCE

_AT_ONCE = 500
_COMPACTIONS = 64  # after one step of a sweep, at most
_HORIZON = 1.0  # seconds between looks for deadlines
_HELD_UP = 0.25  # seconds after which a chore goes on without a session that is locked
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
            except Unavailable, StoreError:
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
        self._asked: set[tuple[type, str]] = set()  # commands not yet answered, by kind and subject
        self._unknown_since: dict[str, float] = {}  # by worker
        self.served_elsewhere: set[str] = set()
        self.deadlines = Chore(self._end_overdue)
        self.owners = Chore(self._free_abandoned)
        self.workers = Chore(self._fail_hopeless)
        self.retention = Chore(self._sweep)
        self.chores = (self.deadlines, self.owners, self.workers, self.retention)

    def expect_deadline(self, seconds: float) -> None:
        if seconds < 2 * _HORIZON:
            self.deadlines.wake()

    async def _end_overdue(self) -> float:
        def due() -> tuple[StoreTime, list[Run]]:
            now = self._store.now()
            return now, self._store.runs.deadlines(now + _HORIZON, _AT_ONCE)

        now, runs = await self._read(due)
        waits = {run.id: run.deadline - now for run in runs if run.deadline is not None}
        overdue = {r.id: do.Stop(r.key, do.OVERDUE, r.id) for r in runs if waits[r.id] <= 0}
        if await self._see_to(overdue):
            return 0
        return min((wait if wait > 0 else _HELD_UP for wait in waits.values()), default=_HORIZON)

    async def _free_abandoned(self) -> float:
        def abandoned() -> list[Session]:
            return self._store.sessions.abandoned(self._store.now(), _AT_ONCE)

        sessions = await self._read(abandoned)
        if await self._see_to({s.key: do.Release(do.Claim(s.key, s.claim), "") for s in sessions}):
            return 0
        return 0.25 if self._store.shared or sessions else 3600

    async def _fail_hopeless(self) -> float:
        """Fails the runs that no node will ever take."""
        store, capacity = self._store, self._services.committer.capacity
        if store.shared:
            capacity.backlogs = await self._read(store.sessions.backlogs)
        waited_for = [worker for worker, backlog in capacity.backlogs.items() if backlog.runs]
        now, others = await self._read(self._other_nodes)
        live = (node for node in others if now < node.expires_at)
        self.served_elsewhere = {worker for node in live for worker in node.serving.split()}
        removed = self._long_unknown(set(waited_for).difference(self._pools, _known_to(others)))
        stops = {}
        for worker in waited_for:
            pool = self._pools.get(worker)
            if worker in removed:
                ending = do.Ending("failed", "worker_removed", f"{worker} is no longer configured")
            elif pool and pool.failure and worker not in self.served_elsewhere:
                ending = do.Ending("failed", "worker_failed", pool.failure)
            else:
                continue
            for session in await self._read(store.sessions.busy, worker, _AT_ONCE):
                stops[session.key] = do.Stop(session.key, ending, count=_AT_ONCE)
        return 0 if await self._see_to(stops) else min(self._services.lease.length / 5, 2)

    def _long_unknown(self, workers: set[str]) -> set[str]:
        """A node that gains a worker in a reload says so only when it next renews its lease."""
        now = time.monotonic()
        grace = self._services.lease.length if self._store.shared else 0
        self._unknown_since = {name: self._unknown_since.get(name, now) for name in workers}
        return {name for name, since in self._unknown_since.items() if now - since >= grace}

    async def _sweep(self) -> float:
        store = self._store
        keeps = {worker: pool.config.keep_events for worker, pool in self._pools.items()}

        def sweepable() -> list[dict[str, do.Sweep]]:
            now, others = self._other_nodes()
            theirs = _known_to(others).difference(keeps)  # only they know how long to keep these
            steps = []
            for worker in set(store.sessions.workers()) - theirs:
                before = max(now + -keeps.get(worker, _KEEP_OF_REMOVED_WORKERS), StoreTime(0))
                if keys := store.sessions.sweepable(worker, before, SESSIONS_AT_ONCE):
                    steps.append({key: do.Sweep(key, before) for key in keys})
            return steps

        swept = [await _gently(self._see_to(step)) for step in await self._read(sweepable)]
        # It keeps up with the sweep, as SQLite searches all its free pages for each it gives back.
        for _ in range(_COMPACTIONS):
            if not (compacting := await _gently(self._services.committer.call(store.compact))):
                break
        if any(swept) or compacting:
            return 0
        return min(max(min(keeps.values(), default=60) / 4, 0.25), 30)

    def _other_nodes(self) -> tuple[StoreTime, list[Node]]:
        now, nodes = self._store.now(), self._store.nodes.all()
        return now, [node for node in nodes if node.id != self._services.lease.node]

    async def _see_to(self, commands: Mapping[str, do.Command]) -> bool:
        """Asks for each, by its subject, unless that is still unanswered. True if it asked for any.

        An application can keep a session locked for long, and the rest must not wait for that one.
        """
        asked = {(type(command), subject): command for subject, command in commands.items()}
        answers = [self._ask(name, asked[name]) for name in asked if name not in self._asked]
        if answers:
            done, _ = await asyncio.wait(answers, timeout=_HELD_UP if self._store.shared else None)
            for answer in done:
                if isinstance(error := answer.result(), Unavailable):
                    raise error
        return bool(answers)

    def _ask(self, name: tuple[type, str], command: do.Command) -> asyncio.Future[Any]:
        answer = asyncio.get_running_loop().create_future()
        answer.add_done_callback(lambda _: self._asked.discard(name))
        self._asked.add(name)
        self._services.committer.offer(command, answer.set_result)
        return answer


async def _gently(write: Awaitable[bool]) -> bool:
    """Rests as long as it took, which leaves the writer half of its time at least."""
    began = time.monotonic()
    outcome = await write
    await asyncio.sleep(time.monotonic() - began)
    return outcome


def _known_to(nodes: list[Node]) -> set[str]:
    return {worker for node in nodes for worker in node.workers.split()}
