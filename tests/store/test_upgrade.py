"""Stores that the first release wrote, and clusters in which it still runs."""

import json
import os
from itertools import islice

import httpx
import psycopg
import pytest

from harness import Node, alive, wait_for
from harness.moving import succeeds
from harness.release import install
from harness.stores import sql, stored
from supervisord_lite.supervisor.store import schema
from supervisord_lite.supervisor.store.pg_rendering import SQL_TYPES
from supervisord_lite.supervisor.store.sql import Table

CONFIG = """
[worker.w]
handler = "flows:steps"
[worker.chat]
handler = "basics:chat"
[worker.pages]
handler = "flows:pages"
restart.max_restarts = 0
[worker.slow]
handler = "flows:pages"
restart.backoff = { initial = "1h", max = "1h" }
"""
KEY = {"Idempotency-Key": "k"}
STUCK = {"pages": 4, "stuck_at": 2}
WHOLE = [f"tok-{i}" for i in range(20)] + ["generated 20 tokens"]
# Kills the node as SQLite is about to run a certain statement.
KILL_AT = """
import os, signal, sqlite3

def connect(*args, real=sqlite3.connect, **options):
    connection = real(*args, **options)
    die = lambda: os.kill(os.getpid(), signal.SIGKILL)
    connection.set_trace_callback(lambda sql: os.environ["KILL_AT"] in sql and die())
    return connection

sqlite3.connect = connect
"""


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The environment in which the launcher runs the release's code."""
    return {"PYTHONPATH": f"{install(tmp_path_factory.mktemp('release'))}:{Node.handlers}"}


def kill_during_the_migration(node, request):
    if not (url := node.settings.get("store")):
        (node.folder / "sitecustomize.py").write_text(KILL_AT)
        for statement in "INSERT INTO runs (", "DROP TABLE runs_v1", "user_version = 2":
            node.env = {"PYTHONPATH": str(node.folder), "KILL_AT": statement}
            assert node.cli("run").returncode == -9
        return
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = '{}'::regclass"
    table = f"{node.settings['schema']}.checkpoints"  # among the last that the migration changes
    with psycopg.connect(url) as holder:
        holder.execute(f"LOCK {table}")
        node.launch()
        wait_for(lambda: request.getfixturevalue("postgres").execute(waiting.format(table)))
        node.kill()


@pytest.mark.parametrize("interrupted", [False, True], ids=["at once", "after kills"])
def test_a_store_of_format_1_opens_whole_and_its_open_runs_finish(
    launch, either_store, release, interrupted, request
):
    node = launch(CONFIG, settings=either_store | {"lease": "2s"}, env=release)
    (node.folder / "file").write_bytes(content := os.urandom(600_000))
    script = [["add", "n"], ["attach", "file"]]
    answer = node.post("w/kept", script, KEY, wait=1).json()
    node.ask("w/deleted-name", [["yield", 1]])
    node.http.delete("/sessions/w/deleted-name")
    dead = node.post("pages/s", STUCK, KEY, wait=1).json()["run"]
    node.send("slow/s", STUCK)
    node.wait_row("/slow/sessions/s", state="backoff")
    node.send("chat/s", {"pause_at": 5})
    node.send("chat/s", {"n": 1})
    seen = [event.data for event in islice(node.events("chat/s"), 5)]
    log = list(node.events("w/kept"))
    before = {name: node.get(f"{name}/runs")["runs"] for name in ("w/kept", "pages/s")}
    assert "retry_of" not in before["w/kept"][0]  # so this is the release
    node.kill()

    node.env = {}
    if interrupted:
        kill_during_the_migration(node, request)
        node.env = {}
    node.touch("gate")
    node.touch("mended")
    node.start()

    rest = [event.data for event in node.events("chat/s", after=4)]
    assert seen + rest == [*WHOLE, "tok-0", "generated 1 tokens"]
    assert [event.data for event in node.events("slow/s")] == [0, 1, 2, 3, None]
    assert node.get("slow/s/state") == {"pages": 4}
    for name, [old] in before.items():
        [new] = node.get(f"{name}/runs")["runs"]
        assert old.items() <= new.items()
    assert list(node.events("w/kept")) == log
    assert httpx.get(node.url + log[0].data["url"]).content == content
    assert node.post("w/kept", script, KEY, wait=1).json() == answer
    assert node.get("w/kept/state") == {"n": 1}
    [letters] = json.loads(node.cli("dead-letters", "list", "pages", "--json").stdout)
    assert [(row["run"], row["reason"]) for row in letters["letters"]] == [(dead, "max_restarts")]
    node.cli("dead-letters", "retry").check_returncode()
    assert node.post("pages/s", STUCK, KEY, wait=1).status_code == 200
    assert node.get("pages/s/state") == {"pages": 4}
    wait_for(lambda: "deleted-name" not in str(stored(node, schema.SESSIONS)))
    assert list(node.stream("w/deleted-name", [])) == [(2, "done", {})]


