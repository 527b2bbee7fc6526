"""Failovers: the primary PostgreSQL is lost for good, and its standby is promoted.

The nodes' URL lists both servers, as the manual says. Before each failover the standby is made to
fall behind, so the primary is lost with commits that only it has. None may have been acknowledged.
A new standby is then cloned in the old primary's place, for the next failover.
"""

import contextlib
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
        for server in primary, standby:
            server.reconfigure("synchronous_standby_names", cls.standby_names)
        hosts = ",".join(f"{server.host}:{server.port}" for server in (primary, standby))
        url = f"postgresql://tester@{hosts}/postgres?target_session_attrs=read-write"
        return cls(make_stage(primary, store=url), standby)

    def __init__(self, stage, standby):
        super().__init__(stage)
        self._standby = standby
        self._lost_commits = 0
        self.weights = {"fail_over_from_a_postgres_that_crashed": 2}
        self.weights["fail_over_from_a_postgres_that_went_silent"] = 1

    def fail_over_from_a_postgres_that_crashed(self):
        """Its connections are reset, and new ones are refused."""
        if not self._let_it_work():
            return False
        with self._standby_behind() as primary:
            primary.crash()
        self._promote_the_standby()
        return self._replace(primary)

    def fail_over_from_a_postgres_that_went_silent(self):
        """Nothing tells the nodes, and it stays so until they are at work on the new primary."""
        if not self._let_it_work():
            return False
        with self._standby_behind() as primary:
            signal_all(primary.processes(), signal.SIGSTOP)
        try:
            self._promote_the_standby()
            # Its port is taken, so the new primary must do without a standby, as one may.
            self.stage.postgres.reconfigure("synchronous_standby_names", "")
            self._wait_for_a_new_run()
        finally:
            primary.crash()
        self.stage.postgres.reconfigure("synchronous_standby_names", self.standby_names)
        return self._replace(primary)

    def figures(self):
        return {"failovers left commits behind that only the old primary had": self._lost_commits}

    @contextlib.contextmanager
    def _standby_behind(self):
        """Stops the process that feeds it."""
        primary = self.stage.postgres
        [(pid,)] = primary.execute("SELECT pid FROM pg_stat_replication")
        psutil.Process(pid).suspend()
        time.sleep(self._random.uniform(0.05, 0.4))
        waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        self._lost_commits += bool(primary.execute(waiting))
        yield primary

    def _promote_the_standby(self):
        self._standby.promote()
        self.stage.postgres = self._standby

    def _replace(self, lost):
        lost.follow(self.stage.postgres)
        self._standby = lost
        return True

    def _wait_for_a_new_run(self):
        pulses = self.stage.pulses
        known = pulses.runs()
        wait_for(lambda: pulses.runs() - known, timeout=60, what="work on the new primary")
