"""Validates schedules against the rest of the file, and sets defaults for scheduled programs."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from supervisord_lite.runtime.errors import Violation

from .schema import Config, Schedule
from .spelling import no_such_name

_ONE_OF = {
    ("cron", "every"): 'cron = "0 3 * * *" or every = "5m"',
    ("worker", "program"): 'worker = "NAME" or program = "NAME"',
}

type _Problems = Iterator[tuple[str, str]]  # each key, and what is wrong with it


def with_scheduled_defaults(config: Config, written: Mapping[str, Any]) -> Config:
    """Sets the defaults of each program that has a schedule.

    Such a program does not autostart, and its failure does not stop a node in a container.
    `written` has the programs' tables as they are in the file, to tell which keys were set.
    """
    programs = dict(config.programs)
    for name, program in config.programs.items():
        if config.schedules_of(name):
            restart = replace(program.restart, on_exhausted=program.restart.on_exhausted or "fail")
            autostart = program.autostart and "autostart" in written[name]
            programs[name] = replace(program, autostart=autostart, restart=restart)
    return replace(config, programs=programs)


def schedule_problems(config: Config) -> _Problems:
    for name, schedule in config.schedules.items():
        for check in (_choices, _target, _message, _matches):
            for key, problem in check(config, schedule):
                yield f"schedule.{name}{key}", problem


def _choices(config: Config, schedule: Schedule) -> _Problems:
    for (one, other), example in _ONE_OF.items():
        given = [key for key in (one, other) if getattr(schedule, key) is not None]
        if not given:
            yield "", f"it has neither {one} nor {other}; add {example}"
        elif len(given) == 2:
            yield "", f"it has both {one} and {other}; remove one, or make two schedules"


def _target(config: Config, schedule: Schedule) -> _Problems:
    kinds = {"worker": list(config.workers), "program": list(config.programs)}
    kind, other = ("program", "worker") if schedule.worker is None else ("worker", "program")
    if (name := schedule.target) in kinds[other]:
        yield f".{kind}", f'{name!r} is a {other}; write {other} = "{name}"'
    elif name not in kinds[kind]:
        yield f".{kind}", no_such_name(name, kinds[kind], f"no {kind}")


def _message(config: Config, schedule: Schedule) -> _Problems:
    codec = config.settings.limits.codec
    for key in ("message", "session"):
        if schedule.program is not None and getattr(schedule, key) is not None:
            yield f".{key}", "only a worker takes it; remove it, and use the program's env"
    try:
        codec.json(schedule.message, "the message", codec.message)
    except Violation as error:
        yield ".message", str(error)
    try:
        if schedule.session is not None:
            codec.check_session_name(schedule.session)
    except Violation as error:
        yield ".session", f"{error}; change it, or remove it to make each tick a job"


def _matches(config: Config, schedule: Schedule) -> _Problems:
    if schedule.rule.after(time.time()) == math.inf:
        where = f"{schedule.cron!r} never matches in {schedule.timezone}"
        yield ".cron", f"{where}; choose a day, a weekday and an hour that occur together"
