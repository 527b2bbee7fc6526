"""A stream that can't be repeated stays whole, whatever happens to its owner or the database."""

import contextlib
import itertools
import signal
import time

import httpx
import pytest

from harness import alive, wait_for
from harness.postgres import Postgres, find_binaries
from harness.proxy import Proxy

LEASE = 2


class Listener:
    """Takes a few events from one node, hangs up, and resumes at the next."""

    def __init__(self, gate):
        self.seen = []
        self._gate = gate

    def until(self, condition, *nodes):
        for node in itertools.cycle(nodes):
            events = node.events("dice/s", after=self.seen[-1].id if self.seen else None)
            with contextlib.closing(events):
                for event in itertools.islice(events, 5):
                    self.seen.append(event)
                    assert event.event in ("token", "done"), event
                    if condition(event):
                        return event
        return None

    def until_on(self, name, *nodes):
        """Returns the pid of the worker there."""
        return self.until(lambda event: event.data["on"] == name, *nodes).data["pid"]

    def more(self, *nodes):
        enough = len(self.seen) + 15
        self.until(lambda event: event.id >= enough, *nodes)

    def check_whole(self, *nodes):
        """Returns the nodes that ran it, in order."""
        self._gate.touch()
        done = self.until(lambda event: event.event == "done", *nodes)
        assert [event.id for event in self.seen] == list(range(len(self.seen)))
        assert [event.data for event in self.seen[:-1]] == done.data
        for node in nodes:
            assert list(node.events("dice/s")) == self.seen
        return [name for name, _ in itertools.groupby(roll["on"] for roll in done.data)]


@pytest.fixture
def cluster(cluster):
    return cluster | {"lease": LEASE}


@pytest.fixture
def listener(tmp_path):
    return Listener(tmp_path / "gate")


@pytest.fixture
def proxy(postgres):
    with contextlib.closing(Proxy(postgres.port)) as proxy:
        proxy.url = postgres.url.replace(str(postgres.port), str(proxy.port))
        yield proxy


@pytest.fixture
def trio(join, listener):
    """An owner in mid-stream, a node that could take over, and a gateway."""

    def start(**settings):
        owner = join("owner", "dice", extra='stop.timeout = "100ms"', **settings)
        owner.send("dice/s")
        owner.worker = listener.until_on("owner", owner)
        nodes = owner, join("heir", "dice"), join("gateway", "dice", processes=0)
        listener.more(*nodes)
        return nodes

    return start


def take_over(listener, owner, heir, gateway):
    """Call it at the moment of the fault."""
    began = time.monotonic()
    # Following, so that the time is the cluster's and not that of this client's catching up.
    with contextlib.closing(gateway.events("dice/s", after=listener.seen[-1].id)) as events:
        next(event for event in events if event.event != "token" or event.data["on"] == "heir")
    print(f"failover took {(took := time.monotonic() - began):.2f} s")
    assert took <= LEASE + 1
    assert not alive(owner.worker)
    listener.until_on("heir", gateway, heir)


def answers(node):
    with contextlib.suppress(httpx.TransportError):
        return node.http.get("/sessions/dice/s").is_success


def test_the_owner_is_killed(trio, listener):
    owner, heir, gateway = trio()
    owner.kill()
    take_over(listener, owner, heir, gateway)
    assert listener.check_whole(heir, gateway) == ["owner", "heir"]


def test_the_owner_is_frozen_and_woken_and_later_works_again(trio, listener):
    owner, heir, gateway = trio()
    owner.process.send_signal(signal.SIGSTOP)
    take_over(listener, owner, heir, gateway)
    owner.process.send_signal(signal.SIGCONT)
    wait_for(lambda: "could not renew its lease" in owner.log and answers(owner))
    listener.more(owner, heir, gateway)
    heir.kill()
    listener.until(lambda e: e.data["on"] == "owner" and e.data["pid"] != owner.worker, gateway)
    assert listener.check_whole(owner, gateway) == ["owner", "heir", "owner"]


