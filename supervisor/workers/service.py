"""A worker's processes: spares, restarts with no gap, and what their state means for callers."""

import asyncio
import logging
import os
from itertools import chain
from pathlib import Path
from typing import Any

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

log = logging.getLogger("supervisord_lite")

_OUT_OF_SERVICE: tuple[ProcessState, ...] = ("failed", "backoff", "starting")


class WorkerService(Service):
    kind = "worker"
    launch_keys = ("handler", "options", "env", "umask", "concurrency")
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
        super().__init__(name, config, host)

    @property
    def _spare_count(self) -> int:
        return self.config.spares if self.config.processes else 0

    def is_failure(self, exit: Exit) -> bool:
        return True

    def changed(self, replica: Replica | None = None) -> None:
        serving, promoted = self._roster.processes("running"), self._promote_spares()
        # Any of them may have been waiting for its turn to be recycled.
        concerns_all = replica is None or (self.config.max_runs and self.may_recycle())
        for one in list(serving) if concerns_all else [*promoted, replica]:
            if one in serving and isinstance(child := one.child, WorkerChild) and child.process:
                child.process.open()
                child.process.recycle_if_due()
        failure = None
        if self.state == "failed":
            failure = f"the processes of {self.name} have failed; `status {self.name}` says why"
        self._engine.set_failure(self.name, failure)
        super().changed(replica)

    async def stacks(self) -> list[dict[str, Any]]:
        """Of each of its processes, with those that are loading or on their way out."""
        children = [one for one in self.children if isinstance(one, WorkerChild) and one.pid]
        children.sort(key=lambda child: (child.label, child.started_at))
        return await asyncio.gather(*(child.describe_stacks() for child in children))

    def _promote_spares(self) -> list[Replica]:
        """Each spare that is ready swaps seats with a replica that is not. Returns those spares."""
        lost = chain.from_iterable(map(self._roster.processes, _OUT_OF_SERVICE))
        pairs = list(zip(self._roster.spares("running"), lost, strict=False))
        for spare, replica in pairs:
            log.info("%s takes over as %s", self._label(spare), self._label(replica))
            replica.seat, spare.seat = spare.seat, replica.seat
            for moved in (replica, spare):
                self._roster.file(moved)
                if moved.child:
                    moved.child.label = self._label(moved)
        return [spare for spare, _ in pairs]

    def _new_child(self, replica: Replica, label: str) -> Child:
        setup = setup_of(self._host.config, self.config, identity(self.name, replica.index))
        setup.source_notes = str(self._source_notes) if self._source_notes else None
        lineage, forkserver = self._host.lineage, self._forkservers.for_env(self.config.env)
        scheduler = self._engine.schedulers[self.name]
        return WorkerChild(
            replica, self.config, label, self._file, lineage, setup, scheduler, forkserver
        )

    async def _renew(self, replica: Replica, grace: float | None) -> None:
        child = self.launch(replica)
        await child.settled.wait()
        if child.exit:
            problem = f"the new code of {self.name} did not start, so the old goes on"
            raise Error("start_failed", f"{problem}: {child.exit.message}")
        child.label = self._label(replica)  # its seat may have changed while it loaded
        if replica.state in ("stopping", "stopped"):
            child.stop(0)
        elif old := replica.take_over(child):
            old.stop(grace)


def setup_of(config: Config, worker: Worker, env: dict[str, str]) -> wire.Setup:
    return wire.Setup(
        worker.handler,
        worker.options,
        os.path.realpath(config.directory),  # it keeps the release that is current now
        env | worker.env,
        worker.concurrency,
        config.settings.limits.codec,
        worker.umask,
        logs_as_json=config.settings.logs.format == "json",
    )
