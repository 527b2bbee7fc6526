"""This node's lease. The node may run sessions only while it holds the lease.

The lease is a time in the store, after which other nodes may take this node's claims over. The node
renews it often. If it can't, it stops its runs by its own clock well before that time.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from ..config import Settings
from ..ids import new_id
from ..store.port import Store, StoreError
from ..store.read_pool import in_own_thread
from ..store.skew import measure_skew

log = logging.getLogger("supervisord_lite")

# Fractions of the lease's length. They are measured on this node's monotonic clock, from just
# before it asked for the renewal.
_RENEW = 0.2
_TRY_AGAIN = 0.4  # a renewal that has had no answer for this long is tried again
_STOP_RUNS = 0.8
_KILL_WORKERS = 0.9  # the guardian kills the workers then, in case this process is frozen

SKEW_WARNING = 1.0


class Holder(Protocol):
    """The rest of the node, as its lease sees it."""

    def workers(self) -> tuple[Iterable[str], Iterable[str]]:
        """Returns the workers that the node has configured, and those of them that it can run."""

    def fence(self) -> None:
        """Stops all of the node's runs at once."""


class Lease:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        holder: Holder,
        kill_workers_at: Callable[[float], None],
    ) -> None:
        """`kill_workers_at` tells the guardian when to kill the workers, as a monotonic time."""
        self.node = new_id()
        self.length = settings.lease if store.shared else math.inf
        self.lapses = 0
        self.skew = 0.0
        self.schedules = ""  # this node's schedules, which each renewal declares to other nodes
        self._holder = holder
        self._kill_workers_at = kill_workers_at
        self._store = store
        self._name = settings.node
        self._given_up = False
        self._ends = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def held(self) -> bool:
        return time.monotonic() < self._ends

    async def renew(self) -> None:
        asked = time.monotonic()
        was_skewed = abs(self.skew) > SKEW_WARNING
        await self._announce(self.length)
        if self._given_up:
            return
        if abs(self.skew) > SKEW_WARNING and not was_skewed:
            log.warning("this node's clock is %+.1f s from the store's", self.skew)
        if self._timer:
            self._timer.cancel()
            if not self.held:
                self._lapse()
        self._ends = asked + self.length * _STOP_RUNS
        if self._store.shared:
            self._kill_workers_at(asked + self.length * _KILL_WORKERS)
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._ends - time.monotonic(), self._lapse)

    async def keep(self) -> None:
        delay = self.length * _RENEW
        while self._store.shared:
            await asyncio.sleep(delay)
            if self._given_up:
                return
            try:
                # Without a timeout, one hung connection would make the lease lapse.
                async with asyncio.timeout(self.length * _TRY_AGAIN):
                    await self.renew()
                delay = self.length * _RENEW
            except StoreError, TimeoutError:
                delay = min(self.length * _RENEW, 0.1)

    async def give_up(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._given_up, self._ends = True, 0
        await self._announce(0)

    async def _announce(self, length: float) -> None:
        known, serving = map(" ".join, self._holder.workers())

        def announce() -> float:
            measured = measure_skew(self._store.now)
            self._store.nodes.check_format()
            self._store.nodes.announce(
                self.node, self._name, known, serving, measured, length, self.schedules
            )
            return measured

        self.skew = await in_own_thread(announce)

    def _lapse(self) -> None:
        log.error("this node could not renew its lease, and is stopping its runs")
        self._timer, self._ends = None, 0
        self.lapses += 1
        self._holder.fence()
        self._kill_workers_at(math.inf)
