"""Sends workers their scheduled messages, once for each tick in a whole cluster.

The store has a row for each schedule. Every node that has the schedule sleeps until that row is due
by the store's clock, and then submits a `FireTick` command. That is a compare-and-swap: it advances
the row and sends the message in one transaction, but only if the row is still as the node saw it.
So exactly one node wins each tick, and no leader is needed.

In a rolling deploy, nodes can have different rules under one name. Each node declares its rules
with its lease. The row's rule stays in force while a live node declares it, and the other nodes
stand by. A row is removed once no node that the store remembers declares its name.
"""

import asyncio
import math
import time
from functools import partial

from ..config import Config, Schedule
from ..core import recurrence
from ..core.errors import StoreFault, Unavailable
from ..core.keys import key_of
from ..core.records import Tick
from ..ids import new_id, node_time
from .timetable import Timetable
lazy from ..sessions.commit.quarantine import TRY_AGAIN
lazy from ..sessions.engine import Engine
lazy from ..sessions.rules import commands as do
lazy from ..sessions.rules.messages import Message, job_name
lazy from ..store.port import StoreError

# Seconds until the store is read again, in each case.
_AFTER_LOSING = 0.05  # the winner may not have committed yet
_AFTER_FAILURE = 0.5
_STANDING_BY = 1.0
# The longest wait on a shared store, whose clock may step without this node noticing.
_LONGEST_SHARED_WAIT = 60.0


def declaration(config: Config) -> str:
    """Returns the text that a node publishes with its lease: a line for each worker schedule."""
    return "\n".join(_line(name, str(one.rule)) for name, one in _for_workers(config).items())


class WorkerTimetable(Timetable):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._store = engine.store
        self._schedules: dict[str, Schedule] = {}
        self._declared = engine.lease.schedules  # the last declaration known to be in the store
        self._in_flight: set[str] = set()  # schedules whose FireTick is not yet answered

    def configure(self, config: Config) -> None:
        self._schedules = _for_workers(config)
        self._engine.lease.schedules = declaration(config)
        self._woken.set()

    async def ticks(self) -> dict[str, Tick]:
        return {tick.schedule: tick for tick in await self._engine.read(self._store.ticks.all)}

    async def _step(self) -> float:
        try:
            await self._declare()
            ticks = await self.ticks()
            now, live, remembered = await self._engine.read(self._read_cluster)
        except Unavailable, StoreError, TimeoutError:
            return _AFTER_FAILURE  # the committer reports the store's troubles
        if self._declared != self._engine.lease.schedules:  # there was a reload meanwhile
            return 0
        waits = [_LONGEST_SHARED_WAIT if self._store.shared and self._schedules else math.inf]
        # Every node uses the same order, or two nodes that add the same rows could deadlock.
        for name in sorted((ticks.keys() | self._schedules.keys()) - self._in_flight):
            seen, schedule = ticks.get(name), self._schedules.get(name)
            if schedule is None:
                if name not in remembered:
                    self._submit(name, do.FireTick(seen, None))
            elif seen and seen.rule != str(schedule.rule) and _line(name, seen.rule) in live:
                waits.append(_STANDING_BY)
            elif plan := recurrence.replanned(name, schedule.rule, seen, now):
                self._submit(name, do.FireTick(seen, plan))
            elif (due := ticks[name]).next_at <= now:
                message = self._message(schedule)
                tick = recurrence.fired(schedule.rule, due, now, message.run)
                self._submit(name, do.FireTick(due, tick, message))
            else:
                waits.append(due.next_at - now)
        return min(waits)

    async def _declare(self) -> None:
        """Publishes a changed declaration, by renewing the lease.

        This must happen before any row is written, or other nodes would take that row for stale.
        """
        lease = self._engine.lease
        declared = lease.schedules
        if self._store.shared and declared != self._declared:
            async with asyncio.timeout(lease.length):
                await lease.renew()
        self._declared = declared

    def _read_cluster(self) -> tuple[float, set[str], set[str]]:
        """Returns the store's time, and what the other nodes declare.

        The first set has the lines that live nodes declare. The second has the names that any node
        declares, live or not. This call blocks. Make it after reading the rows, so that no row was
        planned later than the returned time.
        """
        if not self._store.shared:
            # The SQLite store's clock is monotonic, and schedules need the wall clock.
            return time.time(), set(), set()
        others = [node for node in self._store.nodes.all() if node.id != self._engine.lease.node]
        now = self._store.now()
        lines = [(node, line) for node in others for line in node.schedules.splitlines()]
        live = {line for node, line in lines if now < node.expires_at}
        return float(now), live, {line.split()[0] for _, line in lines}

    def _message(self, schedule: Schedule) -> Message:
        run, codec = new_id(), self._engine.policy.limits.codec
        key = key_of(schedule.target, schedule.session or job_name(run))
        body = codec.json(schedule.message, "the message", codec.message)
        return Message(key, run, body, node_time(), job=schedule.session is None)

    def _submit(self, name: str, command: do.FireTick) -> None:
        """Submits the command without waiting for its commit.

        An application's transaction may keep one schedule's session locked for a long time, and
        that must not delay the other schedules.
        """
        self._in_flight.add(name)
        self._engine.commits.offer(command, partial(self._answered, name))

    def _answered(self, name: str, outcome: object) -> None:
        def look_again() -> None:
            self._in_flight.discard(name)
            self._woken.set()

        if isinstance(outcome, bool):
            pause = 0 if outcome else _AFTER_LOSING
        else:
            pause = TRY_AGAIN if isinstance(outcome, StoreFault) else _AFTER_FAILURE
        asyncio.get_running_loop().call_later(pause, look_again)


def _for_workers(config: Config) -> dict[str, Schedule]:
    return {name: schedule for name, schedule in config.schedules.items() if schedule.worker}


def _line(name: str, rule: str) -> str:
    return f"{name} {rule}"
