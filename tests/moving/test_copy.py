"""`store copy`, from SQLite to PostgreSQL."""

import contextlib
import os
import shutil
import time
from itertools import islice

import httpx
import pytest

from harness import need
from harness.moving import ECHO, connected, contents, fails, fill, killed, state_of, succeeds
from harness.pgbouncer import PgBouncer
from harness.stores import history, open_store, refusal_to_start

CONFIG = """
[worker.w]
handler = "durable:script"
[worker.flow]
handler = "flows:steps"
[worker.chat]
handler = "basics:chat"
[worker.all]
handler = "durable:collects"
mailbox = 1
autostart = false
"""
PASSWORD = "hunter2"


@pytest.fixture
def target(postgres):
    """The server trusts anyone, so the password is only there to be looked for."""
    return postgres.settings() | {"store": postgres.url.replace("@", f":{PASSWORD}@")}


@pytest.fixture
def node(make_node, target):
    return make_node(ECHO, settings={"schema": target["schema"]})


def has_schema(postgres, target):
    return postgres.execute(f"SELECT 1 FROM pg_namespace WHERE nspname = '{target['schema']}'")


def test_all_that_was_under_way_goes_on_in_the_copy(launch, target):
    node = launch(CONFIG, settings={"schema": target["schema"]})
    (node.folder / "file").write_bytes(content := os.urandom(1_500_000))
    script, key = [["add", "n"], ["attach", "file"]], {"Idempotency-Key": "k"}
    answer = node.post("flow/kept", script, key, wait=1).json()
    log = list(node.events("flow/kept"))
    node.ask("flow/deleted", [["yield", 1]])
    node.http.delete("/sessions/flow/deleted")
    parked = node.send("w/parked", [["step", "draft"], ["wait", "approval"]])
    node.wait_row("/w/sessions/parked", state="parked")
    asking = node.send("w/asks", [["ask", "q", "all", "question"]])
    node.wait_row("/w/sessions/asks", state="parked")
    dead = node.send("w/dead", [["fail unless", "luck"]])
    node.wait_run("w/dead", dead, "failed")
    node.ask("w/sender", [["send", "all", "s", number] for number in range(5)])
    node.ask("w/sender", [["later", "all", "s", "cancelled", "1h", "reminder"]])
    delayed = node.send("all/late", "timer", delay="2s")
    node.send("chat/s", {"pause_at": 5})
    seen = [event.data for event in islice(node.events("chat/s"), 5)]
    node.kill()

    assert "copied" in succeeds(node, "copy", target["store"])
    rows = contents(target)
    assert all(rows[table] for table in ("timers", "deliveries", "parts", "asks", "steps"))
    node.touch("gate")
    node.start()

    assert not (state_of(node) / "store.db").exists()
    assert [one["this"] for one in node.rows()["/"]["nodes"]] == [True]
    assert list(node.events("flow/kept")) == log
    assert httpx.get(node.url + log[0].data["url"]).content == content  # it was signed before
    assert node.post("flow/kept", script, key, wait=1).json() == answer
    assert list(node.stream("flow/deleted", [])) == [(2, "done", {})]
    rest = [event.data for event in node.events("chat/s", after=4)]
    assert seen + rest == [*(f"tok-{i}" for i in range(20)), "generated 20 tokens"]
    node.signal("w/parked", "approval", "yes")
    assert node.wait_run("w/parked", parked, "done")["result"] == ["DRAFT", "yes"]
    assert node.lines("calls") == ["draft"]
    assert dead in node.cli("dead-letters").stdout
    node.ask("w/sender", [["unsend", "reminder"], ["send", "all", "s", "after"]])
    node.cli("start", "all").check_returncode()
    assert node.ask("all/s", "end", block="30s") == [0, 1, 2, 3, 4, "after", "end"]
    assert node.wait_run("w/asks", asking, "done")["result"] == [["question"]]
    assert node.wait_run("all/late", delayed, "done")["result"] == ["timer"]
    assert contents(target)["timers"] == set()


