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
        raise ValueError('a run needs at least 1 attempt; for no limit, write "unlimited"')
    return count


def _on_exhausted(value: object) -> str | float:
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
        """Seconds to wait after `earlier` restarts in a row. `chance` is random, in [0, 1)."""
        if not earlier:
            return 0
        plain = min(self.initial * self.factor ** min(earlier - 1, 100), self.max)
        return min(plain * (1 + self.jitter * (2 * chance - 1)), self.max)


class Restart(Struct, frozen=True):
    when: Literal["on-failure", "always", "never"] = "on-failure"
    max_restarts: Annotated[float, _budget] = 5
    within: Annotated[float | None, positive_duration] = None
    backoff: Backoff = Backoff()
    # None means "exit" if the node is PID 1. Otherwise it means "fail", except that a failed worker
    # is tried again after a cool-down.
    on_exhausted: Annotated[str | float | None, _on_exhausted] = None

    def should_restart(self, failed: bool) -> bool:
        """Whether an exit calls for a restart under `when`, regardless of the budget."""
        return self.when == "always" or (self.when == "on-failure" and failed)


class WorkerRestart(Restart, frozen=True):
    max_attempts: Annotated[float | None, _attempts] = None

    @property
    def most_attempts(self) -> float:
        """How many of a run's attempts may crash by its own fault, even if it makes progress."""
        if self.max_attempts is not None:
            return self.max_attempts
        return math.inf if self.max_restarts == math.inf else _MAX_ATTEMPTS


class Budget:
    """Counts the restarts charged to one run, process or group. Times must all use one clock."""

    def __init__(self, streak: int = 0, recent: Iterable[float] = ()) -> None:
        self.streak = streak
        self.recent = deque(recent)

    def charge(self, policy: Restart, now: float, chance: float) -> float | None:
        """Charges one restart, and returns the seconds to wait, or None if the budget is spent."""
        spent = self.streak
        if policy.within is not None:
            # A restart is in the future if the clock has been set back.
            while self.recent and abs(now - self.recent[0]) >= policy.within:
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
        """Resets the streak after a healthy period. The count for `restart.within` is kept."""
        self.streak = 0


def restarted_with(strategy: Strategy, members: Sequence[str], crashed: str) -> Sequence[str]:
    """The members that restart when one has crashed, itself included, in start order."""
    if strategy == "one_for_all":
        return members
    if strategy == "rest_for_one":
        return members[members.index(crashed) :]
    return [crashed]
