"""Starts programs on their schedules. Each node does so for itself, and needs no store for it."""

import logging
import math
import time
from pathlib import Path

import msgspec

from ..config import Config, Schedule
from ..core import recurrence
from ..core.records import Tick
from ..folder import write_atomically
from ..processes.tree import Tree
from .timetable import Timetable

log = logging.getLogger("supervisord_lite")


class ProgramTimetable(Timetable):
    def __init__(self, tree: Tree, file: Path) -> None:
        super().__init__()
        self._tree = tree
        self._file = file
        self._schedules: dict[str, Schedule] = {}
        self._ticks = self._saved = _load(file)
        self._is_failing = False

    def configure(self, config: Config) -> None:
        self._schedules = {name: one for name, one in config.schedules.items() if one.program}
        self._woken.set()

    async def ticks(self) -> dict[str, Tick]:
        return self._ticks

    async def _step(self) -> float:
        now, ticks, to_start = time.time(), {}, []
        for name, schedule in self._schedules.items():
            seen = self._ticks.get(name)
            tick = recurrence.replanned(name, schedule.rule, seen, now) or self._ticks[name]
            if tick.next_at <= now:
                due, tick = tick, recurrence.fired(schedule.rule, tick, now)
                if schedule.target in to_start or self._tree.is_under_way(schedule.target):
                    log.info("schedule %s skips a tick, as %s is running", name, schedule.target)
                    tick = recurrence.skipped(due, tick)
                else:
                    log.info("schedule %s starts %s", name, schedule.target)
                    to_start.append(schedule.target)
            ticks[name] = tick
        self._ticks = ticks
        # Save first, so that a kill at this point can't make one tick start a program twice.
        self._save()
        self._tree.start(to_start)
        return min((tick.next_at for tick in ticks.values()), default=math.inf) - time.time()

    def _save(self) -> None:
        """Saves the ticks if they have changed. If that fails, scheduling continues from memory."""
        if self._ticks == self._saved:
            return
        try:
            write_atomically(self._file, msgspec.json.encode(list(self._ticks.values())))
        except OSError as error:
            if not self._is_failing:
                log.error("can't save %s, so a restart may repeat a tick: %s", self._file, error)
            self._is_failing = True
        else:
            self._saved, self._is_failing = self._ticks, False


def _load(file: Path) -> dict[str, Tick]:
    try:
        ticks = msgspec.json.decode(file.read_bytes(), type=list[Tick])
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        log.warning("programs' schedules start afresh, as %s can't be read: %s", file, error)
        return {}
    return {tick.schedule: tick for tick in ticks}