@pytest.mark.parametrize("how", ["restore into sqlite", "restore into postgres", "copy"])
def test_a_store_of_format_1_can_be_backed_up_and_moved(launch, make_node, postgres, release, how):
    target = postgres.settings()
    node = launch(CONFIG, settings={"schema": target["schema"]}, env=release)
    node.send("chat/s", {"pause_at": 5})
    seen = [event.data for event in islice(node.events("chat/s"), 5)]
    node.env = {}
    succeeds(node, "backup", backup := node.folder / "backup.db")
    node.kill()
    as_taken = backup.read_bytes()
    assert int.from_bytes(as_taken[60:64]) == 1  # so the release can still open it
    if how == "copy":
        succeeds(node, "copy", target["store"])
    else:
        node = make_node(CONFIG, settings=target if "postgres" in how else {})
        succeeds(node, "restore", backup)
    node.touch("gate")
    assert seen + [event.data for event in node.start().events("chat/s", after=4)] == WHOLE
    assert backup.read_bytes() == as_taken


def test_the_release_refuses_a_store_of_format_2(launch, either_store, release):
    node = launch(CONFIG, settings=either_store)
    node.stop()
    node.env = release
    refused = node.cli("run")
    assert (refused.returncode, "has format 2" in refused.stderr) == (1, True)


def test_a_running_node_of_format_1_stops_working_says_why_and_is_taken_over(
    launch, postgres, release, tmp_path
):
    config, settings = '[worker.dice]\nhandler = "roaming:dice"', postgres.settings() | {"lease": 2}
    old = launch(config, settings=settings, env=release, folder=tmp_path / "old")
    old.send("dice/s")
    seen = [event.data for event in islice(old.events("dice/s"), 3)]
    new = launch(config, settings=settings, folder=tmp_path / "new")

    refusal = old.post("dice/other")
    assert refusal.status_code == 503
    assert "upgrade supervisord-lite" in refusal.json()["error"]["message"]
    wait_for(lambda: "upgraded to format 2" in old.log and not alive(seen[0]["pid"]))
    wait_for(lambda: old.http.get("/readyz").status_code == 503)
    stream = new.events("dice/s", after=2)
    while seen[-1]["on"] == "old":
        seen.append(next(stream).data)
    (tmp_path / "gate").touch()
    *rest, end = stream
    assert (end.event, end.data) == ("done", seen + [event.data for event in rest])
    assert "works again" not in old.log
    assert new.http.get("/sessions/dice/other").status_code == 404


@pytest.mark.parametrize("busy", [False, True])
def test_a_node_exits_when_a_later_format_takes_its_store_over(launch, postgres, busy):
    settings = postgres.settings() | {"lease": "1h" if busy else "2s"}
    node = launch(CONFIG, settings=settings)
    postgres.execute(f"INSERT INTO {settings['schema']}.versions VALUES (99)")
    assert not busy or node.post("w/s", []).status_code == 503
    assert node.process.wait(30) == 1
    assert "has format 99" in node.log
    assert "Traceback" not in node.log
    assert stored(node, schema.RUNS) == []


def test_the_migrations_make_the_tables_that_are_declared(store):
    if store.shared:
        columns = """SELECT column_name, CASE data_type WHEN 'double precision' THEN 'float8'
            WHEN 'integer' THEN 'bigint' ELSE data_type END FROM information_schema.columns
            WHERE table_schema = '{0}' AND table_name = '{1}' AND column_name <> 'client'"""
        types, absent = SQL_TYPES, (schema.PROBES, schema.CLOCK, schema.JOURNAL)
    else:
        columns = "SELECT name, type FROM pragma_table_info('{1}')"
        types = {str: "TEXT", bytes: "BLOB", int: "INTEGER", bool: "INTEGER", float: "REAL"}
        absent = schema.COMMITS, schema.VERSIONS
    tables = [table for table in vars(schema).values() if isinstance(table, Table)]
    assert len(tables) > 15
    for table in tables:
        found = dict(store.select(sql(columns.format(getattr(store, "_schema", ""), table.name))))
        declared = {column.name: types[column.type] for column in table.columns.values()}
        assert found == ({} if table in absent else declared), table.name
