"""What the rules know besides the store: the configuration, and what waits for each worker."""

from collections import defaultdict
from collections.abc import Mapping

from ...config import Limits, Worker
from ...core.records import Backlog


class Policy:
    """The totals are as of this node's last commit. On a shared store they are read again often."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.workers: Mapping[str, Worker] = {}
        self.open_runs: dict[str, Backlog] = defaultdict(Backlog)
        self.deliveries: dict[str, Backlog] = defaultdict(Backlog)

    def set_totals(self, runs: Mapping[str, Backlog], deliveries: Mapping[str, Backlog]) -> None:
        self.open_runs = defaultdict(Backlog, runs)
        self.deliveries = defaultdict(Backlog, deliveries)

    def worker(self, name: str) -> Worker:
        """One that is no longer configured has the default settings."""
        return self.workers.get(name) or Worker(handler="")
