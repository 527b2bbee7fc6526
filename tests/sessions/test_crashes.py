"""Kill anything, and the stream goes on with no gap and no repeat."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest

from harness import ROOT, alive, wait_for

CHAT = '[worker.chat]\nhandler = "basics:chat"\n'
STEPS = '[worker.w]\nhandler = "flows:steps"\n'
QUICK = 'restart.backoff.initial = "1ms"\n'
WHOLE = [(i, "token", f"tok-{i}") for i in range(20)] + [(20, "done", "generated 20 tokens")]


@pytest.mark.parametrize("how", ["raise", "exit", "segfault", "kill"])
def test_a_crash_at_token_five_is_one_restart_and_an_unbroken_stream(launch, how):
    example = ROOT / "examples" / "chat" / "chat.py"
    node = launch('[worker.chat]\nhandler = "chat:reply"', files={"chat.py": example.read_text()})
    assert list(node.stream("chat/s1", {"crash_at": 5, "how": how, "delay": 0})) == WHOLE
    rows = node.rows()
    assert [rows[p]["restarts"] for p in ("/chat", "/chat/processes/0", "/chat/sessions/s1")] == [
        1
    ] * 3


@pytest.mark.parametrize("handler", ["chat", "chat_async"])
def test_a_kill_from_outside_leaves_the_stream_unbroken(launch, either_store, handler):
    node = launch(f'[worker.chat]\nhandler = "basics:{handler}"', settings=either_store)
    stream = node.stream("chat/s", {"pause_at": 5})
    seen = list(islice(stream, 5))
    os.kill(node.rows()["/chat/sessions/s"]["pid"], signal.SIGKILL)
    node.touch("gate")
    assert [*seen, *stream] == WHOLE
    assert node.get("chat/s/runs")["runs"][0]["attempts"] == 2


@pytest.mark.parametrize("how", ["raise", "exit", "segfault", "kill"])
def test_uncommitted_state_is_gone_after_a_crash(launch, how):
    node = launch(STEPS)
    assert node.ask("w/s", [["add", "n"], ["crash", how, 1]]) == {"n": 1}


def test_a_retried_generator_repeats_no_event(launch):
    node = launch(STEPS + QUICK)
    script = [
        ["yield", "a"],
        ["crash", "kill", 1],
        ["yield", "b"],
        ["crash", "raise", 2],
        ["yield", "c"],
    ]
    assert [event.data for event in node.stream("w/s", script)] == ["a", "b", "c", {}]


def test_a_generator_that_does_not_repeat_itself_diverges(launch):
    events = list(launch(STEPS).stream("w/s", [["random"], ["crash", "kill", 1], ["random"]]))
    assert [event.event for event in events] == ["token", "failed"]
    assert events[1].data["reason"] == "diverged"


def test_each_crash_rewinds_only_what_is_still_standing(launch):
    node = launch(STEPS + QUICK)
    events = list(
        node.stream("w/s", [["yield", "head"], ["rewind"], ["random"], ["crash", "kill", 2]])
    )
    assert [e.event for e in events] == ["token", *["token", "rewind"] * 2, "token", "done"]
    assert [e.data["from"] for e in events if e.event == "rewind"] == [1, 3]


def test_a_poison_message_is_tried_three_times_while_others_are_served(launch, either_store):
    node = launch(CHAT + QUICK + "restart.max_restarts = 2", settings=either_store)
    poison = node.send("chat/bad", {"crash_at": 5, "always": True})
    node.send("chat/bad", {"n": 1})
    assert list(node.stream("chat/good")) == WHOLE
    events = list(node.events("chat/bad"))
    assert [e.event for e in events] == ["token"] * 5 + ["failed", "token", "done"]
    assert (events[5].data["run"], events[5].data["reason"]) == (poison, "max_restarts")
    assert node.wait_file("crashes").split() == ["1", "2", "3"]
    node.wait_row("/chat", state="running")


def test_a_run_that_is_backing_off_leaves_its_process_to_others(launch):
    node = launch(CHAT + 'restart.backoff = { initial = "1h", max = "1h" }')
    node.send("chat/bad", {"crash_at": 0, "always": True})
    node.wait_row("/chat/sessions/bad", state="backoff", restarts=1)
    assert list(node.stream("chat/good")) == WHOLE
    assert node.http.post("/sessions/chat/bad/cancel").json()["cancelled"]
    assert [event.event for event in node.events("chat/bad")] == ["cancelled"]


def test_progress_ends_a_streak(launch):
    node = launch('[worker.w]\nhandler = "flows:pages"\nrestart.max_restarts = 1')
    assert [e.data for e in node.stream("w/s", {"pages": 6, "crash": True})] == [*range(6), None]
    assert node.get("w/s/state") == {"pages": 6}


def test_a_sliding_window_counts_crashes_despite_progress(launch):
    node = launch(
        '[worker.w]\nhandler = "flows:pages"\nrestart = { max_restarts = 2, within = "1h" }'
    )
    *_, last = node.stream("w/s", {"pages": 6, "crash": True})
    assert (last.id, last.data["reason"]) == (3, "max_restarts")


@pytest.mark.parametrize(
    ("setting", "replacements"),
    [("", 1), ('on_exception = "keep"', 0), ('on_exception = "replace"', 3)],
)
def test_an_exception_replaces_the_process_as_configured(launch, setting, replacements):
    node = launch(STEPS + QUICK + setting)
    node.ask("w/s", [["crash", "raise", 3]])
    rows = node.rows("w")
    assert (rows["/w/processes/0"]["restarts"], rows["/w"]["restarts"]) == (replacements, 3)
    assert "ZeroDivisionError" in rows["/w/processes/0"]["exits"][-1]["traceback"]


def test_fail_spends_no_budget_and_keeps_the_process(launch):
    node = launch(STEPS)
    response = node.post("w/s", [["add", "n"], ["fail", "no such thing"]], wait=1)
    assert response.status_code == 422
    assert response.json()["error"] == {"reason": "fail", "message": "no such thing"}
    assert (node.get("w/s/state"), node.rows()["/w"]["restarts"]) == ({}, 0)


def test_a_traceback_stays_out_of_the_answer(launch):
    node = launch(STEPS + "restart.max_restarts = 0")
    response = node.post("w/s", [["crash", "raise", 9]], wait=1)
    assert (response.status_code, response.json()["error"]["reason"]) == (500, "max_restarts")
    assert "flows.py" not in response.text
    wait_for(lambda: "flows.py" in node.log)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_next_start_carries_on_every_accepted_message(launch, either_store, number):
    config = (
        CHAT
        + 'stop.timeout = "50ms"\nrestart.max_restarts = 0\n[worker.n]\nhandler = "basics:count"'
    )
    node = launch(config + '\nstop.timeout = "50ms"', settings=either_store | {"lease": "2s"})
    node.send("chat/s", {"pause_at": 5})
    for message in [{"gate": "gate"}] + [None] * 9:
        node.send("n/s", message)
    seen, worker = list(islice(node.events("chat/s"), 5)), int(node.wait_file("at-gate").split()[0])
    node.stop(number)
    wait_for(lambda: not alive(worker))
    node.touch("gate")
    node.start()
    assert [*seen, *node.events("chat/s", after=4)] == WHOLE
    assert [event.data for event in node.events("n/s")] == list(range(1, 11))


def test_a_graceful_stop_refuses_new_work_and_lets_runs_finish(launch):
    node = launch(CHAT)
    stream = node.stream("chat/s", {"pause_at": 5})
    seen, waiting = list(islice(stream, 5)), node.send("chat/s", {"n": 1})
    node.process.terminate()
    wait_for(lambda: node.http.get("/readyz").status_code == 503)
    assert node.post("chat/other").json()["error"]["reason"] == "stopping"
    node.touch("gate")
    assert [*seen, *stream] == WHOLE
    assert node.process.wait(30) == 0
    assert [e.id for e in node.start().events("chat/s", run=waiting)] == [21, 22]
    assert node.get(f"chat/s/runs/{waiting}")["attempts"] == 1


def test_acknowledged_messages_survive_a_kill_under_load(launch):
    node = launch('[worker.n]\nhandler = "basics:count"\nmailbox = 100000')
    acknowledged = []

    def send(number):
        return node.post("n/s", headers={"Idempotency-Key": str(number)})

    def send_until_it_dies(first):
        with pytest.raises(httpx.TransportError):
            for number in range(first, 100_000, 4):
                send(number).raise_for_status()
                acknowledged.append(number)
        return number

    with ThreadPoolExecutor(4) as pool:
        in_doubt = pool.map(send_until_it_dies, range(4))
        wait_for(lambda: len(acknowledged) > 200)
        node.kill()
    node.start()
    for number in in_doubt:
        send(number).raise_for_status()
    assert node.ask("n/s", {"by": 0}) == len(acknowledged) + 4


def test_a_silent_step_is_never_run_twice_at_once(launch, either_store):
    node = launch(STEPS + "processes = 2", settings=either_store | {"lease": "4s"})
    node.send("w/s", [["wait", "gate"]])
    node.send("w/s", [["note", "second"]])
    pid = int(node.wait_file("at-gate"))
    node.wait_row("/w/sessions/s", pid=pid)
    node.wait_row("/", uptime_s=lambda seconds: seconds > 5)
    assert node.wait_file("at-gate") == f"{pid}\n"
    assert not (node.folder / "second").exists()


def test_runs_of_a_worker_that_was_removed_fail(launch):
    node = launch(CHAT + "autostart = false\n" + STEPS)
    run = node.send("chat/s")
    node.stop()
    node.configure(STEPS)
    node.start()
    store = node.folder / ".supervisord-lite" / "store.db"
    wait_for(lambda: b"worker_removed" in store.with_name("store.db-wal").read_bytes())
    node.stop()
    node.configure(CHAT)
    assert node.start().get(f"chat/s/runs/{run}")["error"]["reason"] == "worker_removed"


def test_progress_that_goes_in_circles_does_not_end_a_streak(launch):
    node = launch('[worker.w]\nhandler = "flows:goes_in_circles"\n' + QUICK)
    assert node.post("w/s", wait=1).json()["error"]["reason"] == "max_restarts"


@pytest.mark.parametrize("handler", ["saves_on_the_way_out", "saves_twice_on_the_way_out"])
def test_a_checkpoint_in_finally_does_not_make_a_retry_repeat_itself(launch, handler):
    node = launch(f'[worker.w]\nhandler = "flows:{handler}"\n' + QUICK)
    assert [event.data for event in node.stream("w/s")] == [0, 1, 2, 3, None]
    assert node.get("w/s/state") == {"history": [[0, 1, 2, 3]]}


def test_an_exit_does_not_wait_for_the_handlers_threads(launch):
    node = launch('[worker.w]\nhandler = "flows:exits_with_a_thread"')
    node.ask("w/s")
    row = node.rows()["/w/processes/0"]
    assert (row["last_exit"]["code"], row["restarts"]) == (4, 1)


def test_a_process_that_the_handler_forks_cannot_speak_for_it(launch):
    node = launch('[worker.w]\nhandler = "flows:forks"\nrestart.max_restarts = 0')
    assert node.ask("w/s") == 7


@pytest.mark.parametrize(("way", "events"), [("replay", 1001), ("resume", 1001), ("rewind", 1003)])
def test_a_long_tail_reaches_the_next_attempt_by_a_file_that_is_then_removed(launch, way, events):
    node = launch('[worker.w]\nhandler = "flows:long_tail"')
    node.ask("w/s", way)
    assert node.get("w/s")["next_id"] == events
    assert list((node.folder / ".supervisord-lite" / "spool").iterdir()) == []


@pytest.mark.parametrize("message", ["crash", "no crash"])
def test_an_edit_deep_in_a_large_state_is_never_lost_in_silence(launch, either_store, message):
    node = launch('[worker.w]\nhandler = "troubled:edits_its_history"', settings=either_store)
    node.ask("w/s", "fill")
    *tokens, end = node.stream("w/s", message)
    assert (len(tokens), end.data["reason"]) == (20, "unsaved_state")