@pytest.mark.parametrize("when", ["at any moment", "holding its locks"])
def test_the_owner_is_cut_off_from_the_database(trio, listener, proxy, when):
    owner, heir, gateway = trio(store=proxy.url)
    if when == "at any moment":
        proxy.cut()
    else:
        proxy.cut_at = b'"roll"'
        wait_for(lambda: proxy.is_cut)
    take_over(listener, owner, heir, gateway)
    assert owner.post("dice/other").status_code == 503
    proxy.mend()
    wait_for(lambda: answers(owner))
    listener.more(owner, heir, gateway)
    assert listener.check_whole(owner, heir, gateway) == ["owner", "heir"]


def test_a_graceful_stop_hands_over_without_waiting_for_the_lease(cluster, trio, listener):
    cluster["lease"] = "1h"
    owner, heir, gateway = trio()
    assert owner.stop() == 0
    listener.until_on("heir", gateway, heir)
    assert listener.check_whole(heir, gateway) == ["owner", "heir"]
    nodes = {node["name"]: node["alive"] for node in gateway.rows()["/"]["nodes"]}
    assert nodes == {"owner": False, "heir": True, "gateway": True}


def test_a_node_whose_connections_are_dropped_makes_new_ones_and_keeps_its_lease(
    join, listener, proxy
):
    node = join("owner", "dice", store=proxy.url, lease=4)
    node.send("dice/s")
    worker = listener.until_on("owner", node)
    proxy.forget_connections()
    wait_for(lambda: "the store works again" in node.log and answers(node))
    listener.more(node)
    assert alive(worker)
    assert listener.check_whole(node) == ["owner"]


def test_the_database_crashes_and_restarts(postgres, cluster, trio, listener):
    with contextlib.closing(Postgres(find_binaries())) as database:
        cluster["store"] = database.url
        owner, _, gateway = nodes = trio()
        patient = gateway.events("dice/s")
        first = next(patient)
        for outlasts_the_lease in False, True:
            database.stop()
            refused = gateway.post("dice/other")
            assert refused.status_code == 503, refused.text
            wait_for(lambda: not (outlasts_the_lease and alive(owner.worker)))  # noqa: B023
            database.start()
            wait_for(lambda: all(map(answers, nodes)))
            listener.more(*nodes)
        listener.until(lambda event: event.data["pid"] != owner.worker, *nodes)
        listener.check_whole(*nodes)
        assert [first, *patient] == listener.seen


def test_a_node_whose_store_has_lost_commits_stops_and_a_new_start_frees_its_sessions(
    launch, postgres
):
    with (
        contextlib.closing(Postgres(find_binaries())) as primary,
        contextlib.closing(Postgres(find_binaries(), standby_of=primary)) as standby,
    ):
        url = f"postgresql://tester@127.0.0.1:{primary.port},127.0.0.1:{standby.port}/postgres"
        settings = {"store": f"{url}?target_session_attrs=read-write", "lease": LEASE}
        node = launch('[worker.chat]\nhandler = "basics:chat"', settings=settings)
        run = node.send("chat/s", {"pause_at": 5})
        assert len(list(itertools.islice(node.events("chat/s"), 5))) == 5
        [(written,)] = primary.execute("SELECT pg_current_wal_lsn()::text")
        wait_for(lambda: standby.execute(f"SELECT 1 WHERE pg_last_wal_replay_lsn() >= '{written}'"))
        standby.stop()
        node.touch("gate")
        node.wait_run("chat/s", run, "done")  # the standby still has it as claimed by this node
        primary.stop()
        standby.start()
        standby.promote()

        def has_stopped():
            with contextlib.suppress(httpx.TransportError):
                assert node.post("chat/s", {"n": 1}).status_code == 503
            return node.process.poll() is not None

        wait_for(has_stopped)
        assert (node.process.returncode, "has lost commits" in node.log) == (1, True)
        assert node.start().ask("chat/s", {"n": 1}) == "generated 1 tokens"
        node.kill()
