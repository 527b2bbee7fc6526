"""All services of a node, started and stopped in the order of their dependencies.

There are two relations between services. A service *needs* those in its `depends_on`: starting it
starts them, and it is blocked until they are ready. It also comes *after* the earlier members of an
ordered group, which block it only while they are starting or backing off. Services stop in the
reverse order.
"""

import asyncio
from collections.abc import Callable, Collection, Iterator

from ..config import Config, Program, Worker
from ..core.errors import Error
from ..core.ordering import reachable, start_after
from ..folder import StateFolder
from .groups import Groups
from .hooks import FailureHooks
from .lineage import Lineage
from .replica import Replica
from .service import Host, ProgramService, Service

_COMING_UP = ("starting", "backoff")

type MakeWorker = Callable[[str, Worker, Host], Service]


class Tree:
    def __init__(
        self,
        config: Config,
        folder: StateFolder,
        lineage: Lineage,
        make_worker: MakeWorker,
        give_up: Callable[[str], None],
        *,
        exits_by_default: bool,
    ) -> None:
        self.services: dict[str, Service] = {}
        self.lineage = lineage
        self.groups = Groups(self, give_up, exits_by_default=exits_by_default)
        self._host = Host(config, folder, lineage, self, FailureHooks(lineage))
        self._make_worker = make_worker
        self._blocked: set[Service] = set()
        self._closed = False
        self.limits_memory = asyncio.Event()  # a service has, or has had, a `max_memory`
        self._apply_config(config)

    @property
    def config(self) -> Config:
        return self._host.config

    def start(self, names: Collection[str]) -> list[str]:
        """Starts the services with new budgets, along with any dependencies that are down.

        Returns the services and all their dependencies, in start order.
        """
        ordered = self._in_order(reachable(self._needs, names))
        for name in ordered:
            service = self.services[name]
            down = not service.wanted or not (service.ready or service.state in _COMING_UP)
            if not self._closed and (name in names or down):
                self.groups.reset_failures(name)
                service.start(fresh=True)
        return ordered

    def is_under_way(self, name: str) -> bool:
        """Whether the service has a process, or will get one without being started again."""
        service = self.services[name]
        return bool(service.children) or (service.is_busy and self.will_unblock(service))

    def resume(self, names: Collection[str]) -> None:
        """Starts the services that are still `wanted`, without renewing their budgets."""
        for name in self._in_order(names):
            if self.services[name].wanted:
                self.services[name].start(fresh=False)

    async def start_and_wait(self, *names: str) -> None:
        """Starts the services and waits for all, then raises one Error for any that failed."""
        chosen, errors = self._to_start(names), []
        for service in [self.services[member] for member in self.start(chosen)]:
            try:
                if service.name in chosen or not service.ready:
                    await service.wait_until_started()
            except Error as error:
                errors.append(error)
        _raise_together(errors)

    async def stop(self, names: Collection[str], *, now: bool = False) -> None:
        """Stops the services in reverse start order, or all at once if `now` is set.

        They stay `wanted`, so `resume` can start them again.
        """
        stopped = {name: asyncio.Event() for name in names}
        before: dict[str, list[str]] = {name: [] for name in self._after}
        for name, others in self._after.items():
            for other in others:
                before[other].append(name)

        async def stop(service: Service) -> None:
            for later in () if now else reachable(before, before[service.name]):
                if later in stopped:
                    await stopped[later].wait()
            await service.stop(now=now)
            stopped[service.name].set()

        await asyncio.gather(*(stop(self.services[name]) for name in names))

    async def stop_for_good(self, names: Collection[str], *, now: bool = False) -> None:
        for name in names:
            self.services[name].stop_launching()
        await self.stop(names, now=now)

    async def restart(self, *names: str, now: bool) -> None:
        for member in self._in_order(self._to_start(names)):
            if (service := self.services[member]).wanted:
                self.groups.reset_failures(member)
                await service.restart(service.replicas, now=now)
            else:
                await self.start_and_wait(member)

    async def close(self, *, now: bool) -> None:
        self._closed = True
        self.groups.close()
        await self.stop_for_good(list(self.services), now=now)
        await self._host.failure_hooks.close(now=now)

    async def remove_missing(self, config: Config) -> list[str]:
        """The first step of a reload: stops the services to be removed, and returns their names."""
        kept = {name for name, new in config.services.items() if self._same_kind(name, new)}
        removed = [name for name in self.services if name not in kept]
        while any(self.services[n].wanted or self.services[n].children for n in removed):
            await self.stop_for_good(removed)  # repeated if one was started meanwhile
        return removed

    async def reload(self, config: Config, removed: list[str]) -> dict[str, list[str]]:
        """The second step of a reload: drops, adds and reconfigures services.

        If a service fails to start, the others are still updated, and the Error is raised at the
        end.
        """
        for name in removed:
            self._blocked.discard(self.services.pop(name))
        self.groups.keep_only(config.groups)
        added = [name for name in config.services if name not in self.services]
        self._apply_config(config)
        self.start([name for name in added if self.services[name].config.autostart])
        changed, errors = [], []
        for name in self._in_order(self.services):
            service, new = self.services[name], config.services[name]
            if service.config != new or service.outdated:
                changed.append(name)
                try:
                    await self._reconfigure(service, new)
                except Error as error:
                    errors.append(error)
        self._unblock()
        _raise_together(errors)
        return {"added": added, "changed": changed, "removed": removed}

    def blocker(self, service: Service) -> str | None:
        for other in self._predecessors(service.name):
            needed = other.name in self._needs[service.name]
            if not other.ready and (needed or other.state in _COMING_UP):
                self._blocked.add(service)
                return other.name
        self._blocked.discard(service)
        return None

    def will_unblock(self, service: Service) -> bool:
        while service in self._blocked and (name := self.blocker(service)):
            service = self.services[name]
            if service.state != "starting":
                return False
        return True

    def changed(self, service: Service) -> None:
        self._unblock()

    def takes_over(
        self, service: Service, replica: Replica, delay: float, *, charged: bool
    ) -> bool:
        return self.groups.takes_over(service, replica, delay, charged=charged)

    def exhausted(self, service: Service, replica: Replica, why: str) -> bool:
        return self.groups.exhausted(service, replica, why)

    async def _reconfigure(self, service: Service, new: Worker | Program) -> None:
        old = service.config
        if service.wanted and new.depends_on != old.depends_on:
            self.start([n for n in self._needs[service.name] if not self.services[n].wanted])
        await service.reconfigure(new)
        if new.autostart and not old.autostart:
            self.start([service.name])

    def _to_start(self, names: Collection[str]) -> list[str]:
        """Expands names to services. `all` leaves out programs that only a schedule starts."""
        config = self.config
        by_name = config.named(*(name for name in names if not config.means_all(name)))
        scheduled = {
            n for n, p in config.programs.items() if config.schedules_of(n) and not p.autostart
        }
        return [name for name in config.named(*names) if name in by_name or name not in scheduled]

    def _in_order(self, names: Collection[str]) -> list[str]:
        chosen = set(names)
        everything = reachable(self._after, (name for name in self.services if name in chosen))
        return [name for name in everything if name in chosen]

    def _predecessors(self, name: str) -> Iterator[Service]:
        """Yields the services that come directly before this one in the start order.

        If one of them is not `wanted`, its own predecessors are yielded too, so the order still
        holds.
        """
        found, seen = sorted(self._after.get(name, ())), set()
        for other in found:
            if other not in seen:
                seen.add(other)
                yield self.services[other]
                if not self.services[other].wanted:
                    found.extend(sorted(self._after[other]))

    def _unblock(self) -> None:
        for service in list(self._blocked):
            service.unblock()

    def _same_kind(self, name: str, config: Worker | Program) -> bool:
        return name in self.services and type(self.services[name].config) is type(config)

    def _apply_config(self, config: Config) -> None:
        self._host.config = config
        if any(service.max_memory for service in config.services.values()):
            self.limits_memory.set()
        self._needs = {name: config.needs(name) for name in config.services}
        in_sequence = (g for g in config.groups.values() if g.strategy != "one_for_one")
        sequences = (list(map(config.services_in, group.members)) for group in in_sequence)
        self._after = start_after(self._needs, sequences)
        for name, service in config.services.items():
            if name not in self.services:
                make = self._make_worker if isinstance(service, Worker) else ProgramService
                self.services[name] = make(name, service, self._host)  # type: ignore[arg-type]


def _raise_together(errors: list[Error]) -> None:
    if errors:
        raise Error("start_failed", "; ".join(error.message for error in errors))
