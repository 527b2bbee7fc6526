"""Collects the metrics that come from commits: commit times, queue times and ended runs."""

from bisect import bisect_left
from collections import Counter, defaultdict

from ..core.keys import worker_of
from .commit.record import Commit

BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)


class Durations:
    """A histogram of seconds."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


class Metrics:
    def __init__(self) -> None:
        self.commits = Durations()
        self.queued: dict[str, Durations] = defaultdict(Durations)
        self.ended: Counter[tuple[str, str]] = Counter()  # by worker and status

    def note(self, commit: Commit) -> None:
        self.commits.add(commit.seconds)
        for grant in commit.grants:
            if (run := grant.work.run).attempts == 1 and run.submitted and not run.waking:
                # The store's clock can step back, and a histogram's sum must not.
                self.queued[grant.session.worker].add(max(commit.now - run.submitted, 0))
        for run in commit.ended:
            self.ended[worker_of(run.key), run.status] += 1
