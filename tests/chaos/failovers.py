"""Failovers: the primary PostgreSQL is lost for good, and its standby is promoted.

The nodes' URL lists both servers, as the manual says. Before each failover the standby is made to
fall behind, so the primary is lost with commits that only it has. None may have been acknowledged.
The new primary works alone until a standby has been cloned in the old one's place.
"""

import signal
import time

import psutil

from harness import wait_for
from harness.support import signal_all

from .faults import Faults
from .stage import own_postgres


class Failovers(Faults):
    standby_names = "*"  # any standby is a synchronous one

    @classmethod
    def set_up(cls, stack, make_stage, cluster):
        primary = stack.enter_context(own_postgres())
        standby = stack.enter_context(own_postgres(standby_of=primary))
        hosts = ",".join(f"{server.host}:{server.port}" for server in (primary, standby))
        url = f"postgresql://tester@{hosts}/postgres?target_session_attrs=read-write"
        return cls(make_stage(primary, store=url), standby)

    def __init__(self, stage, standby):
        super().__init__(stage)
        self._standby = standby
        self.weights = {
            "fail_over_from_a_postgres_that_crashed": 2,
            "fail_over_from_a_postgres_that_went_silent": 1,
        }

    def fail_over_from_a_postgres_that_crashed(self):
        """Its connections are reset, and new ones are refused."""
        self._hold_the_standby_back().crash()
        self._promote_the_standby()
        return True

    def fail_over_from_a_postgres_that_went_silent(self):
        """Nothing tells the nodes, and it stays so until they are at work on the new primary."""
        primary = self._hold_the_standby_back()
        signal_all(primary.processes(), signal.SIGSTOP)
        try:
            self._promote_the_standby()
            self.stage.pulses.wait_for_new_runs(1)
        finally:
            primary.crash()
        return True

    def _hold_the_standby_back(self):
        """Stops the process that feeds it, and returns the primary."""
        primary = self.stage.postgres
        if self._standby.is_gone:
            self._standby.follow(primary)
        primary.reconfigure("synchronous_standby_names", self.standby_names)
        primary.execute("CHECKPOINT")  # it is the checkpointer that puts that setting into effect
        self._let_it_work()
        [(pid,)] = primary.execute("SELECT pid FROM pg_stat_replication")
        psutil.Process(pid).suspend()
        self._wait_for_a_commit_that_the_standby_lacks()
        time.sleep(self._random.uniform(0.1, 0.4))
        return primary

    def _wait_for_a_commit_that_the_standby_lacks(self):
        waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        wait_for(lambda: self.stage.postgres.execute(waiting), 60, "a commit to be held up")

    def _promote_the_standby(self):
        self._standby.promote()
        self.stage.postgres, self._standby = self._standby, self.stage.postgres
