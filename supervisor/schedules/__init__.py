"""A node's schedules: those that start its programs, and those that send to workers."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from ..config import Config
from ..core.records import Tick
from ..folder import StateFolder
from ..processes.tree import Tree
from .programs import ProgramTimetable
from .timetable import Timetable
from .workers import WorkerTimetable, declaration
lazy from ..sessions.engine import Engine

__all__ = ["Schedules", "changes", "declaration"]


class Schedules:
    def __init__(self, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]) -> None:
        self._spawn = spawn
        self._timetables: dict[str, Timetable] = {}  # by the kind of service
        self._tasks: list[asyncio.Task[None]] = []
        self._closed = False

    def configure(
        self, config: Config, folder: StateFolder, tree: Tree, engine: Engine | None
    ) -> None:
        """Applies the configuration, at the start and at each reload.

        A node that had no workers may get its first engine in a reload.
        """
        if "program" not in self._timetables:
            self._add("program", ProgramTimetable(tree, folder.schedules))
        if engine and "worker" not in self._timetables:
            self._add("worker", WorkerTimetable(engine))
        for timetable in self._timetables.values():
            timetable.configure(config)

    async def ticks(self, kind: str) -> dict[str, Tick]:
        """Returns the state of each "worker" or "program" schedule. May raise Unavailable."""
        return await self._timetables[kind].ticks() if kind in self._timetables else {}

    def close(self) -> None:
        """Stops firing. A tick that falls due later is left for the next start or another node."""
        self._closed = True
        for task in self._tasks:
            task.cancel()

    def _add(self, kind: str, timetable: Timetable) -> None:
        self._timetables[kind] = timetable
        if not self._closed:
            self._tasks.append(self._spawn(timetable.run()))


def changes(old: Config, new: Config) -> dict[str, list[str]]:
    """Returns the names of the schedules that a reload adds, changes and removes.

    Each gets the prefix `schedule.`, because a schedule can have the same name as a service.
    """
    before, after = old.schedules, new.schedules
    names = {
        "added": [name for name in after if name not in before],
        "changed": [name for name in after if before.get(name, after[name]) != after[name]],
        "removed": [name for name in before if name not in after],
    }
    return {what: [f"schedule.{name}" for name in some] for what, some in names.items()}
