"""Computes when a schedule fires. Each firing is called a tick.

A schedule's only state is a `Tick` record, which holds the time of its next tick. Once that time
has passed, by however much, the schedule fires once and the following tick is computed from the
present. So ticks that were missed during a stop, a suspend or a forward clock jump become one.

If the present is earlier than the record's `planned_at`, the clock has been set back. An interval
then starts again from the present. A cron rule keeps its plan, so that it repeats no tick, unless
the step was so large that the clock must have been wrong before.

Times are seconds since 1970.
"""

import heapq
import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
lazy from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace
lazy from cronsim import CronSim

from .records import Tick

# Seconds; Debian's cron also takes a larger step for a correction of the clock.
_CORRECTION = 3 * 3600
_YEARS_AHEAD = 50  # as far as cronsim looks


class Every(Struct, frozen=True):
    seconds: float

    def __str__(self) -> str:
        return f"every {self.seconds!r}s"

    def after(self, now: float, due_at: float | None = None) -> float:
        """Returns the next tick's time, counted from `due_at` so that lateness does not add up.

        If a whole interval has been missed, it is counted from `now` instead.
        """
        if due_at is not None and now < due_at + self.seconds:
            return due_at + self.seconds
        return now + self.seconds

    def starts_again(self, set_back: float) -> bool:
        return set_back > 0


class Cron(Struct, frozen=True):
    expression: str  # five fields, or six with the seconds first
    timezone: str

    def __str__(self) -> str:
        return f"{self.expression.upper()} in {self.timezone}"

    def after(self, now: float, due_at: float | None = None) -> float:
        """Returns the time of the first match after `now`, or infinity if 50 years have none."""
        # In an hour that occurs twice, cronsim gives the first occurrence of a fixed time even if
        # that is past, so the matches are filtered.
        return next((at for at in self._matches(now - 60) if at > now), math.inf)

    def starts_again(self, set_back: float) -> bool:
        return set_back > _CORRECTION

    def _matches(self, since: float) -> Iterator[float]:
        """Yields the matching times from `since` on.

        cronsim handles daylight saving only for five-field expressions, so it is asked for the
        minutes and the seconds are added here.
        """
        zone = UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)
        start, fields = datetime.fromtimestamp(since, zone), self.expression.split()[-5:]
        minutes: Iterator[float]
        if fields[0].startswith("*") or fields[1].startswith("*"):
            minutes = heapq.merge(
                *(_local_matches(" ".join(fields), start, fold) for fold in (0, 1))
            )
        else:
            minutes = map(datetime.timestamp, CronSim(" ".join(fields), start))
        seconds = sorted(CronSim(self.expression, start).seconds)
        return (minute + second for minute in minutes for second in seconds)


def _local_matches(expression: str, start: datetime, fold: int) -> Iterator[float]:
    """Yields the instants at which the local clock shows a time that matches the expression.

    `fold` picks the first or the second occurrence of a local time that occurs twice.

    cronsim is given no time zone here. With one, it adds a tick when a clock change skips midnight,
    and loses ticks when the clocks move by half an hour.
    """
    about_to_repeat = start.replace(fold=1).timestamp() - start.timestamp()
    first = start.replace(tzinfo=None) - timedelta(seconds=about_to_repeat)
    for reading in CronSim(expression, first):
        if reading.year > start.year + _YEARS_AHEAD:
            return
        at = reading.replace(tzinfo=start.tzinfo, fold=fold).timestamp()
        if datetime.fromtimestamp(at, start.tzinfo).replace(tzinfo=None) == reading:
            yield at


type Rule = Every | Cron


def replanned(schedule: str, rule: Rule, seen: Tick | None, now: float) -> Tick | None:
    """Returns a new `Tick` if the schedule has none, its rule changed or the clock was set back.

    Returns None if the stored one, `seen`, is still valid.
    """
    if seen is None:
        return Tick(schedule, str(rule), rule.after(now), now)
    if seen.rule != str(rule) or rule.starts_again(seen.planned_at - now):
        return replace(seen, rule=str(rule), next_at=rule.after(now), planned_at=now)
    return None


def fired(rule: Rule, due: Tick, now: float, run: str | None = None) -> Tick:
    next_at = rule.after(now, due.next_at)
    return replace(due, next_at=next_at, planned_at=now, last_at=now, last_run=run)


def skipped(due: Tick, had_it_fired: Tick) -> Tick:
    """Returns the record after a skipped tick: the next time advances, but not the last firing."""
    return replace(
        had_it_fired, last_at=due.last_at, last_run=due.last_run, skipped=due.skipped + 1
    )
