"""What is particular to a store that nodes share."""

import contextlib
import itertools
import queue
import random
import string
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed

import psycopg
import pytest

from harness import free_port, run_cli, wait_for
from harness.postgres import Postgres, find_binaries
from harness.proxy import Proxy
from harness.stores import commit, logged, message, open_store, sql
from supervisord_lite.supervisor.core.errors import BadRequest, StartError
from supervisord_lite.supervisor.core.records import Session
from supervisord_lite.supervisor.ids import new_id
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.sessions.rules.cache import Cache
from supervisord_lite.supervisor.sessions.rules.transaction import DEFERRED
from supervisord_lite.supervisor.store import pg_clock
from supervisord_lite.supervisor.store.pg_connection import Connection
from supervisord_lite.supervisor.store.port import Hint, StoreConflict, StoreError
from supervisord_lite.supervisor.store.postgres import PostgresStore
from supervisord_lite.supervisor.store.sql import Parameter, Statement

WORKER = '[worker.w]\nhandler = "basics:echo"\nprocesses = 0'


@pytest.fixture
def either_store(postgres):
    return postgres.settings()


@pytest.fixture
def distant(postgres, either_store):
    """A store behind a proxy, and the proxy."""
    with contextlib.closing(Proxy(postgres.port)) as proxy:
        url = postgres.url.replace(str(postgres.port), str(proxy.port))
        with contextlib.closing(open_store(either_store | {"store": url}, timeout=0.5)) as store:
            yield store, proxy


def test_nodes_that_start_together_migrate_once(reopen):
    together = threading.Barrier(8)

    def start(_):
        together.wait()
        return reopen().secret

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(start, range(8)))) == 1


def test_a_newer_schema_is_refused_and_left_untouched(postgres, either_store, reopen):
    commit(reopen(), do.Accept([message("w/a")]))
    schema = either_store["schema"]
    postgres.execute(f"INSERT INTO {schema}.versions VALUES (99)")
    before = postgres.dump(schema)
    with pytest.raises(StartError, match=r"has format 99.*upgrade"):
        reopen()
    assert postgres.dump(schema) == before


def test_a_schema_with_an_applications_tables_in_the_way_is_left_untouched(
    postgres, either_store, reopen
):
    schema = either_store["schema"]
    postgres.execute(f"CREATE SCHEMA {schema} CREATE TABLE sessions (cookie text)")
    before = postgres.dump(schema)
    with pytest.raises(StartError, match='"sessions" already exists'):
        reopen()
    assert postgres.dump(schema) == before


def test_a_role_needs_no_right_to_create_once_the_schema_is_made(postgres, either_store, reopen):
    reopen()
    schema, role = either_store["schema"], f"role_{uuid.uuid4().hex}"
    postgres.execute(f"""CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA {schema} TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}""")
    either_store["store"] = postgres.url.replace("tester", role)
    store = reopen()
    assert len(commit(store, do.Accept([message("w/a")]), claim=1).grants) == 1
    assert len(store.sessions.abandoned(store.now(), 9)) == 1


