"""An upgrade under load: the nodes begin on the first release, and are replaced one at a time.

The same clients go on throughout, and one history is checked across both versions.
"""

import signal
import time
from functools import partial

from harness import release, wait_for

from .faults import Faults
from .planner import Planner
from .stage import LEASE


class Upgrade(Faults):
    @classmethod
    def set_up(cls, stack, make_stage, cluster):
        # No fault here excuses a lapse of the lease, so it must outlast a busy machine's pauses.
        return super().set_up(stack, partial(make_stage, lease=4 * LEASE), cluster)

    def __init__(self, stage):
        super().__init__(stage)
        self.weights = {"kill_worker": 3, "freeze_worker": 2}
        self._open_runs = 0
        self._old_nodes = {node: node.env["PYTHONPATH"] for node in stage.nodes}
        code = release.install(stage.folder / "release")
        for node, path in self._old_nodes.items():
            node.env["PYTHONPATH"] = f"{code}:{path}"

    def possible_clients(self, crowd):
        """The release has no steps or waits."""
        return [sort for sort in crowd if not (self._old_nodes and sort is Planner)]

    def deal(self, weights, count):
        """The upgrade comes after the first stretch of faults."""
        yield from super().deal(weights, count)
        if self._old_nodes:
            self.land("upgrade")

    def upgrade(self):
        self._let_it_work()
        self._open_runs = len(wait_for(self.stage.pulses.attempts, 60, "a run to execute"))
        while self._old_nodes:
            node, path = self._old_nodes.popitem()
            assert not _runs_todays_code(node)
            self.stage.stop(node, self._random.choice((signal.SIGKILL,) * 3 + (signal.SIGTERM,)))
            node.env["PYTHONPATH"] = path
            assert _runs_todays_code(self.stage.start(node))
            if self._old_nodes:  # clients go on calling them
                time.sleep(self._random.uniform(0, LEASE))
        return True

    def figures(self):
        return {"runs were executing as the upgrade began": self._open_runs}


def _runs_todays_code(node):
    """The release has no list of runs."""
    return node.http.get("/runs").status_code != 404
