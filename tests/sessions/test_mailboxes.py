import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.node import TOKEN

COUNT = '[worker.n]\nhandler = "basics:count"\n'
STEPS = '[worker.w]\nhandler = "flows:steps"\n'


def fill(node, waiting):
    node.send("n/s", {"gate": "gate"})
    node.wait_file("at-gate")
    return [node.send("n/s") for _ in range(waiting)]


def dead_letters(node):
    return json.loads(node.cli("dead-letters", "--json").stdout)


def test_a_thousand_concurrent_blocking_sends_count_to_a_thousand(launch, either_store):
    node = launch(COUNT, settings=either_store)
    host, port = node.url.removeprefix("http://").split(":")

    async def send():
        reader, writer = await asyncio.open_connection(host, port)
        head = f"Host: x\r\nAuthorization: Bearer {TOKEN}\r\nConnection: close"
        writer.write(f"POST /sessions/n/s?block=60s&wait=1 HTTP/1.1\r\n{head}\r\n\r\n".encode())
        answer = await reader.read()
        writer.close()
        return json.loads(answer.partition(b"\r\n\r\n")[2])["result"]

    async def send_all():
        return await asyncio.gather(*(send() for _ in range(1000)))

    assert sorted(asyncio.run(send_all())) == list(range(1, 1001))
    assert node.get("n/s/state") == {"n": 1000}


def test_a_full_mailbox_is_429_and_a_dead_letter_that_cannot_be_retried(launch, either_store):
    node = launch(COUNT + "mailbox = 2", settings=either_store | {"limits.dead_letters": 3})
    fill(node, 2)
    refusals = [node.post("n/s") for _ in range(5)]
    assert {(r.status_code, r.headers["Retry-After"]) for r in refusals} == {(429, "1")}
    assert node.post("n/other").status_code == 202
    node.wait_row("/n/sessions/s", mailbox_len=2, mailbox_cap=2, state="running")
    [letters] = dead_letters(node)
    assert (letters["refused"], letters["dropped"]) == (3, 2)
    assert {(row["reason"], row["retryable"]) for row in letters["letters"]} == {
        ("mailbox_full", False)
    }
    node.touch("gate")
    assert node.ask("n/s", {"by": 0}, block="30s") == 3


def test_block_waits_for_room_and_then_gives_up(launch):
    node = launch(COUNT + "mailbox = 1")
    fill(node, 1)
    assert node.post("n/s", block="50ms").status_code == 429
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(node.ask, "n/s", block="60s")
        assert node.post("n/s", block="50ms").status_code == 429
        node.touch("gate")
        assert patient.result() == 3


def test_a_message_that_needs_no_room_does_not_wait_behind_those_that_do(launch, either_store):
    node, key = launch(COUNT + "mailbox = 1", settings=either_store), {"Idempotency-Key": "k"}
    fill(node, 0)
    run = node.post("n/s", headers=key).json()["run"]
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(node.ask, "n/s", block="10m")
        assert node.post("n/s", block="300ms").status_code == 429  # so the other is in line by now
        assert node.post("n/s", headers=key, block="10m").json()["run"] == run
        assert node.post("n/s", {"by": 2}, headers=key, block="10m").status_code == 409
        assert node.post("n/s", delay="1h", block="10m").status_code == 202
        node.touch("gate")
        assert patient.result() == 3


def test_a_full_mailbox_does_not_hold_up_the_retry_of_other_dead_letters(launch):
    node = launch('[worker.w]\nhandler = "clerks:clerk"\nmailbox = 1')
    for session in "az":
        node.post(f"w/{session}", "fail once", wait=1)
    node.wait_run("w/a", node.send("w/a", "wait"), "parked")
    node.send("w/a")
    node.touch("mended")
    assert "1 of 2 dead letters were retried" in node.cli("dead-letters", "retry").stderr
    assert [row["session"] for row in dead_letters(node)[0]["letters"] if row["run"]] == ["a"]


@pytest.mark.parametrize(
    ("limit", "words"), [("waiting_messages", "3 waiting messages"), ("waiting_bytes", "bytes")]
)
def test_a_worker_has_limits_across_its_sessions(launch, limit, words):
    node = launch(
        COUNT + "autostart = false", settings={f"limits.{limit}": 3 if "m" in limit else 12}
    )
    assert [node.post(f"n/{i}").status_code for i in range(4)] == [202, 202, 202, 429]
    node.kill()
    assert words in node.start().post("n/after").json()["error"]["message"]
    node.cli("start", "n")
    assert node.ask("n/after", block="30s") == 1


