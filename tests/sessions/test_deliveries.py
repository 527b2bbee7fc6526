"""What `ctx.send` sends arrives, once and in order, however full the mailbox."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_for
from harness.stores import stored
from supervisord_lite.supervisor.store.schema import DELIVERIES, RUNS

SENDER = '[worker.w]\nhandler = "troubled:scatters"\n'
COLLECTOR = '[worker.collector]\nhandler = "troubled:collects"\n'
ECHO = '[worker.echo]\nhandler = "basics:echo"\n'


def collected(node, session="all"):
    """A caller's message goes behind the deliveries that wait."""
    node.touch("collect")
    return node.ask(f"collector/{session}", block="60s")


def metric(node, name):
    start = f'supervisord_lite_{name}{{worker="collector"}} '
    return float(node.http.get("/metrics").text.partition(start)[2].split()[0])


@pytest.mark.parametrize("limit", [{}, {"limits.waiting_messages": 20}], ids=["mailbox", "worker"])
def test_five_hundred_runs_send_to_one_collector(launch, either_store, limit):
    node = launch(SENDER + COLLECTOR, settings=either_store | limit)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: node.ask(f"w/{n}", {"count": 2, "to": "all"}), range(500)))
    assert node.get("collector/all")["mailbox_len"] <= 64
    node.touch("collect")
    wait_for(lambda: node.get("collector/all")["handled"] == 1000, timeout=90)
    assert collected(node) == {"disorder": False} | {str(number): 2 for number in range(500)}
    assert stored(node, DELIVERIES) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_deliveries_outlast_the_node_and_go_ahead_of_later_callers(launch, either_store, number):
    config = SENDER + COLLECTOR + 'mailbox = 2\nstop.timeout = "10ms"'
    node = launch(config, settings=either_store | {"lease": "2s"})
    node.ask("w/a", {"count": 50, "to": "all"})
    node.stop(number)
    node.start().ask("w/b", {"count": 50, "to": "all"})
    assert node.post("collector/all").status_code == 429
    assert 97 <= metric(node, "deliveries") <= 98
    assert collected(node) == {"disorder": False, "a": 50, "b": 50}
    wait_for(lambda: metric(node, "deliveries") == 0)


def test_a_full_mailbox_holds_up_no_other_sessions_deliveries(launch, either_store):
    config = '[worker.w]\nhandler = "flows:steps"\n[worker.n]\nhandler = "basics:count"\n'
    node = launch(config + "mailbox = 1\nprocesses = 2", settings=either_store)
    to_full, to_free = ["send", "n", "full", {"gate": "gate"}], ["send", "n", "free", None]
    node.ask("w/s", [to_full, to_free] * 10)
    assert node.ask("n/free", {"by": 0}, block="30s") == 10
    node.touch("gate")
    assert node.ask("n/full", {"by": 0}, block="30s") == 10


def test_a_session_can_send_itself_more_than_its_mailbox_holds(launch, either_store):
    node = launch('[worker.w]\nhandler = "flows:steps"\nmailbox = 1', settings=either_store)
    node.ask("w/s", [["send", "w", "s", [["add", "n"]]]] * 5)
    assert node.ask("w/s", [], block="30s") == {"n": 5}


def test_a_wide_fan_out_is_moved_in_steps_and_across_a_kill(launch, either_store):
    config = SENDER + ECHO + COLLECTOR + "autostart = false"
    node = launch(config, settings=either_store | {"lease": "2s"})
    node.ask("w/s", {"count": 5000})
    assert node.ask("echo/s", "served") == "served"
    node.kill()
    node.start()
    wait_for(lambda: metric(node, "deliveries") == 0, timeout=90)
    wait_for(lambda: metric(node, "mailbox_depth") == 5000)
    for number in 0, 2500, 4999:
        [run] = node.get(f"collector/s-{number}/runs")["runs"]
        assert run["message"] == ["s", number, ""]


def test_large_deliveries_are_moved_a_few_at_a_time_and_in_order(launch, either_store):
    node = launch(SENDER + COLLECTOR + "mailbox = 3", settings=either_store)
    node.ask("w/s", {"count": 8, "to": "all", "size": 3_000_000})
    node.touch("collect")
    wait_for(lambda: node.get("collector/all")["handled"] == 8)
    assert collected(node) == {"disorder": False, "s": 8}


@pytest.mark.parametrize(
    ("message", "limit"),
    [
        ({"count": 500_000}, "limits.sends"),
        ({"count": 40, "size": 15 * 10**6}, "limits.send_bytes"),
    ],
)
def test_a_run_with_too_much_to_send_fails_alone_and_sends_nothing(
    launch, either_store, message, limit
):
    node = launch(SENDER + COLLECTOR, settings=either_store)
    error = node.post("w/s", message, wait=1).json()["error"]
    assert (error["reason"], limit in error["message"]) == ("too_large", True)
    node.ask("w/other", {"count": 1, "to": "all"})
    assert collected(node) == {"disorder": False, "other": 1}
    assert (metric(node, "mailbox_depth"), "failing" in node.log) == (0, False)


def test_deleting_a_session_drops_the_deliveries_that_wait_for_it(launch, either_store):
    node = launch(SENDER + COLLECTOR + "mailbox = 2\nautostart = false", settings=either_store)
    node.ask("w/s", {"count": 2500, "to": "all"})
    assert node.http.delete("/sessions/collector/all").status_code == 204
    node.cli("start", "collector")
    assert (stored(node, DELIVERIES), collected(node)) == ([], {})


def test_deliveries_for_a_worker_that_is_removed_become_dead_letters(launch, either_store):
    stopped = COLLECTOR + "mailbox = 2\nautostart = false"
    node = launch(SENDER + stopped, settings=either_store | {"lease": "2s"})
    node.ask("w/s", {"count": 10, "to": "all"})
    node.configure(SENDER)
    node.cli("reload").check_returncode()
    wait_for(lambda: sum("failed" in run for run in stored(node, RUNS)) == 10)
    node.configure(SENDER + COLLECTOR)
    node.cli("reload").check_returncode()
    node.touch("collect")
    assert node.cli("dead-letters", "retry").stdout.endswith("retried 10\n")
    assert collected(node) == {"disorder": False, "s": 10}


@pytest.mark.parametrize("way", ["goes on", "no send", "raises again"])
def test_a_checkpoint_in_an_except_block_commits_at_once(launch, either_store, way):
    config = '[worker.w]\nhandler = "troubled:alerts"\n[worker.n]\nhandler = "basics:count"'
    node = launch(config, settings=either_store)
    node.send("w/s", way)
    wait_for(lambda: node.get("w/s/state") == {"alerted": True})
    assert node.ask("n/alerts", {"by": 0}) == (way != "no send")
