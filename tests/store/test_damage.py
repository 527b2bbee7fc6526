"""A store that is damaged, or that refuses one thing every time, while the rest of it works."""

import contextlib
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_for
from harness.stores import commit, history, message, open_store, refusal_to_start, sql
from supervisord_lite.supervisor import Client, StartError, StoreFault
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.store.port import StoreDamaged
from supervisord_lite.supervisor.store.schema import CRASHES

CONFIG = """
[worker.echo]
handler = "basics:echo"
processes = {processes}
[worker.count]
handler = "basics:count"
[worker.chat]
handler = "basics:chat"
"""
WORKING, IDLE = CONFIG.format(processes=1), CONFIG.format(processes=0)
MARK = "marked" * 5000


def database(node):
    return node.folder / ".supervisord-lite" / "store.db"


def spoil_marked_pages(node):
    """Overwrites the pages that hold nothing but a part of MARK."""
    data = bytearray(database(node).read_bytes())
    pages = [at for at in range(0, len(data), 4096) if data[at : at + 4096].count(b"marked") > 680]
    assert pages
    for at in pages:
        data[at : at + 4096] = b"\xff" * 4096
    database(node).write_bytes(data)


def execute(node, postgres, text):
    """From outside. `{s}` stands for the schema and its dot."""
    if schema := node.settings.get("schema"):
        postgres.execute(text.format(s=f"{schema}."))
    else:
        with contextlib.closing(sqlite3.connect(database(node))) as connection:
            connection.executescript(text.format(s=""))


def refuse(node, postgres, table, condition, state="P0001", name="refuse"):
    """From now on the store raises an error for a new row that meets the condition."""
    if node.settings.get("schema"):
        text = f"""CREATE OR REPLACE FUNCTION {{s}}refuse() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN RAISE 'not this one' USING ERRCODE = '{state}'; END $$;
            CREATE TRIGGER {name} BEFORE INSERT ON {{s}}{table} FOR EACH ROW WHEN ({condition})
            EXECUTE FUNCTION {{s}}refuse()"""
    else:
        text = f"""CREATE TRIGGER {name} BEFORE INSERT ON {table} WHEN {condition}
            BEGIN SELECT RAISE(ABORT, 'not this one'); END"""
    execute(node, postgres, text)


def error_of(response):
    assert response.status_code == 500, response.text
    return response.json()["error"]


def test_a_reader_of_a_damaged_page_is_told_and_it_is_logged_once(launch):
    node = launch(WORKING)
    node.ask("echo/bad", MARK)
    node.ask("echo/good", "whole")
    node.stop()
    spoil_marked_pages(node)
    node.start()
    for accept in ("text/event-stream", "application/x-ndjson"):
        error = error_of(node.http.get("/sessions/echo/bad/events", headers={"Accept": accept}))
        assert error["reason"] == "store_damaged"
        assert "store.db" in error["message"] and "backup" in error["message"]
    node.ask("echo/good", "more")
    assert history(node, "echo/good") == ["whole", "more"]
    assert node.log.count("the store is damaged") == 1


def test_a_stream_that_comes_to_a_damaged_page_ends_with_the_error(launch):
    node = launch(WORKING)
    for text in ("x" * 300_000, MARK):
        node.ask("echo/s", text)
    node.stop()
    spoil_marked_pages(node)
    response = node.start().http.get(
        "/sessions/echo/s/events", headers={"Accept": "application/x-ndjson"}
    )
    first, last = response.text.splitlines()
    assert "xxx" in first and "store_damaged" in last


def test_a_client_raises_a_fault_from_an_answer_or_a_stream_without_trying_again(launch):
    node = launch(WORKING)
    for text in ("x" * 300_000, MARK):
        node.ask("echo/damaged", text)
    node.stop()
    spoil_marked_pages(node)
    refuse(node, None, "runs", "NEW.key = 'echo/refused'")
    with Client(node.start().url, token="test-token", patience=3600) as client:
        events = client.session("echo", "damaged").events()
        assert next(events).id == 0
        with pytest.raises(StoreFault) as damaged:
            next(events)
        with pytest.raises(StoreFault) as refused:
            client.session("echo", "refused").ask()
    assert (damaged.value.reason, refused.value.reason) == ("store_damaged", "store_refused")


def test_a_damaged_message_at_the_head_of_the_line_holds_no_other_session_up(launch):
    node = launch(IDLE)
    node.send("echo/bad", MARK)
    for number in range(20):
        node.send(f"echo/{number}", number)
    node.stop()
    spoil_marked_pages(node)
    node.configure(WORKING)
    node.start()
    assert [history(node, f"echo/{number}") for number in range(20)] == [[n] for n in range(20)]
    assert error_of(node.post("echo/bad", wait=1))["reason"] == "store_damaged"
    assert node.http.get("/readyz").is_success


def test_a_session_whose_state_is_missing_goes_on_once_it_is_back(launch, either_store, postgres):
    node = launch(WORKING, settings=either_store)
    node.ask("count/s")
    node.stop()
    execute(node, postgres, "UPDATE {s}states SET key = 'aside'")
    error = error_of(node.start().post("count/s", wait=1))
    assert "the state of count/s is missing" in error["message"]
    assert node.ask("count/other") == 1
    execute(node, postgres, "UPDATE {s}states SET key = 'count/s' WHERE key = 'aside'")
    wait_for(lambda: node.get("count/s/runs")["runs"][1]["result"] == 2)