def test_a_database_that_is_not_utf8_is_refused(postgres):
    url = postgres.new_database("ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(StartError, match="UTF8"):
        open_store({"store": url, "schema": "s"})


@pytest.mark.parametrize(
    "password", ["sesame", "sesame@sesame", "sesame/sesame", "sesame%zz", "sesame%ff", "ses ame%00"]
)
def test_no_error_quotes_the_password(password):
    url = f"postgresql://user:{password}@127.0.0.1:{free_port()}/db"
    with pytest.raises(StartError, match=r"malformed|refused") as caught:
        open_store({"store": url, "schema": "s"})
    assert "ame" not in str(caught.value)


def test_the_password_stays_out_of_logs_status_and_answers(postgres, launch):
    with contextlib.closing(Proxy(postgres.port)) as proxy:
        url = f"postgresql://tester:sesame@127.0.0.1:{proxy.port}/postgres"
        node = launch(WORKER, settings=postgres.settings() | {"store": url})
        shown = [str(node.rows()), node.http.get("/metrics").text]
    refused = node.post("w/s")
    shown += refused.text, str(node.rows()), node.http.get("/readyz").text
    node.kill()
    restart = run_cli("run", cwd=node.folder)
    assert (refused.status_code, restart.returncode) == (503, 1)
    assert "can't open the store" in restart.stderr
    assert "sesame" not in "".join([*shown, node.log, restart.stdout, restart.stderr])


def test_a_locked_session_is_skipped_whether_it_is_old_or_new(reopen):
    holder, other = reopen(), reopen()
    commit(holder, do.Accept([message("w/old")]))
    with holder.transaction():
        holder.sessions.lock(["w/old", "w/new"])
        accepts = [do.Accept([message(key)]) for key in ("w/old", "w/new", "w/free")]
        transaction = commit(other, *accepts, claim=9)
    assert [outcome is DEFERRED for outcome in transaction.outcomes] == [True, True, False]
    assert [grant.session.key for grant in transaction.grants] == ["w/free"]


@pytest.mark.parametrize("names_it_by", ["id", "idempotency key"])
def test_a_session_that_comes_free_during_a_commit_is_claimed_as_its_holder_left_it(
    reopen, names_it_by, monkeypatch
):
    holder, other = reopen(), reopen()
    [grant] = commit(holder, do.Accept([message("w/a", idempotency="k")]), claim=1).grants
    claim, run = do.Claim("w/a", grant.session.claim), grant.work.run.id
    deferred = {
        "id": do.Release(do.Claim("w/a", 0), run),
        "idempotency key": do.Accept([message("w/a", idempotency="k")]),
    }[names_it_by]
    lock_claimable = other.sessions.lock_claimable
    with contextlib.ExitStack() as held:
        held.enter_context(holder.transaction())
        progress = do.Progress(claim, run, 0, "token", 1, b"0", 1.0, 1.0)
        commit(holder, progress, do.Release(claim, run))
        monkeypatch.setattr(
            other.sessions, "lock_claimable", lambda *args: held.close() or lock_claimable(*args)
        )
        transaction = commit(other, deferred, node="b", claim=1)
    assert transaction.outcomes == [DEFERRED]
    # With no first id, the next attempt would log its events again.
    assert [grant.work.run.first_id for grant in transaction.grants] == [0]


def test_hints_reach_the_other_nodes_on_commit_and_long_ones_become_vague(store):
    heard = queue.SimpleQueue()
    store.nodes.announce("me", "me", "", "", 0, 3600)
    store.listen("me", heard.put)
    assert heard.get(timeout=30).keys is None
    with pytest.raises(ValueError), store.transaction():
        store.hint("other", Hint(["w/rolled back"], []))
        store.select(sql("SELECT 1"))
        raise ValueError
    store.hint("me", Hint(["w/my own"], []))
    store.hint("other", Hint(["w/é"], ["w"]))
    store.hint("other", Hint(["w/" + "é" * 200] * 20, ["w"]))
    assert [heard.get(timeout=30) for _ in range(2)] == [(["w/é"], ["w"]), (None, [])]


def test_another_role_can_neither_guess_nor_see_the_channel_of_hints(postgres, either_store, store):
    role, heard = f"role_{uuid.uuid4().hex}", queue.SimpleQueue()
    postgres.execute(f"CREATE ROLE {role} LOGIN IN ROLE pg_monitor")
    with psycopg.connect(postgres.url.replace("tester", role), autocommit=True) as other:
        other.execute(f"LISTEN {either_store['schema']}")
        store.nodes.announce("me", "me", "", "", 0, 3600)
        store.listen("me", heard.put)
        heard.get(timeout=30)
        store.hint("other", Hint(["w/private"], []))
        assert heard.get(timeout=30).keys == ["w/private"]
        statements = str(other.execute("SELECT query FROM pg_stat_activity").fetchall())
        assert "pg_notify" in statements
        assert store._channel not in statements
        assert not list(other.notifies(timeout=0.2))
    with contextlib.closing(open_store(postgres.settings())) as another_service:
        assert another_service._channel != store._channel


def test_a_role_that_could_not_listen_is_refused_at_the_start(postgres):
    url, role = postgres.new_database(""), f"role_{uuid.uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as owner:
        owner.execute(f"""CREATE ROLE {role} LOGIN; CREATE SCHEMA s AUTHORIZATION {role};
            REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC""")
    with pytest.raises(StartError, match="plpgsql"):
        open_store({"store": url.replace("tester", role), "schema": "s"})


def test_the_longest_names_fit_in_an_index_entry(store):
    """It may take a third of a page. The characters are random, so that it can't be compressed."""
    draw = random.Random(0).choices
    worker = "".join(draw(string.ascii_letters, k=100))
    session = "".join(map(chr, draw(range(0x10000, 0x110000), k=500)))
    header = bytes(draw(range(0xC0, 0x100), k=255)).decode("latin-1")
    commit(store, do.Accept([message("w/a")]))
    [run] = store.runs.page(["w/a"], 0, 1)
    run.id, run.key, run.idempotency = new_id(), f"{worker}/{session}", header
    store.runs.add([(run, b"null")])
    assert store.runs.with_idempotency([(run.key, header)]) == {(run.key, header): run}


def test_a_write_that_is_too_large_for_one_statement_takes_several(store, monkeypatch):
    sizes, send = [], Connection.send

    def measured(connection, sql, parameters, size):
        sizes.append(size)
        send(connection, sql, parameters, size)

    monkeypatch.setattr("supervisord_lite.supervisor.store.postgres._LARGEST_WRITE", 250)
    monkeypatch.setattr(Connection, "send", measured)
    states = {f"w/{number}": bytes(size) for number, size in enumerate([100, 100, 300, 100, 100])}
    with store.transaction():
        store.sessions.save_states(states)
    assert sizes == [200, 300, 200]
    assert store.sessions.states(states) == states


def a_stream(store, cache):
    """Returns a function that logs its next event."""
    [grant] = commit(store, do.Accept([message("w/a")]), claim=1, cache=cache).grants
    claim, positions = do.Claim("w/a", grant.session.claim), itertools.count()
    return lambda: do.Progress(claim, grant.work.run.id, next(positions), "token", 1, b"0", 1.0)


@pytest.mark.parametrize(("is_cached", "round_trips"), [(False, 2), (True, 1)])
def test_the_round_trips_of_a_streams_commit(store, monkeypatch, is_cached, round_trips):
    cache = Cache(0) if is_cached else None
    event, trips, fetch = a_stream(store, cache), [], Connection.fetch
    monkeypatch.setattr(pg_clock.ServerClock, "forecast", lambda _: time.time())
    monkeypatch.setattr(Connection, "fetch", lambda *args: trips.append(1) or fetch(*args))
    commit(store, event(), cache=cache)
    assert len(trips) == round_trips
    assert len(logged(store, "w/a")) == 1


@pytest.mark.parametrize("change", ["session", "lock", "earlier time", "later time"])
def test_a_commit_on_a_wrong_assumption_changes_nothing(either_store, store, monkeypatch, change):
    event = a_stream(store, cache := Cache(0))
    error = {"earlier time": -60, "later time": 60}.get(change, 0)
    monkeypatch.setattr(pg_clock.ServerClock, "forecast", lambda _: time.time() + error)
    with psycopg.connect(either_store["store"]) as other:
        if change == "session":
            commit(store, do.Accept([message("w/a")]), node="b")
        elif change == "lock":
            other.execute(f"SELECT FROM {either_store['schema']}.sessions_v2 FOR UPDATE")
        with pytest.raises(StoreConflict):
            commit(store, first := event(), cache=cache)
    assert logged(store, "w/a") == []
    cache.doubt()
    commit(store, first, cache=cache)
    assert logged(store, "w/a") == [("token", b"0")]


@pytest.mark.parametrize("either_store", ["postgres"], indirect=True)
def test_a_conflict_that_a_read_finds_keeps_the_connections(store, monkeypatch):
    event = a_stream(store, cache := Cache(0))
    monkeypatch.setattr(pg_clock.ServerClock, "forecast", lambda _: time.time())
    commit(store, do.Accept([message("w/a")]), node="b")
    before = store.select(sql("SELECT pg_backend_pid()"))
    with pytest.raises(StoreConflict):
        commit(store, event(), do.Signal("w/a", None, "go", b"1"), cache=cache)
    assert store.select(sql("SELECT pg_backend_pid()")) == before


def test_a_connection_that_the_server_closed_while_idle_costs_no_error(postgres, store):
    [(pid,)] = store.select(sql("SELECT pg_backend_pid()"))
    postgres.execute(f"SELECT pg_terminate_backend({pid})")
    wait_for(lambda: store._connections._idle[-1].hung_up)
    assert store.select(sql("SELECT pg_backend_pid()")) != [(pid,)]


def test_a_commit_whose_reply_is_lost_is_found_by_its_number(distant):
    store, proxy = distant
    with pytest.raises(StoreError), store.transaction():
        store.sessions.save([Session("w/a", "w")])
        store.nodes.number_commit("node", 5)
        proxy.cut_at = b"COMMIT"
    proxy.mend()

    def has_committed():
        with contextlib.suppress(StoreError):
            return [store.nodes.has_committed("node", 5)]

    assert wait_for(has_committed) == [bool(store.sessions.get(["w/a"]))]


@pytest.mark.parametrize("has_committed_before", [False, True])
def test_a_commit_that_was_given_up_on_cannot_arrive_late(store, has_committed_before):
    if has_committed_before:
        store.nodes.number_commit("node", 4)
    assert not store.nodes.has_committed("node", 5)
    with pytest.raises(StoreError), store.transaction():
        store.sessions.save([Session("w/a", "w")])
        store.nodes.number_commit("node", 5)
    assert store.sessions.get(["w/a"]) == []
    store.nodes.number_commit("node", 6)
    assert store.nodes.has_committed("node", 6)


def test_a_node_frees_the_locks_of_a_connection_that_the_network_dropped(distant):
    store, proxy = distant
    commit(store, do.Accept([message("w/a")]))
    with pytest.raises(StoreError), store.transaction():
        store.sessions.lock(["w/a"])
        proxy.forget_connections()
    assert wait_for(lambda: store.sessions.lock(["w/a"]))[0].pending == 1


@pytest.fixture
def own_server(postgres):
    """One whose settings a test may change."""
    with contextlib.closing(Postgres(find_binaries())) as server:
        yield server


def test_a_commit_that_awaits_a_standby_is_not_cut_short_by_eviction(own_server):
    settings = own_server.settings()
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    store = PostgresStore(settings["store"], settings["schema"], timeout=30)
    with (
        contextlib.closing(open_store(settings, timeout=0.2)) as other,
        ThreadPoolExecutor(1) as thread,
        contextlib.closing(store),
    ):
        store.nodes.announce("expired", "expired", "w", "w", 0, -1)
        own_server.reconfigure("synchronous_standby_names", "absent")

        def stuck():
            writing = thread.submit(store.sessions.save_states, {"w/a": b""})
            wait_for(lambda: writing.done() or own_server.execute(waiting))
            return not writing.done()

        wait_for(stuck)
        [(pid,)] = other.select(sql("SELECT pg_backend_pid()"))
        other.sessions.abandoned(other.now() + 3600, 1)
        own_server.execute(f"SELECT pg_terminate_backend({pid})")  # signalled after any other
        wait_for(lambda: not own_server.execute(f"SELECT 1 FROM pg_stat_activity WHERE pid={pid}"))
        assert own_server.execute(waiting)


def test_a_commit_whose_wait_for_a_standby_is_cancelled_is_not_acknowledged(own_server, launch):
    node = launch(WORKER, settings=own_server.settings() | {"sync": "disk"})
    own_server.execute("ALTER SYSTEM SET client_min_messages = error")
    own_server.reconfigure("synchronous_standby_names", "absent")
    waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    wait_for(lambda: own_server.execute(f"SELECT 1 {waiting}"))  # to renew its lease
    with ThreadPoolExecutor(1) as thread:
        posting = thread.submit(node.post, "w/s")

        def answered():
            own_server.execute(f"SELECT pg_cancel_backend(pid) {waiting}")
            return posting.done()

        wait_for(answered)
    assert posting.result().status_code == 503
    assert "standby" in posting.result().text
    own_server.reconfigure("synchronous_standby_names", "")
    wait_for(lambda: node.post("w/s").status_code == 202)


@pytest.mark.parametrize("state", ["XX000", "XX001"])
def test_an_error_that_ends_the_connection_leaves_a_commit_in_doubt(store, state):
    """A refusal is known to have changed nothing, so it would be repeated without asking."""
    ending = f"DO $$ BEGIN SET exit_on_error = on; RAISE SQLSTATE '{state}'; END $$"
    with pytest.raises(StoreError) as caught:
        store.write(sql(ending))
    assert type(caught.value) is StoreError


def test_arrays_keep_nulls_and_any_text(store):
    rows = [("w/a", None, None), ('w/"{,}\\ é', b"", "NULL"), ("w/c", b"\0\xff", "")]
    columns = Parameter("key", str), Parameter("data", bytes), Parameter("step", str)
    echo = Statement(t"SELECT {columns[0]}, {columns[1]}, {columns[2]}", *columns)
    for some in rows, rows[:1] * 2, rows[1:2]:
        assert store.select_each(echo, some) == some


def test_a_reload_of_the_server_does_not_turn_fsync_off(own_server):
    settings = own_server.settings()
    with contextlib.closing(PostgresStore(settings["store"], settings["schema"])) as store:
        store.now()
        own_server.reconfigure("synchronous_commit", "off")
        assert store.select(sql("SHOW synchronous_commit")) == [("on",)]


def test_a_connection_in_pipeline_mode_is_refused_by_name(postgres, store):
    refused = pytest.raises(BadRequest, match="pipeline mode")
    with psycopg.connect(postgres.url) as own, own.pipeline(), refused:
        store.adopt(own)


def test_a_node_that_goes_silent_halfway_through_an_exchange_loses_its_locks(distant, either_store):
    silent, proxy = distant
    with contextlib.closing(open_store(either_store, timeout=0.5)) as store:
        commit(store, do.Accept([message("w/a")]))
        silent.nodes.announce("silent", "silent", "w", "w", 0, 0.1)
        with pytest.raises(StoreError), silent.transaction():
            silent.sessions.lock(["w/a"])
            proxy.cut_at = b"halfway"
            silent.sessions.save_states({"w/a": bytes(2**17) + b"halfway" * 2**15})

        def freed():
            store.sessions.abandoned(store.now(), 1)
            return store.sessions.lock(["w/a"])

        assert wait_for(freed)[0].pending == 1


def test_while_the_server_is_silent_only_one_call_waits_for_it(distant):
    store, proxy = distant
    proxy.cut()
    with pytest.raises(StoreError, match="timeout"):
        store.now()
    with ThreadPoolExecutor(2) as threads:
        calls = as_completed(threads.submit(store.now) for _ in range(9))
        assert all("not answering" in str(next(calls).exception()) for _ in range(8))
        proxy.mend()
    assert store.now() > 0
