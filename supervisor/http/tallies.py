"""Counts what only a commit knows. It runs with each one, so it is small and imports nothing."""

from bisect import bisect_left
from collections import Counter, defaultdict

from ..core.records import worker_of
from ..sessions.engine import Engine
from ..sessions.ledger import Ledger

BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


class Tallies:
    def __init__(self, engine: Engine) -> None:
        self.commits = Durations()
        self.queued: dict[str, Durations] = defaultdict(Durations)
        self.ended: Counter[tuple[str, str]] = Counter()  # by worker and status
        engine.committer.observe = self.commits.add
        engine.on_commit = self._committed

    def _committed(self, ledger: Ledger) -> None:
        now = ledger.books.now
        for run in ledger.books.runs.values():
            if run.claimed == now and run.attempts == 1 and run.submitted:
                # The store's clock can step back, and a histogram's sum must not.
                self.queued[worker_of(run.key)].add(max(now - run.submitted, 0))
            if run.settled == now:
                self.ended[worker_of(run.key), run.status] += 1
