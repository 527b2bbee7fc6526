"""Partitions: three nodes that lose the way to PostgreSQL, the way back, or both."""

import contextlib
import time

from .faults import Faults
from .network import HUB, own_network
from .stage import LEASE, own_postgres

_BOTH = "to", "from"


class Partitions(Faults):
    @classmethod
    def set_up(cls, stack, make_stage, cluster):
        machines = stack.enter_context(own_network(3))
        postgres = stack.enter_context(own_postgres(host=HUB))
        for machine in machines:
            machine.install_firewall(postgres.port)
        return cls(make_stage(postgres, machines), machines)

    def __init__(self, stage, machines):
        super().__init__(stage)
        self._machines = dict(zip(stage.nodes, machines, strict=True))
        self.weights = {
            "cut_a_node_off_from_postgres": 3,
            "drop_what_a_node_sends_to_postgres": 3,
            "drop_what_postgres_sends_to_a_node": 3,
            "cut_a_node_off_from_postgres_until_taken_over": 2,
            "cut_all_nodes_off_from_postgres": 1,
        }

    def cut_a_node_off_from_postgres(self):
        return self._cut_for_a_while([self._let_it_work()], _BOTH)

    def drop_what_a_node_sends_to_postgres(self):
        """It still hears of the others' commits."""
        return self._cut_for_a_while([self._let_it_work()], ["to"])

    def drop_what_postgres_sends_to_a_node(self):
        """A commit that it has sent takes effect, and it is not told."""
        return self._cut_for_a_while([self._let_it_work()], ["from"])

    def cut_a_node_off_from_postgres_until_taken_over(self):
        ways = self._random.choice((_BOTH, ["to"], ["from"]))
        node = self._let_it_work()
        return self._until_taken_over(node, self._cut([node], ways))

    def cut_all_nodes_off_from_postgres(self):
        self._let_it_work()
        return self._cut_for_a_while(self.stage.nodes, _BOTH)

    def figures(self):
        machines = list(self._machines.values())
        to, back = machines[0].dropped("to"), sum(one.dropped("from") for one in machines)
        return {"packets dropped on the way to PostgreSQL": to, "on the way back": back}

    def _cut_for_a_while(self, nodes, ways):
        """For a moment, to about the end of the lease, or until the nodes give connections up."""
        least, most = self._random.choice(((0.05, 0.4), (0.6, 1.1), (1.1, 3)))
        with self._cut(nodes, ways):
            time.sleep(LEASE * self._random.uniform(least, most))
        return True

    @contextlib.contextmanager
    def _cut(self, nodes, ways):
        with contextlib.ExitStack() as stack:
            for machine in map(self._machines.get, nodes):
                machine.cut(ways)
                stack.callback(machine.mend, ways)
            yield
