"""The cost of a call follows what it returns, and not what is stored."""

import contextlib
import functools
import re

import pytest

from harness import stores
from harness.stores import checkpoint, message, open_store, policy_of, sends, sql
from supervisord_lite.supervisor.core.records import Session, Step
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.sessions.rules.messages import Sends
from supervisord_lite.supervisor.store import schema
from supervisord_lite.supervisor.store.repositories.sessions import Sessions
from supervisord_lite.supervisor.store.sql import Statement

STORED = 20_000


def fill(store, first, last):
    """Idle sessions, as many failed runs, and one session each with as long a log and line."""
    numbers = f"""(WITH RECURSIVE each_number (n) AS (
        SELECT {first} UNION ALL SELECT n + 1 FROM each_number WHERE n < {last}
    ) SELECT n FROM each_number) AS numbers"""
    blob = t"(SELECT value FROM {schema.SECRET})"
    for table, values in {
        schema.SESSIONS: t"""(key, worker, version, first_id, next_id, first_seq, next_seq,
            open_seq, pending, pending_bytes, handled, restarts, state_version, claim, revoked,
            position, runnable_at, sweep_at, used_at)
            SELECT 'w/' || n, 'w', 1, 0, 1, 0, 1, 1, 0, 0, 1, 0, 1, 1, false, 0, 1, 1e9, 1""",
        schema.STATES: t"SELECT 'w/' || n, {blob}",
        schema.RUNS: t"""(id, key, seq, size, idempotency, deadline, times_out_at, status, attempts,
            first_id, last_id, dead, submitted, settled, error, message)
            SELECT 'r' || n, 'w/' || n, 0, 1, 'k', 1, 1, 'failed', 1, 0, 0, true, 1, 1,
                {blob}, {blob}""",
        schema.BATCHES: t"SELECT 'w/long', n, n, 'r1', 'token', 1, 1, {blob}, NULL, NULL",
        schema.CHECKPOINTS: t"(run, tail_from, logged, progress) SELECT 'r' || n, 0, 0, {blob}",
        schema.CRASHES: t"SELECT 'r' || n, {blob}",
        schema.RUN_LOGS: t"SELECT 'r' || n, {blob}",
        schema.PARTS: t"SELECT 'r' || n, 'a', 0, {blob}",
        schema.DELIVERIES: t"(key, size, message) SELECT 'w/popular', 1, {blob}",
        schema.STEPS: t"""(run, name, number, kind, status, turn)
            SELECT 'r1', 's' || n, n, 'step', 'done', n""",
        schema.SIGNALS: t"SELECT 'r' || n, 'go', 1, {blob}",
        schema.ASKS: t"SELECT 'a' || n, 'w/' || n, 'r1', 'w/1', 'wide', n, 'open', NULL",
        schema.NOTICES: t"(key, run, size) SELECT 'w/1', 'a' || n, 0",
        schema.TIMERS: t"""(key, name, target, due_at, size, message)
            SELECT 'w/1', 'k' || n, 'w/2', 9e9, 1, {blob}""",
    }.items():
        store.write(sql(t"INSERT INTO {table} {values} FROM {numbers}"))
    parked = t"""(key, worker, version, first_id, next_id, first_seq, next_seq, open_seq, pending,
        pending_bytes, handled, restarts, state_version, claim, revoked, position, waiting_for)
        SELECT 'v/' || n, 'v', 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 1, false, 0, 'signal:go'"""
    store.write(sql(t"INSERT INTO {schema.SESSIONS} {parked} FROM {numbers}"))


def a_run_with_steps(store, commit, key):
    [grant] = commit(store, do.Accept([message(key)]), claim=1).grants
    claim, run = do.Claim(grant.session.key, grant.session.claim), grant.work.run.id
    later = Sends([("w", "popular", b"1", 0.0, "key", None)])
    step, wait = Step(run, "s", 0, "step", "running"), Step(run, "go", 1, "ask", "waiting")
    commit(store, do.SaveSteps(claim, run, [step], 1.0, True, later, streams=True))
    asks = Sends(asks=[("w", None, b"1")])
    commit(store, do.Await(claim, run, ["go"], 1.0, 1, wait, None, asks))
    commit(store, do.Signal(claim.key, None, "other", b"1"), do.FireTimers(claim.key))
    commit(store, do.Park(claim, run, ["go"], 0, 1.0, 2))
    commit(store, do.Stop(claim.key, None, do.CANCELLED), do.Notify(claim.key))
    store.steps.page("r1", 100, 5, 1000)
    store.steps.unfinished("r1")
    store.steps.get("r1", ["s5"])
    store.steps.note_answered("r1", ["s5"])
    store.steps.note_voided("r1", ["s5"])
    store.steps.remove_some(["r1"], 1)
    store.steps.ending("r1", store.now())
    store.asks.still_open("w/1", ["wide"])
    store.notices.keys(9)
    store.timers.upcoming(store.now(), 9)
    store.timers.named("w/1", ["k5"])
    store.sessions.count_parked("w")
    store.sessions.workers_with_parked()