def test_a_message_that_is_always_refused_fails_alone(launch, either_store, postgres):
    node = launch(WORKING, settings=either_store)
    refuse(node, postgres, "runs", "NEW.key = 'echo/7'")
    with ThreadPoolExecutor(16) as threads:
        responses = list(threads.map(lambda n: node.post(f"echo/{n}", n, wait=1), range(32)))
    assert error_of(responses.pop(7))["reason"] == "store_refused"
    assert {response.status_code for response in responses} == {200}
    assert "the store is failing" not in node.log


def test_an_event_that_is_always_refused_fails_its_run_and_leaves_no_gap(
    launch, either_store, postgres
):
    node = launch(WORKING, settings=either_store)
    condition = "NEW.name = 'token' AND NEW.first_id <= 250 AND NEW.last_id >= 250"
    refuse(node, postgres, "batches", f"NEW.key = 'chat/bad' AND {condition}")
    if not either_store:
        refuse(node, postgres, "journal", "instr(NEW.record, CAST('tok-250' AS BLOB))", name="too")
    node.send("chat/good", {"n": 200, "delay": 0.001})
    *tokens, end = node.stream("chat/bad", {"n": 300, "delay": 0.001})
    assert (end.event, end.data["reason"]) == ("failed", "store_refused")
    assert [token.data for token in tokens] == [f"tok-{i}" for i in range(len(tokens))]
    assert len(history(node, "chat/good")) == 201
    assert node.log.count("not this one") == 1


def test_a_run_that_cannot_even_be_failed_frees_its_process_and_ends_later(
    launch, either_store, postgres
):
    node = launch(WORKING, settings=either_store)
    refuse(node, postgres, "batches", "NEW.key = 'echo/bad'", "XX001")
    error = error_of(node.post("echo/bad", wait=1))
    assert error["reason"] == ("store_damaged" if either_store else "store_refused")
    assert node.ask("echo/good", 1) == 1
    execute(node, postgres, "DROP TRIGGER refuse" + (" ON {s}batches" if either_store else ""))
    wait_for(lambda: node.get("echo/bad/runs")["runs"][0]["status"] == "failed")
    assert node.ask("echo/bad", 2) == 2


def test_a_retry_whose_events_are_damaged_fails(launch):
    handler = """
        import time
        def slow(ctx, message):
            yield "marked" * 5000
            time.sleep(600)
    """
    config = '[worker.w]\nhandler = "slow:slow"\nstop.timeout = "10ms"'
    node = launch(config, files={"slow.py": handler})
    assert next(node.stream("w/s")).data == MARK
    node.stop()
    spoil_marked_pages(node)
    node.start()
    error = wait_for(lambda: node.get("w/s/runs")["runs"][0]["error"])
    assert error["reason"] == "store_damaged"


def test_a_dropped_schema_is_named_to_callers_and_readers_and_not_made_anew(launch, postgres):
    node = launch(WORKING, settings=postgres.settings())
    node.ask("echo/s")
    headers = {"Accept": "application/x-ndjson"}
    with node.http.stream("GET", "/sessions/echo/s/events?follow=1", headers=headers) as stream:
        postgres.execute(f"DROP SCHEMA {node.settings['schema']} CASCADE")
        assert b"store_damaged" in stream.read()
    assert "does not exist" in error_of(node.post("echo/s"))["message"]
    wait_for(lambda: node.http.get("/readyz").status_code == 503)
    node.kill()
    assert "a different or an empty store" in refusal_to_start(node)


def test_a_record_that_cannot_be_decoded_is_damage(store):
    store.write_each(CRASHES.insert(), [("r", b"\xff{")])
    with pytest.raises(StoreDamaged, match="can't be decoded"):
        store.runs.crashes("r")


def test_text_that_is_not_utf8_is_damage_and_is_not_quoted(tmp_path):
    with contextlib.closing(open_store({}, tmp_path)) as store:
        commit(store, do.Accept([message("w/a")]))
        store.write(sql("UPDATE runs SET idempotency = 'private' || CAST(x'ff' AS TEXT)"))
        with pytest.raises(StoreDamaged, match="not UTF-8") as caught:
            store.runs.page(["w/a"], 0, 1)
    assert "private" not in str(caught.value)


@pytest.mark.parametrize("killed", [False, True])
def test_a_file_that_was_cut_to_nothing_is_refused_and_its_wal_kept(launch, killed):
    node = launch(WORKING)
    node.ask("echo/s")
    node.kill() if killed else node.stop()
    database(node).write_bytes(b"")
    assert "cut to 0 bytes" in refusal_to_start(node)
    assert database(node).with_name("store.db-wal").exists() == killed


def test_a_file_that_was_cut_short_is_refused_though_its_wal_makes_it_look_whole(launch):
    node = launch(WORKING)
    node.ask("echo/large", "x" * 4_000_000)
    node.stop()
    node.start().ask("echo/s", "y" * 100_000)  # it grows, so the WAL has the first page
    node.kill()
    os.truncate(database(node), 2**20)
    assert "it was cut to 1,048,576 bytes" in refusal_to_start(node)


def test_a_wal_without_its_database_is_refused(tmp_path):
    (tmp_path / "store.db-wal").write_bytes(b"commits")
    with pytest.raises(StartError, match="is missing"):
        open_store({}, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["store.db-wal"]


@pytest.mark.parametrize("name", ["store.db-new", "store.db", "store.db-wal"])
def test_a_kill_during_the_first_start_is_harmless(make_node, name):
    node = make_node(WORKING).launch()
    path = database(node).with_name(name)
    wait_for(lambda: path.exists() or "try: " in node.log, longest_pause=0.0001)
    node.kill()
    assert node.start().ask("echo/s", 1) == 1
