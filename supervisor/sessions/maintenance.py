"""Background work: timers, deliveries, notices, dead nodes' claims, orphans and retention.

Each periodic task reads the store to find what is due, and submits a command for it. The command's
rule checks again under the session's lock, so several nodes may safely run the same task at once.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ..core.clocks import StoreTime
from ..core.errors import StoreFault, Unavailable
from ..core.records import Node, Run, Session, Timer
from ..store.port import StoreDamaged, StoreError
from ..store.read_pool import ReadPool
from .commit.committer import Committer
from .commit.quarantine import TRY_AGAIN
from .commit.queue import CommitQueue
from .commit.record import Commit
from .idle import retire_idle_sessions
from .lease import Lease
from .periodic import PeriodicTask, throttled
from .rules import commands as do
from .rules import retention
from .rules.batching import limit_by_size
from .rules.policy import Policy

_AT_ONCE = 500
_DELIVERIES_AT_ONCE = 200  # sessions
_COMPACTIONS = 64  # the most compaction steps after one step of a sweep
# The rest are seconds.
_HORIZON = 1.0  # the longest time between polls for timers, which other nodes may set
_HELD_UP = 0.25  # how long a task waits for a locked session before it goes on without it
_ERASING = 1.0  # how long a DELETE waits for the session's rows to be removed
_NEVER = 3600


class Maintenance:
    def __init__(
        self,
        policy: Policy,
        lease: Lease,
        read: ReadPool,
        commits: CommitQueue,
        committer: Committer,
    ) -> None:
        self.served_elsewhere: set[str] = set()  # workers that another live node can run
        self._policy = policy
        self._lease = lease
        self._read = read
        self._store = read.store
        self._commits = commits
        self._committer = committer
        self._asked: set[tuple[type, str]] = set()  # unanswered commands, by type and subject
        # When each worker was first seen to be configured on no node.
        self._unknown_since: dict[str, float] = {}
        # The number of commits that erased a session since the files were last scrubbed. It starts
        # at 1, as the previous node may have been killed between an erasure and its scrub.
        self._erasures = 1
        self._timers = PeriodicTask(self._fire_timers)
        self._deliveries = PeriodicTask(self._deliver)
        self._notices = PeriodicTask(self._notify)
        self._workers = PeriodicTask(self._fail_orphans)
        self._retention = PeriodicTask(self._sweep)
        self._idle = PeriodicTask(partial(retire_idle_sessions, policy, read, commits))
        owners = PeriodicTask(self._free_abandoned)
        self.tasks = (
            self._timers,
            self._deliveries,
            self._notices,
            owners,
            self._workers,
            self._retention,
            self._idle,
        )

    def note(self, commit: Commit) -> None:
        self._timers.wake_within(commit.next_timer)
        if commit.left_deliveries:
            self._deliveries.wake()
        if commit.left_notices:
            self._notices.wake()
        self._erasures += commit.erased

    def workers_changed(self) -> None:
        for task in (self._workers, self._deliveries, self._retention, self._idle):
            task.wake()

    async def erase(self, key: str) -> None:
        """Removes a deleted session's rows now, if that is quick. Retention does the rest."""
        store, give_up_at = self._store, time.monotonic() + _ERASING
        with suppress(Unavailable, StoreError):
            while time.monotonic() < give_up_at:
                await self._commits.ask(do.Sweep(key, StoreTime(0)))
                left = await self._read(store.sessions.get, [key])
                if not left or left[0].sweep_at != retention.AGAIN:
                    break
            while time.monotonic() < give_up_at and await self._compact():
                pass
        self._retention.wake()

    async def purge(self, worker: str) -> None:
        """Empties a worker's list of dead letters."""
        now = await self._read(self._store.now)
        while discards := await self._read(self._discards, worker, now):
            await asyncio.gather(*map(self._commits.ask, discards.values()))
        await self._read(self._store.dead_letters.purge_refusals, worker)

    async def _fire_timers(self) -> float:
        """Expires overdue runs, wakes parked ones, and releases delayed messages."""

        def upcoming() -> tuple[StoreTime, list[Run], list[Session], list[Timer]]:
            store, now = self._store, self._store.now()
            horizon = now + _HORIZON
            runs, parked = (
                store.runs.due(horizon, _AT_ONCE),
                store.sessions.parked(horizon, _AT_ONCE),
            )
            return now, runs, parked, store.timers.upcoming(horizon, _AT_ONCE)

        now, runs, parked, delayed = await self._read(upcoming)
        timers: list[tuple[StoreTime | None, str, do.Command]] = [
            *((run.deadline, run.id, do.Expire(run.key, run.id)) for run in runs),
            *((run.times_out_at, run.id, do.Expire(run.key, run.id)) for run in runs),
            *((session.runnable_at, session.key, do.Wake(session.key)) for session in parked),
            *(
                (timer.due_at, f"timers of {timer.key}", do.FireTimers(timer.key))
                for timer in delayed
            ),
        ]
        waits = [(at - now, subject, command) for at, subject, command in timers if at is not None]
        if await self._submit_once(
            {subject: command for wait, subject, command in waits if wait <= 0}
        ):
            return 0
        return min([_HORIZON, *(wait if wait > 0 else _HELD_UP for wait, _, _ in waits)])

    async def _deliver(self) -> float:
        """Moves the deliveries that no transaction will move by itself."""
        policy, delay = self._policy, 2.0 if self._store.shared else _NEVER
        for worker in list(policy.workers):
            if policy.deliveries[worker].count <= 0:
                continue
            keys = await self._read(self._store.deliveries.deliverable, worker, _DELIVERIES_AT_ONCE)
            moved = await throttled(self._submit_once({key: do.Deliver(key) for key in keys}))
            if keys:  # if no delivery moved, the worker is at its limits
                delay = min(delay, 0 if any(moved) else _HELD_UP / 5)
        return delay

    async def _notify(self) -> float:
        """Applies the notices that could not be applied by the transactions that created them."""
        keys = await self._read(self._store.notices.keys, _DELIVERIES_AT_ONCE)
        if await throttled(self._submit_once({key: do.Notify(key) for key in keys})):
            return 0
        return _HELD_UP if keys else 2.0 if self._store.shared else _NEVER

    async def _free_abandoned(self) -> float:
        """Releases the claims of nodes whose lease has expired."""

        def abandoned() -> dict[str, do.Release]:
            sessions = self._store.sessions.abandoned(self._store.now(), _AT_ONCE)
            first_runs = {run.key: run for run in self._first_runs(sessions)}
            return {s.key: _release(s, first_runs.get(s.key)) for s in sessions}

        releases = await self._read(abandoned)
        if await self._submit_once(releases):
            return 0
        return _HELD_UP if self._store.shared or releases else _NEVER

    def _first_runs(self, sessions: list[Session]) -> list[Run]:
        """Reads each session's first open run, and blocks.

        Damaged runs are left out, so that they don't stop the other sessions from being released.
        """
        try:
            return self._store.runs.open(sessions, 1)
        except StoreDamaged:
            if not (half := len(sessions) // 2):
                return []
            return self._first_runs(sessions[:half]) + self._first_runs(sessions[half:])

    async def _fail_orphans(self) -> float:
        """Fails the runs of workers that no node has, and cancels runs tied to a dead node."""
        store, policy = self._store, self._policy
        if store.shared:
            totals = await self._read(
                lambda: (store.sessions.backlogs(), store.deliveries.backlogs())
            )
            policy.set_totals(*totals)
        now, others = await self._read(self._other_nodes)
        live = (node for node in others if now < node.expires_at)
        self.served_elsewhere = {worker for node in live for worker in node.serving.split()}
        totals_by_worker = [*policy.open_runs.items(), *policy.deliveries.items()]
        waited_for = {worker for worker, backlog in totals_by_worker if backlog.count}
        waited_for.update(await self._read(store.sessions.workers_with_parked))
        commands: dict[str, do.Command] = {}
        for worker in self._long_unknown(waited_for.difference(policy.workers, _known_to(others))):
            ending = do.Ending("failed", "worker_removed", f"{worker} is no longer configured")
            for key in await self._read(store.deliveries.deliverable, worker, _DELIVERIES_AT_ONCE):
                commands[key] = do.Deliver(key, orphaned=True)
            for session in await self._read(store.sessions.busy, worker, _AT_ONCE):
                commands[session.key] = do.Stop(session.key, None, ending, _AT_ONCE)
        for run in await self._read(store.runs.without_caller, now, _AT_ONCE):
            if run.caller != self._lease.node:
                commands[run.id] = do.Stop(run.key, run.id, do.CALLER_GONE)
        return 0 if await self._submit_once(commands) else min(self._lease.length / 5, 2)

    def _long_unknown(self, workers: set[str]) -> set[str]:
        """Returns those of the workers that have been unknown for a whole lease.

        The delay is needed because a node that gains a worker in a reload announces that only when
        it next renews its lease.
        """
        now = time.monotonic()
        grace = self._lease.length if self._store.shared else 0
        self._unknown_since = {name: self._unknown_since.get(name, now) for name in workers}
        return {name for name, since in self._unknown_since.items() if now - since >= grace}

    async def _sweep(self) -> float:
        steps = await self._read(self._expired)
        swept = [await throttled(self._submit_once(step)) for step in steps]
        # Compaction must keep up with the sweep, since SQLite searches all of its free pages for
        # each page that it returns to the file system.
        for _ in range(_COMPACTIONS):
            if not (compacting := await throttled(self._compact())):
                break
        if any(swept) or compacting:
            return 0
        keeps = [min(w.keep_events, w.keep_failed) for w in self._policy.workers.values()]
        return min(max(min(keeps, default=60) / 4, 0.25), 1 if self._erasures else 30)

    def _expired(self) -> list[Mapping[str, do.Command]]:
        """Returns the commands for one step of retention, for each worker that needs one.

        Blocks.
        """
        store, policy = self._store, self._policy
        now, others = self._other_nodes()
        # Workers that only other nodes have, whose retention settings this node does not know.
        theirs = _known_to(others).difference(policy.workers)
        steps: list[Mapping[str, do.Command]] = []
        for worker in set(store.sessions.workers()) - theirs:
            before = max(now + -policy.worker(worker).keep_events, StoreTime(0))
            keys = store.sessions.sweepable(worker, before, retention.SESSIONS_AT_ONCE)
            steps.append({key: do.Sweep(key, before) for key in keys})
        for worker in set(store.dead_letters.workers()) - theirs:
            steps.append(self._discards(worker, now + -policy.worker(worker).keep_failed))
        return [step for step in steps if step]

    def _discards(self, worker: str, before: StoreTime) -> dict[str, do.Discard]:
        """Returns one batch of commands to discard runs that failed by `before`. Blocks."""
        failed = self._store.dead_letters.failed_by(worker, before, retention.SESSIONS_AT_ONCE)
        return {run.id: do.Discard(run.key, run.id) for run in limit_by_size(failed)}

    async def _compact(self) -> bool:
        """Returns a little free space to the file system. Returns True if there is more to do."""
        erasures = self._erasures
        if await self._committer.call(self._store.compact):
            return True
        if erasures and await self._committer.call(self._store.scrub):
            self._erasures = max(self._erasures - erasures, 0)
        return False

    def _other_nodes(self) -> tuple[StoreTime, list[Node]]:
        now, nodes = self._store.now(), self._store.nodes.all()
        return now, [node for node in nodes if node.id != self._lease.node]

    async def _submit_once(self, commands: Mapping[str, do.Command]) -> list[Any]:
        """Submits the commands, except any whose type and subject match one still unanswered.

        Returns an outcome for each command submitted. An application can keep a session locked for
        a long time, and the other commands must not wait for that one, so a late outcome is
        returned as None. So is the outcome of a command that the store refuses.
        """
        asked = {(type(command), subject): command for subject, command in commands.items()}
        answers = [self._ask(name, asked[name]) for name in asked if name not in self._asked]
        if answers:
            await asyncio.wait(answers, timeout=_HELD_UP if self._store.shared else None)
        outcomes = [answer.result() if answer.done() else None for answer in answers]
        outcomes = [None if isinstance(one, StoreFault) else one for one in outcomes]
        for outcome in outcomes:
            if isinstance(outcome, Unavailable):
                raise outcome
        return outcomes

    def _ask(self, name: tuple[type, str], command: do.Command) -> asyncio.Future[Any]:
        def answered(_: object) -> None:
            if isinstance(answer.result(), StoreFault):
                loop.call_later(TRY_AGAIN, self._asked.discard, name)
            else:
                self._asked.discard(name)

        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        answer.add_done_callback(answered)
        self._asked.add(name)
        self._commits.offer(command, answer.set_result)
        return answer


def _release(session: Session, first_run: Run | None) -> do.Release:
    return do.Release(do.Claim(session.key, session.claim), first_run.id if first_run else "")


def _known_to(nodes: list[Node]) -> set[str]:
    return {worker for node in nodes for worker in node.workers.split()}