def test_the_password_is_kept_private_and_only_until_the_settings_have_it(node, target):
    node.start().ask("echo/s", "kept")
    printed = fails(node, "copy", target["store"])
    assert "is running on" in printed
    node.stop()
    printed += succeeds(node, "copy", target["store"])
    printed += succeeds(node, "copy", target["store"])
    assert "already in" in printed

    def holders():
        files = filter(os.path.isfile, state_of(node).rglob("*"))
        return {
            f.name: f.stat().st_mode & 0o777 for f in files if PASSWORD.encode() in f.read_bytes()
        }

    assert history(node.start(), "echo/s") == ["kept"]
    assert PASSWORD not in printed + node.log + node.cli("status", "--json").stdout
    assert holders() == {"postgres-store": 0o600}
    node.stop()
    node.settings |= target
    node.configure(ECHO)
    assert history(node.start(), "echo/s") == ["kept"]
    assert holders() == {}


def test_the_url_can_come_from_the_settings(node, target):
    node.start().ask("echo/s", "kept")
    node.stop()
    assert "give a URL" in fails(node, "copy", status=2)
    node.settings |= target
    node.configure(ECHO)
    assert "store copy" in refusal_to_start(node)
    assert "copied 1 session to" in succeeds(node, "copy")
    assert PASSWORD not in (state_of(node) / "postgres-store").read_text()
    assert history(node.start(), "echo/s") == ["kept"]


def test_the_old_store_is_not_used_again_even_if_it_is_put_back(node, target, postgres):
    fill(node)
    succeeds(node, "copy", target["store"])
    [old] = state_of(node).glob("store.db*")
    assert "in PostgreSQL already" in fails(node, "copy", postgres.new_database())
    with connected(old) as connection:
        connection.execute("UPDATE sessions_v2 SET first_seq = 0")
    old.rename(state_of(node) / "store.db")
    assert "would be left behind" in refusal_to_start(node)
    assert "already has data" in fails(node, "copy", target["store"])


@pytest.mark.parametrize("step", ["rows", "before 1", "after 1", "before 2", "after 2"])
def test_it_can_be_run_again_after_a_kill_at_any_step(node, target, postgres, step):
    """The renames are of the note, and of the old store. The commit comes between them."""
    rows = fill(node)
    assert killed(node, step, "copy", target["store"]) == -9
    assert bool(has_schema(postgres, target)) == step.endswith("2")
    if step in ("after 1", "before 2"):
        assert "Run it again" in refusal_to_start(node)
    succeeds(node, "copy", target["store"])
    [old] = state_of(node).glob("store.db*")
    assert contents(target) == contents(old) == rows


def test_the_old_store_is_a_backup_that_leads_back_to_sqlite(node, target):
    rows = fill(node)
    succeeds(node, "copy", target["store"])
    [old] = state_of(node).glob("store.db*")
    (state_of(node) / "postgres-store").unlink()
    succeeds(node, "restore", old)
    assert contents(node) == rows


def test_only_postgres_needs_its_driver(node, target):
    fill(node)
    (node.folder / "sitecustomize.py").write_text("import sys; sys.modules['psycopg'] = None")
    node.env["PYTHONPATH"] = str(node.folder)
    succeeds(node, "backup", "backup.db")
    succeeds(node, "restore", "backup.db", "--replace")
    assert "`postgres` extra" in fails(node, "copy", target["store"])


def test_another_users_folder_is_left_to_them(node, target):
    need(os.geteuid() == 0, "root, to give a folder away")
    fill(node)
    shutil.chown(state_of(node), "nobody")
    assert "as that user" in fails(node, "copy", target["store"])


def test_what_a_node_stores_after_an_interrupted_copy_is_in_the_next(node, target):
    node.start().ask("echo/s", "first")
    node.stop()
    assert killed(node, "before 1", "copy", target["store"]) == -9
    node.start().ask("echo/s", "second")
    node.stop()
    succeeds(node, "copy", target["store"])
    assert history(node.start(), "echo/s") == ["first", "second"]


def test_an_older_backup_in_the_target_is_not_taken_for_the_interrupted_copy(
    node, target, make_node
):
    fill(node)
    succeeds(node, "backup", "old.db")
    assert killed(node, "after 1", "copy", target["store"]) == -9
    succeeds(make_node(ECHO, settings=target), "restore", node.folder / "old.db")
    assert "already has data" in fails(node, "copy", target["store"])


