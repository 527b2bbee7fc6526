"""What the rules need besides the store: the configuration, and each worker's backlog."""

from collections import defaultdict
from collections.abc import Mapping

from ...config import Limits, Worker
from ...core.records import Backlog


class Policy:
    """The backlogs are as of this node's last commit.

    Maintenance rereads them on a shared store.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.workers: Mapping[str, Worker] = {}
        self.open_runs: dict[str, Backlog] = defaultdict(Backlog)
        self.deliveries: dict[str, Backlog] = defaultdict(Backlog)

    def set_totals(self, runs: Mapping[str, Backlog], deliveries: Mapping[str, Backlog]) -> None:
        self.open_runs = defaultdict(Backlog, runs)
        self.deliveries = defaultdict(Backlog, deliveries)

    def worker(self, name: str) -> Worker:
        """Returns the worker's settings, or the defaults if it is no longer configured."""
        return self.workers.get(name) or Worker(handler="")
