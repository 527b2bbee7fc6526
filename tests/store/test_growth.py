"""Work that must not grow with what else is stored, counted in rows that the database reads."""

import asyncio
import contextlib
import types

import pytest
from store.test_plans import STORED, fill

from harness.stores import commit, message, open_store, sql
from supervisord_lite.supervisor.core.records import Step
from supervisord_lite.supervisor.sessions import dead_letters
from supervisord_lite.supervisor.sessions.rules import commands as do

MANY = 1000
FEW = 100  # rows, or hundreds of SQLite's steps; reading MANY rows takes more of either


@pytest.fixture
def store(either_store, tmp_path, steps):
    with contextlib.closing(open_store(either_store, tmp_path, timeout=60)) as opened:
        yield opened


@pytest.fixture
def cost(store, either_store, steps):
    """Calls a function, and returns the work that this took and its result."""

    def so_far():
        if not either_store:
            return len(steps)
        query = f"""SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
            WHERE relnamespace = to_regnamespace('{either_store["schema"]}')"""
        return store.select(sql(query))[0][0]

    def measure(function, *args):
        with store.transaction():
            before, result = so_far(), function(*args)
            return so_far() - before, result

    return measure


def claim_all(store, keys):
    grants = commit(store, do.Accept(list(map(message, keys))), claim=len(keys)).grants
    return [(do.Claim(one.session.key, one.session.claim), one.work.run.id) for one in grants]


def begin_wait(claim, run, name, number=0, seconds=None):
    wait = Step(run, name, number, "signal", "waiting")
    return do.Await(claim, run, [name], 1.0, 1, wait, seconds)


def park_all(store, keys):
    claims = claim_all(store, keys)
    commit(store, *(begin_wait(*one, "go") for one in claims))
    commit(store, *(do.Park(*one, ["go"], 0, 1.0, 2) for one in claims))
    return [run for _, run in claims]


def listed(store, status):
    return [run for _, run in store.lists.runs(["w"], [status], 0.0, (9e9, ""), 9)]


def test_a_list_of_parked_runs_does_not_read_the_waiting_ones(store, cost):
    parked = park_all(store, ["w/parked"])
    commit(store, do.Accept([message(f"w/{n}") for n in range(MANY)]))
    work, found = cost(listed, store, "parked")
    assert (found, work < FEW) == (parked, True)


def test_a_list_of_waiting_runs_does_not_read_the_parked_ones(store, cost):
    woken, *_ = park_all(store, [f"w/{n}" for n in range(MANY)])
    [run] = store.runs.get([woken])
    commit(store, do.Signal(run.key, woken, "go", b"1"))
    listed(store, "waiting")  # PostgreSQL passes over the old versions of rows once
    work, found = cost(listed, store, "waiting")
    assert (found, work < FEW) == ([woken], True)


def test_a_signal_does_not_make_a_run_read_its_other_waits(store, cost):
    [(claim, run)] = claim_all(store, ["w/s"])
    names = [f"go-{n}" for n in range(MANY)]
    commit(store, *(begin_wait(claim, run, name, n, 600 + n) for n, name in enumerate(names)))

    def signal_and_look():
        commit(store, do.Signal(claim.key, run, "go-7", b"1"))
        return commit(store, do.Await(claim, run, set(names), 2.0, 2, only_ending=True))

    work, transaction = cost(signal_and_look)
    [records] = transaction.outcomes
    assert [(wait.name, wait.result) for wait in records.steps] == [("go-7", b"1")]
    assert 500 < records.next_due <= 600
    assert work < FEW


def test_a_poller_counts_many_dead_letters_only_now_and_then(store, cost, monkeypatch):
    async def read(function, *args):
        return function(*args)

    def poll():
        return asyncio.run(letters.recent_counts("w"))["failed"]

    clock = types.SimpleNamespace(monotonic=lambda: 1.0)
    monkeypatch.setattr(dead_letters, "time", clock)
    letters = dead_letters.DeadLetters(types.SimpleNamespace(store=store, read=read))
    fill(store, 1, STORED)
    first, count = cost(poll)
    commit(store, do.Discard("w/1", "r1"))
    second, same_count = cost(poll)
    assert (count, same_count) == (STORED, STORED)
    assert second < first / 10
    clock.monotonic = lambda: 60.0
    assert poll() == STORED - 1