def test_an_idempotency_key_names_one_run(launch, either_store):
    node, key = launch(COUNT, settings=either_store), {"Idempotency-Key": "k"}
    with ThreadPoolExecutor() as pool:
        answers = list(
            pool.map(lambda _: node.post("n/s", {"by": 2}, key, wait=1).json(), range(8))
        )
    assert answers == [{"run": answers[0]["run"], "result": 2}] * 8
    assert node.post("n/s", {"by": 3}, key).status_code == 409
    assert node.post("n/other", {"by": 3}, key).status_code == 202
    node.stop()
    assert node.start().post("n/s", {"by": 2}, key, wait=1).json() == answers[0]


def test_one_busy_session_does_not_starve_the_others(launch):
    node = launch(STEPS + "autostart = false")
    busy = [node.send("w/busy", [["note", "order"]]) for _ in range(20)]
    quiet = node.send("w/quiet", [["note", "order"]])
    node.cli("start", "w")
    list(node.events("w/busy"))
    order = node.wait_file("order").split()
    assert order.index(quiet) == 1
    assert [run for run in order if run != quiet] == busy


def test_a_send_is_accepted_once_with_the_commit(launch, either_store):
    node = launch(STEPS + COUNT, settings=either_store)
    node.ask("w/s", [["send", "n", "to", {"by": 1}], ["crash", "kill", 1]])
    node.post("w/s", [["send", "n", "to", {"by": 10}], ["fail", "no"]], wait=1)
    node.post("w/s", [["send", "n", "to", {"by": 100}], ["checkpoint"], ["fail", "no"]], wait=1)
    assert node.ask("n/to", {"by": 0}) == 101


@pytest.mark.parametrize("rest", [[], [["checkpoint"], ["yield", "never"], ["wait", "ever"]]])
def test_a_send_past_the_limit_of_deliveries_fails_the_run_and_commits_nothing(
    launch, either_store, rest
):
    config = STEPS + 'stop.timeout = "50ms"\n' + COUNT + "mailbox = 1"
    node = launch(config, settings=either_store | {"limits.deliveries": 2})
    fill(node, 1)
    node.ask("w/earlier", [["send", "n", "s", None]])
    script = [["add", "n"], ["send", "n", "free", None], ["send", "n", "s", None], *rest]
    [end] = node.stream("w/s", script)
    assert (end.event, end.data["reason"]) == ("failed", "mailbox_full")
    assert "2 waiting deliveries" in end.data["message"]
    assert node.ask("w/s", []) == {}
    assert node.http.get("/sessions/n/free").status_code == 404


def test_a_send_to_an_unknown_worker_fails_the_run(launch):
    response = launch(STEPS).post("w/s", [["send", "nobody", "s", 1]], wait=1)
    assert response.json()["error"]["reason"] == "unknown_worker"


def test_a_dead_letter_is_retried_from_its_last_checkpoint(launch, either_store):
    config = '[worker.w]\nhandler = "flows:pages"\nrestart.max_restarts = 0'
    node = launch(config, settings=either_store)
    *_, failed = node.stream("w/s", {"pages": 4, "stuck_at": 2})
    assert failed.data["run"] in node.cli("dead-letters", "list").stdout
    node.touch("mended")
    assert "retried 1" in node.cli("dead-letters", "retry").stdout
    assert [event.data for event in node.events("w/s", after=failed.id)] == [2, 3, None]
    assert node.get("w/s/state") == {"pages": 4}
    assert "retried 0" in node.cli("dead-letters", "retry").stdout


def test_purge_empties_the_list_and_keeps_the_log(launch):
    node = launch(STEPS)
    node.post("w/s", [["fail", "no"]], wait=1)
    assert node.cli("dead-letters", "purge").stdout == "purged 1 failed, 0 refused\n"
    assert dead_letters(node)[0]["letters"] == []
    assert [event.event for event in node.events("w/s")] == ["failed"]


def test_state_that_has_not_changed_is_neither_written_nor_sent_again(launch):
    node = launch(STEPS)
    node.ask("w/s", [["add", "x" * 2**22]])
    supervisor = psutil.Process(node.process.pid)
    node.post("w/s", [["fail", "a result would be the state"]], wait=1)
    before = supervisor.io_counters().write_chars
    for _ in range(5):
        node.post("w/s", [["checkpoint"], ["fail", "a result would be the state"]], wait=1)
    assert supervisor.io_counters().write_chars - before < 2**22


def test_state_holds_bytes_and_integer_keys_across_a_restart(launch):
    node = launch('[worker.w]\nhandler = "flows:grows"')
    assert node.ask("w/s", 3) == [3, 1]
    node.kill()
    assert node.start().ask("w/s", 9) == [3, 2]
    assert node.get("w/s/state") == {"blob": "////", "1": 2}
