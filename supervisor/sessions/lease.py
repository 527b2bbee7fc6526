"""This node's standing among the others: it may run sessions only while its lease holds."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable

from ..config import Settings
from ..core.clocks import skew
from ..core.records import Node
from ..store.port import Store, StoreError
from .commands import new_id, node_time

log = logging.getLogger("supervisord_lite")

# Parts of the lease, counted on this node's monotonic clock from before it asked for it.
_RENEW = 0.2
_STOP_RUNS = 0.8
_KILL_WORKERS = 0.9  # by the guardian, in case this process is frozen

SKEW_WARNING = 1.0


class Lease:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.node = new_id()
        self.skew = 0.0
        self.on_lapse: Callable[[], None] = lambda: None
        self.on_deadline: Callable[[float], None] = lambda monotonic: None
        self.workers: Callable[[], tuple[Iterable[str], Iterable[str]]] = lambda: ((), ())
        self._store = store
        self._name = settings.node
        self._length = settings.lease if store.shared else math.inf
        self._ends = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def held(self) -> bool:
        return time.monotonic() < self._ends

    async def renew(self) -> None:
        asked = time.monotonic()
        was_skewed = abs(self.skew) > SKEW_WARNING
        await self._announce(self._length)
        if abs(self.skew) > SKEW_WARNING and not was_skewed:
            log.warning("this node's clock is %+.1f s from the store's", self.skew)
        if self._timer:
            self._timer.cancel()
            if not self.held:
                self._lapse()
        self._ends = asked + self._length * _STOP_RUNS
        if self._store.shared:
            self.on_deadline(asked + self._length * _KILL_WORKERS)
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._ends - time.monotonic(), self._lapse)

    async def keep(self) -> None:
        delay = self._length * _RENEW
        while self._store.shared:
            await asyncio.sleep(delay)
            try:
                await self.renew()
                delay = self._length * _RENEW
            except StoreError:
                delay = 0.1

    async def give_up(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._ends = 0
        await self._announce(0)

    async def _announce(self, length: float) -> None:
        known, serving = map(" ".join, self.workers())

        def announce() -> None:
            self._store.now()  # connecting must not count as skew
            before, now, after = node_time(), self._store.now(), node_time()
            self.skew = skew(before + (after - before) / 2, now)
            node = Node(self.node, self._name, known, serving, self.skew, now + length)
            self._store.nodes.announce(node)

        await asyncio.to_thread(announce)

    def _lapse(self) -> None:
        log.error("this node could not renew its lease, and is stopping its runs")
        self._timer, self._ends = None, 0
        self.on_lapse()
        self.on_deadline(math.inf)
