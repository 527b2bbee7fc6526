"""All services of a node, started and stopped in the order of their dependencies."""

import asyncio
import difflib
from collections.abc import Callable, Collection

from ..config import Config, Program, Worker
from ..core.errors import Error, NotFound
from ..core.ordering import reachable, start_after
from .groups import Groups
from .lineage import Lineage
from .service import Host, ProgramService, Service

_COMING = ("starting", "backoff")

MakeWorker = Callable[[str, Worker, Host], Service]


class Tree:
    def __init__(
        self,
        config: Config,
        lineage: Lineage,
        make_worker: MakeWorker,
        give_up: Callable[[str], None],
    ) -> None:
        self.services: dict[str, Service] = {}
        self.groups = Groups(self, give_up)
        self.takes_over = self.groups.takes_over
        self.exhausted = self.groups.exhausted
        self._host = Host(config, lineage, self)
        self._make_worker = make_worker
        self._blocked: set[Service] = set()
        self._closed = False
        self._adopt(config)

    @property
    def config(self) -> Config:
        return self._host.config

    def named(self, name: str) -> list[str]:
        """The services that a name on the command line stands for."""
        names = [*self.services, *self.config.groups]
        if name not in names:
            nearest = "".join(difflib.get_close_matches(name, names, 1, cutoff=0))
            raise NotFound("unknown_name", f"nothing is named {name!r}; the nearest is {nearest!r}")
        return self.config.services_in(name)

    def start(self, names: Collection[str], *, fresh: bool = True) -> list[str]:
        """Starts them, and what they need that was not started. Returns all of those in order."""
        wanted = reachable(self._needs, names)
        ordered = [name for name in reachable(self._after, wanted) if name in wanted]
        for name in ordered:
            service = self.services[name]
            if not self._closed and (name in names or not service.wanted):
                service.start(fresh=fresh)
        return ordered

    async def start_and_wait(self, name: str) -> None:
        names = self.named(name)
        self.groups.forgive(name)
        for member in self.start(names):
            if member in names or not self.services[member].ready:
                await self.services[member].wait_until_started()

    async def stop(self, names: Collection[str], *, now: bool = False) -> None:
        """Each stops once those that came after it have. It does not change what is `wanted`."""
        stopped = {name: asyncio.Event() for name in names}
        before: dict[str, list[str]] = {name: [] for name in self._after}
        for name, others in self._after.items():
            for other in others:
                before[other].append(name)

        async def stop(name: str) -> None:
            for later in () if now else reachable(before, before[name]):
                if later in stopped:
                    await stopped[later].wait()
            await self.services[name].stop(now=now)
            stopped[name].set()

        await asyncio.gather(*map(stop, names))

    async def stop_for_good(self, names: Collection[str], *, now: bool = False) -> None:
        for name in names:
            self.services[name].wanted = False
        await self.stop(names, now=now)

    async def restart(self, name: str, *, now: bool) -> None:
        names = self.named(name)
        for member in [found for found in reachable(self._after, names) if found in names]:
            if self.services[member].wanted:
                self.groups.forgive(name)
                await self.services[member].restart(now=now)
            else:
                await self.start_and_wait(member)

    async def close(self, *, now: bool) -> None:
        self._closed = True
        self.groups.close()
        await self.stop_for_good(list(self.services), now=now)

    async def remove_missing(self, config: Config) -> list[str]:
        """The first step of a reload."""
        kept = {name for name, new in config.services.items() if self._same_kind(name, new)}
        removed = [name for name in self.services if name not in kept]
        await self.stop_for_good(removed)
        return removed

    async def reload(self, config: Config, removed: list[str]) -> dict[str, list[str]]:
        """The second. It goes on past a service that fails, and raises that Error at the end."""
        for name in removed:
            self._blocked.discard(self.services.pop(name))
        added = [name for name in config.services if name not in self.services]
        self._adopt(config)
        self.start([name for name in added if self.services[name].config.autostart])
        changed, errors = [], []
        for name in reachable(self._after, self.services):
            if self.services[name].config != (new := config.services[name]):
                changed.append(name)
                try:
                    await self.services[name].reconfigure(new)
                except Error as error:
                    errors.append(error)
        self._unblock()
        if errors:
            raise Error("start_failed", "; ".join(error.message for error in errors))
        return {"added": added, "changed": changed, "removed": removed}

    def blocker(self, service: Service) -> str | None:
        for name in self._after.get(service.name, ()):
            other = self.services[name]
            needed = name in self._needs[service.name]
            if not other.ready and (needed or other.state in _COMING):
                self._blocked.add(service)
                return name
        self._blocked.discard(service)
        return None

    def changed(self, service: Service) -> None:
        self._unblock()

    def _unblock(self) -> None:
        for service in list(self._blocked):
            service.unblock()

    def _same_kind(self, name: str, config: Worker | Program) -> bool:
        return name in self.services and type(self.services[name].config) is type(config)

    def _adopt(self, config: Config) -> None:
        self._host.config = config
        self._needs = {name: config.needs(name) for name in config.services}
        in_sequence = (g for g in config.groups.values() if g.strategy != "one_for_one")
        sequences = (list(map(config.services_in, group.members)) for group in in_sequence)
        self._after = start_after(self._needs, sequences)
        for name, service in config.services.items():
            if name not in self.services:
                make = self._make_worker if isinstance(service, Worker) else ProgramService
                self.services[name] = make(name, service, self._host)  # type: ignore[arg-type]
