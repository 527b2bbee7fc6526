"""A worker's processes: spares, restarts with no gap, and what their state means for callers."""

import asyncio
import logging
import os
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from supervisord_lite.runtime import wire

from ..config import Config, Worker
from ..core.errors import Error
from ..core.exits import Exit
from ..core.lifecycles import ProcessState
from ..processes.child import Child
from ..processes.environment import identity
from ..processes.replica import Replica
from ..processes.service import Host, Service
from ..sessions.engine import Engine
from .child import WorkerChild
from .forkserver import Forkservers
from .templates import Forker, Template, Templates

log = logging.getLogger("supervisord_lite")

_OUT_OF_SERVICE: tuple[ProcessState, ...] = ("failed", "backoff", "starting")


class WorkerService(Service):
    kind = "worker"
    launch_keys = ("handler", "options", "preload", "env", "umask", "concurrency")
    config: Worker

    def __init__(
        self,
        name: str,
        config: Worker,
        host: Host,
        engine: Engine,
        forkservers: Forkservers,
        source_notes: Path | None,
    ) -> None:
        self._source_notes = source_notes
        self._engine = engine
        self._forkservers = forkservers
        self._templates: Templates | None = None
        super().__init__(name, config, host)

    @property
    def _spare_count(self) -> int:
        return self.config.spares if self.config.processes else 0

    def is_failure(self, exit: Exit) -> bool:
        return True

    def changed(self, replica: Replica | None = None) -> None:
        serving, promoted = self._roster.processes("running"), self._promote_spares()
        # Any of the serving replicas may have been waiting for its turn to be recycled.
        concerns_all = replica is None or (self.config.max_runs and self.may_recycle())
        for one in list(serving) if concerns_all else [*promoted, replica]:
            if one in serving and isinstance(child := one.child, WorkerChild) and child.process:
                child.process.open()
                child.process.recycle_if_due()
        failure = None
        if self.state == "failed":
            failure = f"the processes of {self.name} have failed; `status {self.name}` says why"
        self._engine.set_failure(self.name, failure)
        if self.state in ("failed", "stopped") or not self.config.processes:
            self._retire_templates()
        super().changed(replica)

    async def stop(self, *, now: bool = False) -> None:
        self._retire_templates()
        leaving = list(self.helpers)
        await super().stop(now=now)
        for helper in leaving:
            helper.stop(0)
        for helper in leaving:
            await helper.ended.wait()

    async def restart(self, replicas: list[Replica], *, now: bool = False) -> None:
        if replicas:
            # Preload again, because a module may have read data files when it was imported.
            self._retire_templates()
        await super().restart(replicas, now=now)
        for child in list(self.children) if now else ():
            if isinstance(child, WorkerChild) and child.is_draining:  # since an earlier restart
                child.stop(0)

    async def stacks(self) -> list[dict[str, Any]]:
        """Returns the stacks of all the worker's processes, even those loading or stopping."""
        children = [one for one in self.children if isinstance(one, WorkerChild) and one.pid]
        children.sort(key=lambda child: (child.label, child.started_at))
        return await asyncio.gather(*(child.describe_stacks() for child in children))

    def _promote_spares(self) -> list[Replica]:
        """Swaps each ready spare with a replica that is down. Returns the promoted spares."""
        lost = chain.from_iterable(map(self._roster.processes, _OUT_OF_SERVICE))
        pairs = list(zip(self._roster.spares("running"), lost, strict=False))
        for spare, replica in pairs:
            log.info("%s takes over as %s", self._label(spare), self._label(replica))
            replica.seat, spare.seat = spare.seat, replica.seat
            for moved in (replica, spare):
                self._roster.update(moved)
                if moved.child:
                    moved.child.label = self._label(moved)
        return [spare for spare, _ in pairs]

    def _new_child(self, replica: Replica, label: str) -> Child:
        setup = setup_of(self._host.config, self.name, self.config, replica.index)
        setup.source_notes = str(self._source_notes) if self._source_notes else None
        templates = self._templates_for(replace(setup, identity={}))
        lineage, scheduler = self._host.lineage, self._engine.schedulers[self.name]
        return WorkerChild(
            replica, self.config, label, self._file, lineage, setup, scheduler, templates
        )

    def _templates_for(self, setup: wire.Setup) -> Templates:
        if not (self._templates and self._templates.are_current_for(setup)):
            self._retire_templates()
            server = self._forkservers.for_env(self.config.env)
            self._templates = Templates(self.name, setup, server, self._new_template)
        return self._templates

    def _new_template(self, setup: wire.Setup, batches: list[list[str]], fork: Forker) -> Template:
        label, lineage = f"{self.name}/preload", self._host.lineage
        template = Template(self.config, label, self._file, lineage, setup, batches, fork)
        self.helpers = [*(one for one in self.helpers if not one.exit), template]
        return template

    def _retire_templates(self) -> None:
        if self._templates:
            self._templates.retire()
            self._templates = None

    async def _renew(self, replica: Replica, grace: float | None) -> None:
        child = self.launch(replica)
        await child.settled.wait()
        if child.exit:
            problem = f"the new code of {self.name} did not start, so the old code keeps running"
            raise Error("start_failed", f"{problem}: {child.exit.message}")
        child.label = self._label(replica)  # its seat may have changed while it loaded
        if replica.state in ("stopping", "stopped"):
            child.stop(0)
        elif old := replica.take_over(child):
            old.stop(grace)


def setup_of(config: Config, name: str, worker: Worker, index: int) -> wire.Setup:
    shared, own = identity(name), identity(name, index)
    return wire.Setup(
        worker.handler,
        worker.options,
        os.path.realpath(config.directory),  # pins the process to the release that is current now
        shared | worker.env,
        worker.concurrency,
        config.settings.limits.codec,
        worker.umask,
        logs_as_json=config.settings.logs.format == "json",
        preload=worker.preload,
        identity={key: own[key] for key in own.keys() - shared.keys() - worker.env.keys()},
    )
