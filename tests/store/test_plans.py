"""The cost of a call follows what it returns, and not what is stored."""

import contextlib
import sqlite3

import pytest

from harness.stores import commit, letter, open_store
from supervisord_lite.supervisor.sessions import commands as do

STORED = 20_000


def fill(store, first, last):
    """Idle sessions, each with a run that has ended, and one with as long a log."""
    numbers = f"""(WITH RECURSIVE each_number (n) AS (
        SELECT {first} UNION ALL SELECT n + 1 FROM each_number WHERE n < {last}
    ) SELECT n FROM each_number) AS numbers"""
    blob = "(SELECT value FROM secret)"
    for sql in (
        "sessions SELECT 'w/' || n, 'w', 1, 0, 1, 0, 1, 1, 0, 0, 1, 0, 1, NULL, 1, false, 0, "
        "NULL, 1, 1e9",
        f"states SELECT 'w/' || n, {blob}",
        "runs SELECT 'r' || n, 'w/' || n, 0, 1, 'k', NULL, 1, 1, 1, 'done', 1, 0, 0, 0, false, "
        f"1, 1, 1, 1, {blob}",
        f"batches SELECT 'w/long', n, n, 'r1', 'token', 1, 1, {blob}",
        f"checkpoints SELECT 'r' || n, 0, 0, {blob}",
        f"parts SELECT 'r' || n, 'a', 0, {blob}",
    ):
        store.write(f"INSERT INTO {sql} FROM {numbers}")


def a_days_work(store, number):
    key = f"w/{number}"
    store.nodes.announce("a", "a", "w", "w", 0, 60)
    letters = [letter(key, idempotency="new", timeout=60.0), letter(f"{key}-new")]
    for grant in commit(store, do.Accept(letters), claim=9).grants:
        claim, run = do.Claim(grant.session.key, grant.session.claim), grant.work[0].run.id
        save = do.Save(b"\x80", b"\1", (), None, 0)
        commit(store, do.Progress(claim, run, 0, "token", 1, b"0", 1.0, 1.0, save))
        commit(store, do.Stop(claim.key, do.CANCELLED), do.Release(claim, run))
    commit(store, do.Forget(key))
    commit(store, do.Sweep(key, 1.0))
    store.log.read({"w/long": 100}, 1000)
    store.log.at([("w/long", 5)])
    store.log.oldest(["w/long"], 5)
    store.sessions.abandoned(store.now(), 9)
    store.sessions.backlogs()
    store.sessions.busy("w", 9)
    store.sessions.workers()
    store.sessions.sweepable("w", 1.0, 9)
    store.runs.deadlines(store.now(), 9)
    store.runs.page("w/5", 0, 9)
    store.runs.messages(["r5"])
    store.artifacts.read("r5", "a", 0, 1)
    store.dead_letters.runs("w", 9)
    store.dead_letters.count("w")


def test_sqlite_takes_no_more_steps_with_many_sessions_stored(tmp_path, monkeypatch):
    steps = []

    class Counting(sqlite3.Connection):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.set_progress_handler(lambda: steps.append(1), 100)

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Counting))
    with contextlib.closing(open_store({}, tmp_path)) as store:
        fill(store, 1, STORED)
        steps.clear()
        a_days_work(store, 7)
    assert 0 < len(steps) < 100  # one scan of one table would be over STORED / 100


@pytest.mark.parametrize("analyzed", ["never", "when empty", "when nearly empty", "when full"])
def test_postgresql_reads_no_more_rows_with_many_sessions_stored(postgres, analyzed):
    """Plans are cached, so those that were made while the store was small must stay good."""
    settings = postgres.settings()
    tables = "sessions", "runs", "batches", "states", "checkpoints", "parts"
    analyze = "ANALYZE " + ", ".join(f"{settings['schema']}.{table}" for table in tables)
    rows_read = """SELECT relname, pg_stat_get_xact_tuples_returned(oid) FROM pg_class
        WHERE relnamespace = to_regnamespace('{schema}')"""
    with contextlib.closing(open_store(settings, patience=60)) as store:
        if analyzed == "when nearly empty":
            fill(store, 1, 2)
        if analyzed.endswith("empty"):
            postgres.execute(analyze)
        with store.transaction():
            a_days_work(store, 3)
            fill(store, 4, STORED)
            if analyzed == "when full":
                store.write(analyze)
            before = dict(store.select(rows_read))
            a_days_work(store, 7)
            read = {name: count - before[name] for name, count in store.select(rows_read)}
    assert 0 < sum(read.values()) < 1000, {name: count for name, count in read.items() if count}