def a_days_work(store, number):
    commit = functools.partial(stores.commit, policy=policy_of(mailbox=3))
    key = f"w/{number}"
    store.nodes.announce("a", "a", "w", "w", 0, 60)
    messages = [message(key, idempotency="new", timeout=60.0), message(f"{key}-new")]
    for grant in commit(store, do.Accept(messages), claim=9).grants:
        claim, run = do.Claim(grant.session.key, grant.session.claim), grant.work.run.id
        saved = checkpoint(b"\x80", b"\1"), sends("w/popular")
        commit(store, do.Progress(claim, run, 0, "token", 1, b"0", 1.0, 1.0, *saved))
        commit(store, do.Stop(claim.key, None, do.CANCELLED), do.Release(claim, run))
    commit(store, do.Stop("w/popular", None, do.CANCELLED, count=2))
    a_run_with_steps(store, commit, f"{key}-steps")
    commit(store, do.Accept([message(f"{key}-mixed", priority=n) for n in (2, 1)]))
    commit(store, do.Stop(f"{key}-mixed", None, do.CANCELLED, count=2))
    commit(store, do.Discard(key, f"r{number}"))
    commit(store, do.Delete(key))
    commit(store, do.Sweep(key, 1.0))
    store.log.read({"w/long": 100}, 1000)
    store.log.at([("w/long", 5)])
    store.log.oldest(["w/long"], 5)
    store.sessions.abandoned(store.now(), 9)
    store.sessions.backlogs()
    store.sessions.busy("w", 9)
    store.sessions.workers()
    store.sessions.sweepable("w", 1.0, 9)
    store.sessions.parked(store.now(), 9)
    store.deliveries.deliverable("w", 9)
    store.runs.due(store.now(), 9)
    store.runs.page(["w/5"], 0, 9)
    store.runs.messages(["r5"])
    store.runs.logs(["none"])
    store.runs.outcomes(["r5", "r6"], 100)
    store.artifacts.read("r5", "a", 0, 1)
    store.dead_letters.runs("w", 9)
    store.dead_letters.failed_by("w", 0.5, 9)
    store.dead_letters.workers()
    store.lists.sessions("w/5", "w/6", 9)
    store.lists.runs(store.lists.workers(), ["failed", "done", "parked"], 0.0, (9e9, ""), 9)
    store.lists.runs(["w"], ["failed"], 0.0, (1.0, "r5"), 9)
    commit(store, do.Retire(f"w/{number + 1}", 9e9))
    store.dead_letters.count("another")
    store.dead_letters.count("w", 9)
    store.dead_letters.latest("w", (9e9, ""), 9)
    store.dead_letters.latest("w", (1.0, "r5"), 9)
    store.sessions.count_parked("v", 9)
    store.lists.runs_of(Session("w/5", "w"), 9, 9)
    store.log.rewinds("w/long", 100, 109)


def test_sqlite_takes_no_more_steps_with_many_sessions_stored(tmp_path, steps):
    with contextlib.closing(open_store({}, tmp_path)) as store:
        fill(store, 1, STORED)
        steps.clear()
        a_days_work(store, 7)
    assert 0 < len(steps) < 200  # one scan of one table would be over STORED / 100


def test_a_list_of_all_runs_reads_only_the_end_of_a_long_line(tmp_path, steps):
    with contextlib.closing(open_store({}, tmp_path)) as store:
        stores.commit(store, do.Accept([message(f"w/{number}") for number in range(2000)]))
        steps.clear()
        assert len(store.lists.runs(["w"], ["waiting", "parked"], 0.0, (9e9, ""), 9)) == 9
    assert len(steps) < 20


def test_a_claim_reads_only_the_front_of_a_long_line(either_store, tmp_path):
    with contextlib.closing(open_store(either_store, tmp_path)) as store:
        line = [message(f"w/{number}", priority=number % 7) for number in range(500)]
        stores.commit(store, do.Accept(line))
        with store.transaction():
            explain = "EXPLAIN" if either_store else "EXPLAIN QUERY PLAN"
            claim = Sessions._CLAIMABLE
            plan = store.select(Statement(t"{explain} {claim.template}", *claim.parameters), "w", 1)
    assert "sessions_claimable" in str(plan) and not re.search("Sort|TEMP B-TREE", str(plan))


@pytest.mark.parametrize("analyzed", ["never", "when empty", "when nearly empty", "when full"])
def test_postgresql_reads_no_more_rows_with_many_sessions_stored(postgres, analyzed):
    """Plans are cached, so those that were made while the store was small must stay good."""
    settings = postgres.settings()
    tables = (
        "sessions_v2",
        "runs",
        "batches",
        "states",
        "checkpoints",
        "crashes",
        "run_logs",
        "parts",
        "deliveries",
        *("steps", "signals", "asks", "notices", "timers"),
    )
    analyze = "ANALYZE " + ", ".join(f"{settings['schema']}.{table}" for table in tables)
    rows_read = f"""SELECT relname, pg_stat_get_xact_tuples_returned(oid) FROM pg_class
        WHERE relnamespace = to_regnamespace('{settings["schema"]}')"""
    with contextlib.closing(open_store(settings, timeout=60)) as store:
        if analyzed == "when nearly empty":
            fill(store, 1, 2)
        if analyzed.endswith("empty"):
            postgres.execute(analyze)
        with store.transaction():
            a_days_work(store, 3)
            fill(store, 4, STORED)
            if analyzed == "when full":
                store.write(sql(analyze))
            before = dict(store.select(sql(rows_read)))
            a_days_work(store, 7)
            read = {name: count - before[name] for name, count in store.select(sql(rows_read))}
    assert 0 < sum(read.values()) < STORED / 10, str(
        {name: n for name, n in read.items() if n > 100}
    )
