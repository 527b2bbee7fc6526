"""`store backup` and `store restore`."""

import contextlib
import gzip
import os
import pty
import signal
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_for
from harness.moving import ECHO, connected, contents, fails, fill, killed, state_of, succeeds
from harness.node import ENV, LAUNCHER
from harness.stores import history

LEDGER = """
[worker.payer]
handler = "ledger:pay"
[worker.bank]
handler = "ledger:receive"
"""
HANDLERS = """
def pay(ctx, message):
    if message:
        ctx.state["paid"] = ctx.state.get("paid", 0) + 1
        ctx.send("bank", "till", 1)
        yield message
    return ctx.state.get("paid", 0)

def receive(ctx, amount):
    ctx.state["total"] = ctx.state.get("total", 0) + amount
    return ctx.state["total"]
"""


def test_a_backup_under_load_is_the_store_at_one_moment(make_node, either_store, request):
    """Each payment changes two sessions and five tables, and a torn backup would not add up."""
    node = make_node(LEDGER, settings=either_store, files={"ledger.py": HANDLERS}).start()
    paid, over = dict.fromkeys("abcd", 0), threading.Event()

    def pay(name):
        while not over.is_set():
            paid[name] = node.ask(f"payer/{name}", "x" * 5000)

    with ThreadPoolExecutor() as threads:
        paying = [threads.submit(pay, name) for name in paid]
        try:
            wait_for(lambda: min(paid.values()) > 50)
            before = paid.copy()
            succeeds(node, "backup", "backup.db")
            after = paid.copy()
        finally:
            over.set()
    assert [one.result() for one in paying] and all(after[n] > before[n] for n in paid)

    settings = either_store and request.getfixturevalue("postgres").settings()
    restored = make_node(LEDGER, settings=settings, files={"ledger.py": HANDLERS})
    assert "restored 5 sessions" in succeeds(restored, "restore", node.folder / "backup.db")
    restored.start()
    found = {name: restored.ask(f"payer/{name}") for name in paid}
    assert restored.ask("bank/till", 0, block="30s") == sum(found.values())
    for name, count in found.items():
        assert before[name] <= count <= after[name] + 1
        events = list(restored.events(f"payer/{name}"))
        assert [event.id for event in events] == list(range(2 * count + 1))
        assert [event.data for event in events[1::2]] == list(range(1, count + 1))


def test_data_is_replaced_only_if_that_is_asked_for_and_no_node_runs(launch, either_store):
    node = launch(ECHO, settings=either_store | {"lease": "1s"})
    node.ask("echo/s", "kept")
    succeeds(node, "backup", "backup.db")
    node.ask("echo/s", "later")
    assert "stop it first" in fails(node, "restore", "backup.db", "--replace")
    node.stop() if either_store else node.kill()  # which leaves the last commits in the WAL
    assert "Add --replace" in fails(node, "restore", "backup.db")
    printed = succeeds(node, "restore", "backup.db", "--replace")
    assert history(node.start(), "echo/s") == ["kept"]
    node.stop()
    if not either_store:
        old = printed.split("kept as ")[1].strip()
        succeeds(node, "restore", old, "--replace")
        assert history(node.start(), "echo/s") == ["kept", "later"]


def test_a_cluster_is_restored_only_when_even_a_frozen_node_has_gone(launch, make_node, postgres):
    settings = postgres.settings() | {"lease": "1s"}
    other, node = launch(ECHO, settings=settings), make_node(ECHO, settings=settings)
    succeeds(node, "backup", "backup.db")
    other.process.send_signal(signal.SIGSTOP)
    alive = f"SELECT 1 FROM {settings['schema']}.nodes WHERE to_timestamp(expires_at) > now()"
    wait_for(lambda: not postgres.execute(alive))
    assert "in use by a node" in fails(node, "restore", "backup.db", "--replace")
    other.kill()
    succeeds(node, "restore", "backup.db")


def test_a_schema_that_was_dropped_can_be_restored(launch, postgres):
    node = launch(ECHO, settings=postgres.settings())
    node.ask("echo/s", "kept")
    succeeds(node, "backup", "backup.db")
    node.stop()
    postgres.execute(f"DROP SCHEMA {node.settings['schema']} CASCADE")
    assert "there is no store" in fails(node, "backup", "other.db")
    succeeds(node, "restore", "backup.db")
    assert history(node.start(), "echo/s") == ["kept"]


def test_a_damaged_store_gives_no_backup_and_can_be_replaced(make_node):
    rows = fill(node := make_node(ECHO))
    succeeds(node, "backup", "backup.db")
    with (state_of(node) / "store.db").open("r+b") as file:
        file.seek(4096 * 8)
        file.write(b"\xff" * 4096 * 20)
    assert "store.db is damaged" in fails(node, "backup", "backup.db", "--replace")
    assert "Add --replace" in fails(node, "restore", "backup.db")
    succeeds(node, "restore", "backup.db", "--replace")
    assert contents(node) == rows


def edited(sql):
    def edit(data):
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.deserialize(data)
            connection.executescript(sql)
            return connection.serialize()

    return edit


