"""Power cuts: every process on a machine ends at once, and its disk forgets what was not synced.

The machine is the node's or, in a cluster, PostgreSQL's. What the handlers note for the checker is
kept on another disk, like their effects on the outside world.
"""

import contextlib
import signal
import time

import psutil

from harness import alive, wait_for
from harness.support import signal_all

from .disk import own_disk
from .faults import Faults
from .stage import own_postgres


class PowerCuts(Faults):
    spares_supervisors = False

    @classmethod
    def set_up(cls, stack, make_stage, cluster):
        disk = stack.enter_context(own_disk())
        if not cluster:
            return cls(make_stage(state_dir=str(disk.path / "state")), disk)
        postgres = stack.enter_context(own_postgres(parent=disk.path))
        disk.sync()  # initdb was told not to
        return cls(make_stage(postgres), disk)

    def __init__(self, stage, disk):
        super().__init__(stage)
        self._disk = disk
        self.weights = {"cut_the_power": 5, "cut_the_power_after_some_writes": 4}
        self.weights["cut_the_power_again_as_it_starts"] = 1
        if stage.postgres:
            self.weights = {"cut_the_power_of_postgres": 1}

    def cut_the_power(self):
        self._let_it_work()
        self._cut_the_nodes_power(tear=False)
        return self.stage.start(self.stage.nodes[0])

    def cut_the_power_after_some_writes(self):
        """Parts of what was not synced have reached the disk, so a commit can be torn."""
        self._let_it_work()
        self._cut_the_nodes_power(tear=True)
        return self.stage.start(self.stage.nodes[0])

    def cut_the_power_again_as_it_starts(self):
        """The second cut comes once the store is open, while the node recovers from the first."""
        node = self._let_it_work()
        self._cut_the_nodes_power(tear=False)
        supervisor = psutil.Process(node.launch().process.pid)
        wait_for(lambda: _has_a_store_open(supervisor), longest_pause=0.002)
        time.sleep(self._random.uniform(0, 0.05))
        self._cut_the_nodes_power(tear=True)
        return self.stage.start(node)

    def cut_the_power_of_postgres(self):
        self._let_it_work()
        self._cut(self.stage.postgres.processes())
        # Its old pid may still be a zombie's, as it could not be after a real power cut.
        (self.stage.postgres.folder / "data" / "postmaster.pid").unlink(missing_ok=True)
        self.stage.postgres.start()
        return True

    def _cut_the_nodes_power(self, tear):
        [node] = self.stage.nodes
        self._cut([psutil.Process(node.process.pid), *self.stage.family(node)], tear)
        node.process.wait()

    def _cut(self, processes, tear=False):
        """They are stopped first, so that none sees another end or the disk fail."""
        signal_all(processes, signal.SIGSTOP)
        try:
            if tear:
                self._disk.write_back_some(self._random)
            self._disk.cut_power()
        finally:
            signal_all(processes, signal.SIGKILL)
        wait_for(lambda: not any(alive(process.pid) for process in processes), what="their end")
        self._disk.restore_power()


def _has_a_store_open(process):
    with contextlib.suppress(FileNotFoundError):
        return any(file.path.endswith("store.db") for file in process.open_files())
    return False
