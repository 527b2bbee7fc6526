"""The restart policy: does this exit merit a restart, is there budget, and who else restarts."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from .units import duration, positive_duration

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]

_MAX_ATTEMPTS = 50


def _budget(value: object) -> float:
    if value == "unlimited":
        return math.inf
    if not str(value).isdecimal():
        raise ValueError(f'{value!r} is not a count; write a whole number or "unlimited"')
    return int(str(value))


def _attempts(value: object) -> float:
    if not (count := _budget(value)):
        raise ValueError('a run needs 1 attempt at least; for no limit, write "unlimited"')
    return count


def _last_resort(value: object) -> str | float:
    if value in ("fail", "exit"):
        return str(value)
    try:
        return positive_duration(value)
    except ValueError:
        raise ValueError(f'{value!r} is not "fail", "exit" or a cool-down such as "5m"') from None


class Backoff(Struct, frozen=True):
    initial: Annotated[float, duration] = 0.5
    factor: Annotated[float, Meta(ge=1, le=1000)] = 2
    max: Annotated[float, duration] = 30
    jitter: Annotated[float, Meta(ge=0, le=1)] = 0.1
    reset_after: Annotated[float, duration] = 60

    def delay(self, earlier: int, chance: float) -> float:
        """The wait after `earlier` restarts in a row. `chance` is a random number in [0, 1)."""
        if not earlier:
            return 0
        plain = min(self.initial * self.factor ** min(earlier - 1, 100), self.max)
        return min(plain * (1 + self.jitter * (2 * chance - 1)), self.max)


class Restart(Struct, frozen=True):
    when: Literal["on-failure", "always", "never"] = "on-failure"
    max_restarts: Annotated[float, _budget] = 5
    within: Annotated[float | None, positive_duration] = None
    backoff: Backoff = Backoff()
    # None: "exit" as PID 1. Otherwise "fail", after which a worker is tried again in a while.
    on_exhausted: Annotated[str | float | None, _last_resort] = None

    def merits(self, failed: bool) -> bool:
        return self.when == "always" or (self.when == "on-failure" and failed)


class WorkerRestart(Restart, frozen=True):
    max_attempts: Annotated[float | None, _attempts] = None

    @property
    def most_attempts(self) -> float:
        """That may crash by a run's own fault, whatever progress it makes."""
        if self.max_attempts is not None:
            return self.max_attempts
        return math.inf if self.max_restarts == math.inf else _MAX_ATTEMPTS


class Budget:
    """The restarts charged to one run, process or group. Times are by any one clock."""

    def __init__(self, streak: int = 0, recent: Iterable[float] = ()) -> None:
        self.streak = streak
        self.recent = deque(recent)

    def charge(self, policy: Restart, now: float, chance: float) -> float | None:
        """The wait before the restart, or None if the budget is spent."""
        spent = self.streak
        if policy.within is not None:
            while self.recent and self.recent[0] <= now - policy.within:
                self.recent.popleft()
            spent = len(self.recent)
            self.streak = min(self.streak, spent)
        if spent >= policy.max_restarts:
            return None
        if policy.within is not None:
            self.recent.append(now)
        self.streak += 1
        return policy.backoff.delay(self.streak - 1, chance)

    def end_streak(self) -> None:
        """Things went well for a while. A sliding window keeps its count."""
        self.streak = 0


def restarted_with(strategy: Strategy, members: Sequence[str], crashed: str) -> Sequence[str]:
    """The members that restart when one has crashed, itself included, in start order."""
    if strategy == "one_for_all":
        return members
    if strategy == "rest_for_one":
        return members[members.index(crashed) :]
    return [crashed]