def test_a_target_with_data_or_a_node_is_refused_and_an_unused_one_is_not(node, target, launch):
    rows, other = fill(node), launch(ECHO, settings=target | {"node": "elsewhere"})
    assert "in use by a node on elsewhere" in fails(node, "copy", target["store"])
    other.ask("echo/s")
    other.stop()
    theirs = contents(target)
    assert "already has data" in fails(node, "copy", target["store"])
    assert (contents(target), contents(node)) == (theirs, rows)
    assert not (state_of(node) / "postgres-store").exists()

    unused = target | {"schema": f"{target['schema']}_2"}
    open_store(unused).close()
    node.settings["schema"] = unused["schema"]
    node.configure(ECHO)
    succeeds(node, "copy", target["store"])
    assert contents(unused) == rows


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("mysql://me:{password}@127.0.0.1:{port}/db", "must begin with"),
        ("postgresql://me:{password}@x@127.0.0.1:{port}/db", "malformed"),
        ("postgresql://tester:{password}@127.0.0.1:{port}/missing", "does not exist"),
    ],
)
def test_a_bad_url_is_not_quoted(node, postgres, url, problem):
    rows = fill(node)
    result = node.cli("store", "copy", url.format(password=PASSWORD, port=postgres.port))
    assert result.returncode and problem in result.stderr and PASSWORD not in result.stderr
    assert contents(node) == rows


def test_a_value_that_the_server_refuses_leaves_both_stores_as_they_were(node, target, postgres):
    assert "nothing to copy" in fails(node, "copy", target["store"])
    fill(node)
    with connected(node) as connection:
        connection.execute("UPDATE ticks SET rule = 'a' || char(0)")
    rows = contents(node)
    assert "in the table ticks" in fails(node, "copy", target["store"])
    assert contents(node) == rows and not has_schema(postgres, target)


def test_it_works_through_a_pooler_in_transaction_mode(node, target, postgres):
    rows = fill(node)
    with contextlib.closing(PgBouncer(postgres, "transaction")) as pooler:
        succeeds(node, "copy", pooler.url)
        succeeds(node, "backup", "backup.db")
    assert contents(target) == contents(node.folder / "backup.db") == rows


@pytest.mark.parametrize("how", ["copy", "backup"])
@pytest.mark.parametrize("stepped", [False, True], ids=["a wrong clock", "a corrected clock"])
def test_timers_and_retention_keep_their_real_times(target, make_node, how, stepped):
    """SQLite's clock is two hours behind the database's."""
    node = make_node(CONFIG, settings={"schema": target["schema"]})
    node.step_clock(-7200)
    began = time.time()
    node.start().ask("w/ended", [["later", "all", "s", None, "1h", None]])
    node.send("w/sleeps", [["sleep", "nap", "1h"]], timeout="90m")
    node.wait_row("/w/sessions/sleeps", state="parked")
    ended = time.time()
    node.stop()
    if stepped:
        node.step_clock(0)
    if how == "backup":
        succeeds(node, "backup", "backup.db")
        (new := make_node(CONFIG, settings=target)).env = node.env
        printed = succeeds(new, "restore", node.folder / "backup.db")
    else:
        printed = succeeds(node, "copy", target["store"])
    assert ("is 2h ahead" in printed) == (how == "copy" or not stepped)

    with connected(target) as connection:
        for query, offset in [
            ("SELECT due_at FROM timers", 3600),
            ("SELECT due_at FROM steps", 3600),
            ("SELECT runnable_at FROM sessions_v2 WHERE key = 'w/sleeps'", 3600),
            ("SELECT deadline FROM runs WHERE key = 'w/sleeps'", 5400),
            ("SELECT sweep_at FROM sessions_v2 WHERE key = 'w/ended'", 0),
            ("SELECT settled FROM runs WHERE key = 'w/ended'", 0),
            ("SELECT finished FROM runs WHERE key = 'w/ended'", -7200),  # by the node's clock
        ]:
            [(instant,)] = connection.execute(query)
            assert began - 1 < instant - offset < ended + 1, query
