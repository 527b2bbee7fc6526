"""A network of the test's own, whose firewall can cut a node off from PostgreSQL.

The test's thread moves into a new namespace, the hub, where PostgreSQL and the clients are. Each
node has a namespace too, with one link to the hub. Packets are dropped as they arrive, so that
their sender is told nothing. Clients can still reach a node that is cut off.
"""

import contextlib
import json
import os
import subprocess

from harness.namespaces import need_tools, own_namespace, run

HUB = "192.0.2.254"  # these addresses are reserved for examples

_FIREWALL = """
table ip chaos {{
    set cut {{ type ipv4_addr; }}
    counter dropped {{ }}
    chain arriving {{
        type filter hook input priority filter;
        ip saddr @cut tcp {end} {port} counter name dropped drop
    }}
}}
"""


@contextlib.contextmanager
def own_network(size):
    """Gives the nodes' machines."""
    need_tools("ip", "nft", "nsenter")
    with contextlib.ExitStack() as stack:
        hub = _hold(stack, stack.enter_context(own_namespace("net")))
        run(*hub, "ip", "address", "add", f"{HUB}/32", "dev", "lo")
        machines = []
        for number in range(1, size + 1):
            with own_namespace("net") as namespace:
                inside = _hold(stack, namespace)
            machines.append(Machine(number, inside, hub))
        yield machines


class Machine:
    """`inside` and `hub` are commands that run another in that namespace."""

    def __init__(self, number, inside, hub):
        self.host = f"192.0.2.{number}"
        self.inside = inside
        # Where the packets that go each way arrive, where they come from, and PostgreSQL's end.
        self._ways = {"to": (hub, self.host, "dport"), "from": (inside, HUB, "sport")}
        link, namespace = f"node{number}", inside[1].removeprefix("--net=")
        run(*hub, "ip", "-batch", "-", input=f"""
            link add name {link} type veth peer name hub netns {namespace}
            link set {link} up
            route add {self.host} dev {link} src {HUB}""")  # fmt: skip
        run(*inside, "ip", "-batch", "-", input=f"""
            address add {self.host}/24 dev hub
            link set hub up""")  # fmt: skip

    def install_firewall(self, port):
        """`port` is PostgreSQL's."""
        for place, _, end in self._ways.values():
            rules = _FIREWALL.format(end=end, port=port)
            run(*place, "nft", "-f", "-", input=f"table ip chaos\ndelete table ip chaos{rules}")

    def cut(self, ways):
        """`ways` has "to" or "from" PostgreSQL, or both."""
        self._change("add", ways)

    def mend(self, ways):
        self._change("delete", ways)

    def _change(self, verb, ways):
        for place, source, _ in map(self._ways.get, ways):
            run(*place, "nft", f"{verb} element ip chaos cut {{ {source} }}")

    def dropped(self, way):
        """Packets so far. Those on their way to PostgreSQL are counted for all nodes together."""
        command = *self._ways[way][0], "nft", "--json", "list counter ip chaos dropped"
        return json.loads(subprocess.check_output(command))["nftables"][-1]["counter"]["packets"]


def _hold(stack, namespace):
    """Keeps it alive, and gives the command that enters it."""
    file = stack.enter_context(namespace.open("rb"))
    return "nsenter", f"--net=/proc/{os.getpid()}/fd/{file.fileno()}"
