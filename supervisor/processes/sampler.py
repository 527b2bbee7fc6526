"""Records every process's resource use over time, and enforces `max_memory`."""

import asyncio
import time

from ..core.units import show_size
from .gauges import proportional_size, resident_sizes
from .lineage import Lineage
from .tree import Tree

_SHORTEST_PAUSE = 2.0
# Seconds; this keeps an idle node's sampling cost the same however many processes it has.
_PAUSE_PER_PROCESS = 0.6
# The share of one core that sampling may use; on a crowded machine it slows down to stay within
# this.
_CPU_SHARE = 0.0005
_MEMORY_PAUSE = 0.25
_SAVE_EVERY = 300.0


async def record_usage(tree: Tree, lineage: Lineage) -> None:
    pause, saved_at = _SHORTEST_PAUSE / 4, time.monotonic()
    while True:
        await asyncio.sleep(pause)
        began, families = time.thread_time(), lineage.members()
        sampled = 0
        for service in tree.services.values():
            for replica in service.replicas:
                if replica.child and (usage := replica.child.usage(families)):
                    service.history.seat(replica.seat).sample(usage)
                    sampled += 1
        cost = time.thread_time() - began
        pause = max(_SHORTEST_PAUSE, sampled * _PAUSE_PER_PROCESS, cost / _CPU_SHARE)
        if time.monotonic() - saved_at > _SAVE_EVERY:
            saved_at = time.monotonic()
            for service in tree.services.values():
                service.history.save_soon()


async def enforce_memory(tree: Tree, lineage: Lineage) -> None:
    """Polls the services that have a `max_memory`. A process's descendants count toward it."""
    await tree.limits_memory.wait()
    while True:
        # Take each limit now, since a reload can remove it during a measurement.
        limited = {one: limit for one in tree.services.values() if (limit := one.config.max_memory)}
        members = lineage.members() if limited else {}
        for service, limit in limited.items():
            for child in [one for one in (*service.children, *service.helpers) if one.gauge]:
                if (used := await _memory(members.get(child.tag) or [child.pid], limit)) > limit:
                    child.exceeded_memory(
                        f"it used {show_size(used)}, past max_memory, {show_size(limit)}"
                    )
        await asyncio.sleep(_MEMORY_PAUSE if limited else _SHORTEST_PAUSE)


async def _memory(pids: list[int], limit: int) -> int:
    """Returns the processes' total memory, for comparison with `limit`.

    Forked processes share most of their pages, so the sum of their resident sizes is too high. The
    slow, exact measurement is made only if it could change the outcome.
    """
    sizes = resident_sizes(pids)
    if max(sizes, default=0) <= limit < sum(sizes):
        return await asyncio.to_thread(proportional_size, pids)
    return sum(sizes)