def test_a_file_that_is_not_a_whole_backup_changes_nothing(make_node, either_store):
    rows = fill(node := make_node(ECHO, settings=either_store))
    succeeds(node, "backup", "backup.db")
    whole = (node.folder / "backup.db").read_bytes()
    for spoil, problem in [
        (lambda data: b"", "is not a backup"),
        (gzip.compress, "Unpack it"),
        (lambda data: data[:-1], "was cut to"),
        (lambda data: data[:20], "was cut to"),
        (lambda data: data.replace(b"keya", b"keyb", 1), "is damaged"),  # in a row, not its index
        (lambda data: data.replace(bytes(range(9)), bytes(9), 1), "its checksum"),  # in a value
        (lambda data: data + bytes(4096), "its checksum"),
        (edited("DELETE FROM states"), "its checksum"),
        (edited("PRAGMA application_id = 7"), "another program's database"),
        (edited("PRAGMA user_version = 99"), "has format 99"),
        (edited("PRAGMA user_version = -1"), "is damaged"),
        (lambda data: data.replace(b"TEXT NOT", b"T\xffXT NOT"), "is damaged"),
        (edited("DROP TABLE ticks"), "no such table: ticks"),
    ]:
        (node.folder / "bad.db").write_bytes(spoil(whole))
        assert problem in fails(node, "restore", "bad.db", "--replace")
    assert "there is no missing.db" in fails(node, "restore", "missing.db")
    assert contents(node) == rows


def test_a_backup_that_was_edited_is_restored_once_its_checksum_is_dropped(make_node, either_store):
    rows = fill(node := make_node(ECHO, settings=either_store))
    succeeds(node, "backup", backup := node.folder / "backup.db")
    backup.write_bytes(edited("DELETE FROM ticks; DROP TABLE checksum")(backup.read_bytes()))
    succeeds(node, "restore", backup, "--replace")
    assert contents(node) == rows | {"ticks": set()}


@pytest.mark.parametrize("way", ["restored", "copied by hand"])
def test_a_store_that_was_a_backup_is_not_held_to_its_checksum(launch, way):
    node = launch(ECHO)
    succeeds(node, "backup", backup := node.folder / "backup.db")
    node.stop()
    if way == "restored":
        succeeds(node, "restore", backup, "--replace")
    else:
        for file in state_of(node).glob("store.db*"):
            file.unlink()
        backup.copy(state_of(node) / "store.db")
    node.start().ask("echo/s", "later")
    node.stop()
    succeeds(node, "backup", "second.db")
    old = succeeds(node, "restore", "second.db", "--replace").split("kept as ")[1].strip()
    succeeds(node, "restore", old, "--replace")
    assert history(node.start(), "echo/s") == ["later"]


def test_a_backup_is_private_and_overwrites_nothing_by_mistake(make_node):
    node = make_node(ECHO)
    assert "there is no store" in fails(node, "backup", "backup.db")
    rows = fill(node)
    succeeds(node, "backup", backup := node.folder / "backup.db")
    assert backup.stat().st_mode & 0o777 == 0o600
    (node.folder / "link").symlink_to(state_of(node) / "store.db")
    os.mkfifo(node.folder / "pipe")
    assert "already exists" in fails(node, "backup", backup)
    assert "node's own files" in fails(node, "backup", "link", "--replace")
    assert "not a regular file" in fails(node, "backup", "pipe", "--replace")
    assert "no folder" in fails(node, "backup", "missing/backup.db")
    assert "hunter2" not in fails(node, "backup", "postgresql://me:hunter2@db/db", status=2)
    assert "the store itself" in fails(node, "restore", "link", "--replace")
    assert contents(node) == rows


def test_a_backup_holds_nothing_that_was_deleted(make_node):
    fill(node := make_node(ECHO))
    with connected(node) as connection:
        connection.execute("PRAGMA secure_delete = false")
        connection.execute("INSERT INTO states VALUES ('w/s', ?)", [b"private" * 5000])
        connection.commit()
        connection.execute("DELETE FROM states")
    assert b"private" in (state_of(node) / "store.db").read_bytes()
    succeeds(node, "backup", "backup.db")
    assert b"private" not in (node.folder / "backup.db").read_bytes()


def test_an_interrupted_backup_leaves_the_last_one_and_is_cleared_up(make_node, postgres):
    rows = fill(node := make_node(ECHO, settings=postgres.settings()))
    (backup := node.folder / "backup.db").write_text("the last one")
    assert killed(node, "rows", "backup", backup, "--replace", signal="SIGTERM") == 130
    assert not list(node.folder.glob(".*.partial"))
    assert killed(node, "before 1", "backup", backup, "--replace") == -9
    assert backup.read_text() == "the last one"
    succeeds(node, "backup", backup, "--replace")
    assert contents(backup) == rows and not list(node.folder.glob(".*.partial"))


@pytest.mark.parametrize("step", ["before 1", "after 1", "after 2", "after 3"])
def test_a_kill_during_a_restore_leaves_one_whole_store_or_the_other(launch, step):
    """The renames are of the draft, the old store, its WAL, and the draft again."""
    node = launch(ECHO)
    node.ask("echo/s", "kept")
    succeeds(node, "backup", "backup.db")
    node.ask("echo/s", "later")
    node.kill()
    assert killed(node, step, "restore", "backup.db", "--replace") == -9
    if step == "before 1":
        assert history(node.start(), "echo/s") == ["kept", "later"]
    else:
        assert history(node.start(), "echo/s") == ["kept"]
        [old] = state_of(node).glob("store.db-replaced-*Z")
        assert len(contents(old)["runs"]) == 2


def test_a_kill_during_a_restore_leaves_postgres_as_it_was(make_node, postgres):
    theirs = fill(other := make_node(ECHO), "b")
    succeeds(other, "backup", backup := other.folder / "backup.db")
    rows = fill(node := make_node(ECHO, settings=postgres.settings()))
    assert killed(node, "rows", "restore", backup, "--replace") == -9
    assert contents(node) == rows != theirs
    succeeds(node, "restore", backup, "--replace")
    assert contents(node) == theirs


def test_progress_is_shown_on_a_terminal(make_node):
    fill(node := make_node(ECHO))
    ours, theirs = pty.openpty()
    command, env = [LAUNCHER, "store", "backup", "backup.db"], os.environ | ENV | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=node.folder, env=env, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # the other end has closed
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert process.returncode == 0 and b"Saving" in shown
