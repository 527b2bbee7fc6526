"""What happens above a single replica: group strategies, escalation and spent budgets.

A replica asks `Groups` two things. Before a restart, `takes_over` says whether the group's strategy
restarts other members too. When the replica's budget is spent, `exhausted` escalates to the
enclosing group, or applies `on_exhausted`.

A group restart is a *cycle*: a task that stops some services, waits out the backoff, and starts
them again. Cycles that overlap are merged into one.
"""

import asyncio
import logging
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from ..config import Config
from ..core.lifecycles import ProcessState
from ..core.restarts import Budget, Restart, restarted_with
from ..core.units import show_duration
from .replica import Replica
from .service import Service

log = logging.getLogger("supervisord_lite")


# Accepted messages wait for a worker, so by default one that has failed is tried again.
_WORKERS_COOL_DOWN = 10.0  # seconds


class Services(Protocol):
    """The tree, as its groups see it."""

    services: dict[str, Service]

    @property
    def config(self) -> Config: ...

    async def stop(self, names: Collection[str]) -> None: ...

    def resume(self, names: Collection[str]) -> None: ...


@dataclass
class _Cycle:
    """Services that are being stopped, to be started again together."""

    names: set[str]
    stopped: bool = False


class Groups:
    """Applies the restart strategies and budgets of all of a node's groups.

    A group is charged whenever it restarts siblings, or takes over a member whose budget is spent.
    """

    def __init__(
        self, tree: Services, give_up: Callable[[str], None], *, exits_by_default: bool
    ) -> None:
        # Whether a spent budget stops the node when `on_exhausted` is not set.
        self._exits_by_default = exits_by_default
        self.restarts: Counter[str] = Counter()
        self.failed: set[str] = set()
        self._tree = tree
        self._give_up = give_up
        self._budgets: dict[str, Budget] = defaultdict(Budget)
        self._acted_at: dict[str, float] = {}
        self._cycles: dict[asyncio.Task[None], _Cycle] = {}

    def takes_over(
        self, service: Service, replica: Replica, delay: float, *, charged: bool
    ) -> bool:
        group = self._tree.config.group_of(service.name)
        if self._is_cycling(service):
            replica.hold("backoff", "its group is restarting")
        elif group and len(self._affected(group, service.name)) > 1:
            replica.hold("backoff", "its group is restarting")
            if charged:
                self._charge_and_restart(group, service.name, delay, fresh=False)
            else:
                self._restart(group, service.name, delay)
        else:
            return False
        return True

    def exhausted(self, service: Service, replica: Replica, why: str) -> bool:
        policy: Restart = service.config.restart
        if isinstance(policy.on_exhausted, float):
            service.report_failure(replica, why)
            replica.budget = Budget()
            replica.start_after(policy.on_exhausted, why)
            return True
        if (above := self._escalation(service.name)) and policy.on_exhausted != "exit":
            replica.hold("backoff", why)
            return self._is_cycling(service) or self._charge_and_restart(*above, 0, fresh=True)
        service.report_failure(replica, why)
        if (cool_down := self._last_resort(service.name, policy)) is None:
            replica.hold("failed", why)
        else:
            replica.budget = Budget()
            replica.start_after(cool_down, why, "failed")
        return False

    def reset_failures(self, name: str) -> None:
        """Clears the failures and group budgets of a service that is being started afresh."""
        config = self._tree.config
        started = {name}
        self._clear_failures(started)
        for group in config.groups:
            if name in config.services_in(group):
                self._budgets.pop(group, None)
        for cycle in self._cycles.values():
            if cycle.stopped:
                cycle.names -= started

    def keep_only(self, groups: Collection[str]) -> None:
        """Forgets all other groups, so one that a later reload adds again has a clean record."""
        self.failed.intersection_update(groups)
        for record in (self.restarts, self._budgets, self._acted_at):
            for name in record.keys() - groups:
                del record[name]

    def close(self) -> None:
        for task in self._cycles:
            task.cancel()

    def _escalation(self, member: str) -> tuple[str, str] | None:
        """Finds the group that takes over when this member's budget is spent, if there is one.

        Returns that group, and its direct member that is or contains `member`. A `one_for_one`
        group with no `restart` of its own is only a name for its members, and is skipped.
        """
        config = self._tree.config
        while name := config.group_of(member):
            if config.groups[name].restart or config.groups[name].strategy != "one_for_one":
                return name, member
            member = name
        return None

    def _affected(self, group: str, member: str) -> list[str]:
        config = self._tree.config
        members = restarted_with(
            config.groups[group].strategy, config.groups[group].members, member
        )
        return [name for one in members for name in config.services_in(one)]

    def _is_cycling(self, service: Service) -> bool:
        return any(service.name in cycle.names for cycle in self._cycles.values())

    def _charge_and_restart(self, group: str, member: str, delay: float, *, fresh: bool) -> bool:
        policy, now = self._tree.config.groups[group].restart or Restart(), time.monotonic()
        if now - self._acted_at.get(group, now) >= policy.backoff.reset_after:
            self._budgets[group].end_streak()
        own_delay = self._budgets[group].charge(policy, now, random.random())
        if own_delay is None or not policy.should_restart(failed=True):
            return self._group_exhausted(group, policy)
        if fresh:
            self._renew_budgets(member)
        delay = max(delay, own_delay)
        self._acted_at[group] = now + delay  # the backoff does not count toward `reset_after`
        self._restart(group, member, delay)
        return True

    def _restart(self, group: str, member: str, delay: float) -> None:
        log.warning("group %s is restarting because of %s", group, member)
        self.restarts[group] += 1
        self._cycle(self._affected(group, member), delay)

    def _group_exhausted(self, group: str, policy: Restart) -> bool:
        log.error("group %s has spent its restart budget", group)
        config = self._tree.config
        if isinstance(policy.on_exhausted, float):
            self._report_failure(group)
            self._renew_budgets(group)
            self._cycle(config.services_in(group), policy.on_exhausted)
            return True
        if (above := self._escalation(group)) and policy.on_exhausted != "exit":
            return self._charge_and_restart(*above, 0, fresh=True)
        self.failed.add(group)
        self._report_failure(group)
        if (cool_down := self._last_resort(group, policy)) is not None:
            self._renew_budgets(group)
        self._cycle(config.services_in(group), cool_down, "failed")
        return False

    def _report_failure(self, group: str) -> None:
        for name in self._tree.config.services_in(group):
            service = self._tree.services[name]
            for replica in service.replicas if service.wanted else ():
                service.report_failure(replica, f"its group {group} has spent its restart budget")

    def _renew_budgets(self, name: str) -> None:
        config = self._tree.config
        if name in config.groups:
            self._budgets.pop(name, None)
            for member in config.groups[name].members:
                self._renew_budgets(member)
        else:
            for replica in self._tree.services[name].replicas:
                replica.budget = Budget()

    def _last_resort(self, name: str, policy: Restart) -> float | None:
        """Handles a spent budget that no group takes over, and stops the node if so configured.

        Returns the seconds until the next try, or None if there will be none.
        """
        config = self._tree.config
        if policy.on_exhausted == "exit" or (
            policy.on_exhausted is None and self._exits_by_default
        ):
            self._give_up(f"{name} has spent its restart budget")
        elif policy.on_exhausted is None and config.workers.keys() & config.services_in(name):
            return _WORKERS_COOL_DOWN
        return None

    def _cycle(
        self, names: Collection[str], delay: float | None, state: ProcessState = "backoff"
    ) -> None:
        """Stops the services, and starts them again after `delay`, or never if that is None.

        Any cycle in progress that shares a service with this one is merged into it.
        """
        cycle = _Cycle(set(names))
        for task, other in list(self._cycles.items()):
            if not cycle.names.isdisjoint(other.names):
                task.cancel()
                cycle.names |= self._cycles.pop(task).names
        task = asyncio.create_task(self._stop_then_start(cycle, delay, state))
        self._cycles[task] = cycle

    async def _stop_then_start(
        self, cycle: _Cycle, delay: float | None, state: ProcessState
    ) -> None:
        # As in OTP, a member with when = "never" is stopped with the rest and is not restarted.
        await self._tree.stop(
            [s.name for s in self._members(cycle) if s.children or _should_restart(s)]
        )
        cycle.stopped = True
        note = "its group has failed" if state == "failed" else "its group waits"
        if delay is not None:
            note += ("; next try in " if state == "failed" else " ") + show_duration(delay)
        for service in filter(_should_restart, self._members(cycle)):
            for replica in service.replicas:
                if replica.state == "stopped":
                    replica.hold(state, note)
        await asyncio.sleep(delay or 0)
        self._cycles.pop(asyncio.current_task())  # type: ignore[arg-type]
        if delay is not None:
            self._clear_failures(cycle.names)
            self._tree.resume(
                [service.name for service in self._members(cycle) if _should_restart(service)]
            )

    def _clear_failures(self, started: set[str]) -> None:
        config = self._tree.config
        self.failed -= {g for g in self.failed if not started.isdisjoint(config.services_in(g))}

    def _members(self, cycle: _Cycle) -> list[Service]:
        return [service for name, service in self._tree.services.items() if name in cycle.names]


def _should_restart(service: Service) -> bool:
    return service.wanted and service.config.restart.when != "never"
