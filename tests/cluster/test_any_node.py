"""Any node accepts, cancels, streams and serves for any session."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import alive, wait_for


@pytest.fixture
def pair(join):
    """A gateway, and a compute node that does not listen."""
    return lambda *workers: (
        join("gateway", *workers, processes=0),
        join("compute", *workers, listen="off"),
    )


def test_messages_through_three_nodes_run_one_at_a_time_in_order(join):
    nodes = [join("a", "count"), join("b", "count"), join("gateway", "count", processes=0)]

    def ask(number):
        return nodes[number % 3].ask(f"count/{number % 2}")

    with ThreadPoolExecutor(12) as threads:
        assert sorted(threads.map(ask, range(120))) == sorted([*range(1, 61)] * 2)
    runs = [node.send("count/ordered") for node in nodes * 5]
    assert [event.data for event in nodes[2].events("count/ordered")] == list(range(1, 16))
    assert [run["run"] for run in nodes[0].get("count/ordered/runs")["runs"]] == runs


def test_a_gateway_keeps_messages_until_a_compute_node_comes(join):
    gateway = join("gateway", "chat", processes=0)
    events = gateway.post("chat/s", {"n": 3}).json()["events"]
    assert gateway.get("chat/s/runs")["runs"][0]["status"] == "waiting"

    compute = join("compute", "chat", listen="off", token="another")
    assert gateway.http.get(events).text.count("event: ") == 4
    assert compute.rows()["/"]["url"] is None
    serving = {node["name"]: node["serving"] for node in compute.rows()["/"]["nodes"]}
    assert serving == {"compute": ["chat"], "gateway": []}


def test_a_caller_goes_on_waiting_when_earlier_events_expire_unseen(join, postgres, cluster):
    gateway = join("gateway", "count", processes=0)
    sessions = f"{cluster['schema']}.sessions_v2"
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(gateway.ask, "count/s")
        wait_for(lambda: postgres.execute(f"SELECT 1 FROM {sessions} WHERE pending = 1"))
        with gateway.http.stream("GET", "/sessions/count/s/events") as reading:
            postgres.execute(f"UPDATE {sessions} SET first_id = 5, next_id = 5, version = 9")
            assert reading.read() == b": expired\n"
        join("compute", "count")
        assert asking.result() == 1


def test_a_flooding_run_is_cancelled_from_another_node(pair):
    gateway, _ = pair("flood")
    run = gateway.send("flood/s")
    wait_for(lambda: gateway.get("flood/s")["next_id"] > 1000)
    assert gateway.http.post("/sessions/flood/s/cancel").json() == {"run": run, "cancelled": True}
    last = wait_for(lambda: gateway.get(f"flood/s/runs/{run}")["last_id"])
    assert [event.event for event in gateway.events("flood/s", after=last - 1)] == ["cancelled"]


def test_delete_and_deadlines_stop_a_run_on_another_node(pair):
    gateway, _ = pair("chat")
    events = gateway.stream("chat/s", {"pause_at": 2})
    assert [event.id for event in itertools.islice(events, 2)] == [0, 1]
    assert gateway.http.delete("/sessions/chat/s").status_code == 204
    assert gateway.http.get("/sessions/chat/s").status_code == 404
    assert [event.id for event in gateway.stream("chat/s", {"n": 1})] == [3, 4]

    *_, end = gateway.stream("chat/s", {"pause_at": 0}, timeout="300ms")
    assert (end.event, end.data["reason"]) == ("failed", "deadline")
    assert gateway.ask("chat/s", {"n": 1}) == "generated 1 tokens"


def test_a_deadline_is_kept_after_the_node_that_took_it_has_gone(join):
    first, second = (join(name, "count", processes=0) for name in "ab")
    first.send("count/s", timeout="500ms")
    first.kill()
    assert [event.data["reason"] for event in second.events("count/s")] == ["deadline"]


def test_an_idempotency_key_means_one_run_on_every_node(join):
    nodes = owner, gateway = join("owner", "count"), join("gateway", "count", processes=0)

    def send(number):
        return nodes[number % 2].send(f"count/{number // 2}", headers={"Idempotency-Key": "k"})

    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(send, range(40)))
    assert runs[::2] == runs[1::2]
    assert gateway.post("count/0", 1, headers={"Idempotency-Key": "k"}).status_code == 409

    message, key = {"gate": "gate"}, {"Idempotency-Key": "slow"}
    owner.send("count/slow", message, headers=key)
    with ThreadPoolExecutor() as threads:
        repeated = threads.submit(gateway.ask, "count/slow", message, headers=key)
        assert alive(int(owner.wait_file("at-gate")))
        gateway.ask("count/0", headers={"Idempotency-Key": "k"})
        owner.touch("gate")
        assert repeated.result() == 1


def test_a_node_neither_fails_nor_sweeps_the_runs_of_a_worker_that_only_others_have(
    join, postgres, cluster
):
    keeper = join("keeper", "count", processes=0, extra='keep_events = "30d"', lease=1)
    keeper.post("count/old", timeout=0)
    for table, column in ("runs", "settled"), ("sessions_v2", "sweep_at"):
        postgres.execute(f"UPDATE {cluster['schema']}.{table} SET {column} = {column} - 8 * 86400")
    stranger = join("stranger", "chat", processes=0, lease=1)
    assert stranger.post("count/s").status_code == 404

    assert [e.data["reason"] for e in keeper.stream("count/s", timeout="1500ms")] == ["deadline"]
    assert [event.id for event in keeper.events("count/old")] == [0]


def test_runs_fail_once_no_node_has_their_worker(join):
    node = join("a", "count", "chat", processes=0, lease=1)
    events = node.stream("count/s")
    with ThreadPoolExecutor() as threads:
        ending = threads.submit(list, events)
        wait_for(lambda: node.http.get("/sessions/count/s").is_success)
        node.configure('[worker.chat]\nhandler = "basics:chat"\nprocesses = 0\n')
        assert node.cli("reload").returncode == 0
        assert [event.data["reason"] for event in ending.result()] == ["worker_removed"]
