"""Artifacts and retention."""

import hashlib
import os
import re

import httpx
import pytest

from harness import wait_for

STEPS = '[worker.w]\nhandler = "flows:steps"\n'


def disk_use(node):
    state = node.folder / ".supervisord-lite"
    return sum((state / name).stat().st_size for name in ("store.db", "store.db-wal"))


@pytest.mark.parametrize("size", [0, 3_000_000])
def test_an_artifact_is_logged_once_and_comes_back_whole(launch, either_store, size):
    node = launch(STEPS, settings=either_store)
    (node.folder / 'ré "sumé".bin').write_bytes(content := os.urandom(size))
    event, _ = node.stream("w/s", [["attach", 'ré "sumé".bin'], ["crash", "kill", 1]])
    assert (event.event, event.data["bytes"]) == ("artifact", size)
    assert event.data["sha256"] == hashlib.sha256(content).hexdigest()
    download = httpx.get(node.url + event.data["url"])
    assert download.content == content
    assert download.headers["Content-Disposition"].endswith("r%C3%A9%20%22sum%C3%A9%22.bin")
    assert httpx.get(node.url + event.data["url"].partition("?")[0]).status_code == 401


def test_an_artifact_past_the_limit_fails_the_run(launch):
    node = launch(STEPS, settings={"limits.artifact": "1kB"})
    (node.folder / "big").write_bytes(bytes(1001))
    error = node.post("w/s", [["attach", "big"]], wait=1).json()["error"]
    assert error["reason"] == "too_large"
    assert "1,000" in error["message"]


def test_a_run_past_its_limit_of_events_fails(launch):
    node = launch('[worker.w]\nhandler = "flows:flood"', settings={"limits.run_events": "1MB"})
    assert node.post("w/s", wait=1).json()["error"]["reason"] == "too_large"


def test_retention_gives_space_back_and_keeps_the_state(launch):
    node = launch(STEPS + 'keep_events = "1s"')
    (node.folder / "file").write_bytes(os.urandom(10_000_000))
    run = node.send(
        "w/s", [["add", "n"], ["attach", "file"], *[["yield", "x" * 10**6]] * 10, ["wait", "gate"]]
    )
    wait_for(lambda: disk_use(node) > 20_000_000)
    node.touch("gate")
    wait_for(lambda: disk_use(node) < 2_000_000)
    assert node.get("w/s/state") == {"n": 1}
    assert node.get("w/s/runs")["runs"] == []
    for query in ("from=0", f"from=3&run={run}"):
        assert node.http.get(f"/sessions/w/s/events?{query}").status_code == 410
    assert node.http.get("/sessions/w/s/events").status_code == 204
    assert [event.id for event in node.stream("w/s", [])] == [12]


def test_retention_removes_only_a_prefix_and_spares_an_open_run(launch, either_store):
    node = launch(STEPS + 'processes = 2\nkeep_events = "100ms"', settings=either_store)
    node.ask("w/s", [["yield", "old"]])
    node.send("w/s", [["yield", "open"], ["wait", "gate"]])
    wait_for(lambda: node.get("w/s")["next_id"] == 3)
    node.post("w/s", [], wait=1, timeout=0)
    node.ask("w/later", [])
    wait_for(lambda: node.get("w/later")["first_id"] == 1)
    stream = node.events("w/s")
    assert [(event.id, event.event) for event in (next(stream), next(stream))] == [
        (2, "token"),
        (3, "failed"),
    ]
    node.touch("gate")
    assert [event.id for event in stream] == [4]
    wait_for(lambda: node.get("w/s")["first_id"] == 5)


def test_delete_gives_space_back_at_once(launch):
    node = launch(STEPS)
    node.ask("w/s", [["yield", "x" * 10**6]] * 10)
    node.http.delete("/sessions/w/s")
    wait_for(lambda: disk_use(node) < 2_000_000, timeout=20)
    assert node.http.get("/sessions/w/s").status_code == 404


def everything_stored(node, request):
    if node.settings.get("store"):
        return "".join(request.getfixturevalue("postgres").dump(node.settings["schema"])).encode()
    return b"".join(path.read_bytes() for path in node.folder.glob(".supervisord-lite/store.db*"))


def test_delete_leaves_neither_the_name_nor_the_content_and_ids_go_on(
    launch, either_store, request
):
    config = STEPS + 'mailbox = 1\nrestart.max_restarts = 0\nstop.timeout = "10ms"'
    node, alice = launch(config, settings=either_store), "w/alice@example.com"
    (node.folder / "file").write_text("private" * 10_000)
    node.ask("w/bob", [["yield", "public"]])
    node.ask(alice, [["add", "private"], ["yield", "private" * 10_000], ["attach", "file"]])
    node.post(alice, [["checkpoint"], ["fail", "private"]], {"Idempotency-Key": "private"}, wait=1)
    node.send(alice, [["wait", "private"]])
    node.wait_file("at-private")
    assert [node.post(alice, ["private"]).status_code for _ in range(2)] == [202, 429]
    secrets = [b"alice", b"private"]
    secrets += [secret.hex().encode() for secret in secrets]  # as a dump shows bytes

    assert node.http.delete(f"/sessions/{alice}").status_code == 204
    left = everything_stored(node, request)
    assert b"bob" in left
    assert [secret for secret in secrets if secret in left] == []
    node.kill()
    assert node.start().http.get(f"/sessions/{alice}/events?from=0").status_code == 410
    assert list(node.stream(alice, [])) == [(6, "done", {})]


def test_a_large_session_is_erased_in_the_end_even_across_a_kill(launch, request):
    node = launch('[worker.w]\nhandler = "flows:traced"')
    node.ask("w/alice", {"n": 3000, "size": 100_000})
    node.http.delete("/sessions/w/alice")
    node.kill()
    node.start()
    wait_for(lambda: disk_use(node) < 2_000_000, timeout=90)
    wait_for(lambda: not re.search(b"alice|x{100}", everything_stored(node, request)))
