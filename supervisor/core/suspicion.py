"""Finds the run that kills a shared process, by halving the suspects at each death.

When a process dies with several runs in it, any of them could be the cause. They are retried
together as a cohort. Each time that a cohort's process dies again, the cohort is split in two,
until the guilty run dies alone and can be charged.
"""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

_LONGEST_PROBATION = 3600.0
_numbers = count()


class Cohort(NamedTuple):
    """Runs that are retried together, with a process to themselves."""

    deaths: int
    number: int

    @property
    def probation(self) -> float:
        """Seconds for which other runs are kept out of the cohort's process.

        The time doubles with each death, so that a run which is slow to kill is isolated too.
        """
        return min(0.1 * 2.0 ** min(self.deaths, 20), _LONGEST_PROBATION)


def regroup(suspects: Sequence[Cohort | None]) -> list[Cohort]:
    """The next cohort of each run that was in a process when it died.

    Runs that were not yet suspects stay together, because most deaths have an outside cause, and
    then every run should be retried at once.
    """
    halves: dict[tuple[Cohort | None, int], Cohort] = {}
    seen: dict[Cohort | None, int] = {}
    result = []
    for cohort in suspects:
        seen[cohort] = seen.get(cohort, 0) + 1
        half = (cohort, seen[cohort] % 2 if cohort else 0)
        if half not in halves:
            halves[half] = Cohort(cohort.deaths + 1 if cohort else 1, next(_numbers))
        result.append(halves[half])
    return result
