"""Whatever the cache holds or hands out is what the store holds, whoever else writes."""

import random

import pytest

from harness.stores import commit, letter
from supervisord_lite.runtime.values import EMPTY_STATE
from supervisord_lite.supervisor.sessions import commands as do
from supervisord_lite.supervisor.sessions.cache import Cache
from supervisord_lite.supervisor.store.port import StoreError

KEYS = "w/a", "w/b"
DEPTH = 3


def some_command(dice, store):
    key = dice.choice(KEYS)
    runs = store.runs.page(key, 0, 1000)
    message = dice.choice([b"1", b"2", b"3" * 5000])
    if not runs or dice.random() < 0.3:
        dead = [run.id for run in runs if run.dead and dice.random() < 0.5]
        return do.Accept([letter(key, message, revives=next(iter(dead), None))])
    [session] = store.sessions.get([key])
    run = next((run for run in runs if not run.ended), runs[-1]).id
    claim, state = do.Claim(key, session.claim), dice.randbytes(2)
    save = do.Save(state, dice.randbytes(2), [letter(dice.choice(KEYS), message)], None, 0)
    done = do.Ending("done", result=b"0")
    return dice.choice(
        [
            do.Progress(claim, run, session.position, "token", 1, b"0", 1.0, 1.0, save),
            do.Settle(claim, run, done, 1.0, state=state),
            do.Settle(claim, run, done, 1.0, release=False),
            do.Settle(claim, run, do.Ending("failed", "fail"), 1.0),
            do.Retry(claim, run, 1),
            do.Release(claim, run),
            do.Stop(key, do.CANCELLED, dice.choice(runs).id, gentle=dice.random() < 0.5),
            do.Forget(key),
        ]
    )


def fail(*_):
    raise StoreError("a fault")


@pytest.mark.parametrize("seed", range(3))
def test_grants_and_entries_match_the_store(store, seed, monkeypatch):
    dice = random.Random(seed)
    caches = {node: Cache(0) for node in ("ab" if store.shared else "a")}
    granted = compared = 0
    for _ in range(250):
        node = dice.choice(list(caches))
        commands = [some_command(dice, store) for _ in range(dice.randint(1, 3))]
        options = {"node": node, "claim": dice.randint(0, 2), "depth": DEPTH, "cache": caches[node]}
        with monkeypatch.context() as patch:
            if dice.random() < 0.1:
                patch.setattr(store.sessions, "save", fail)
            try:
                grants = commit(store, *commands, **options).grants
            except StoreError:
                grants = []
        assert len({grant.session.key for grant in grants}) == len(grants)
        for grant in grants:
            key, granted = grant.session.key, granted + 1
            assert grant.work == store.runs.work([grant.session], DEPTH)[: len(grant.work)]
            assert grant.state == store.sessions.states([key]).get(key, EMPTY_STATE)
        for session in store.sessions.get(KEYS):
            entry = caches[node].get(session.key)
            if entry and (entry.session.version == session.version or not store.shared):
                runs, compared = [work.run for work in entry.work.values()], compared + 1
                assert (entry.session, runs) == (session, store.runs.get(list(entry.work)))
                assert not any(run.ended for run in runs)
    assert granted > 20
    assert compared > 100


def test_runs_that_this_node_accepted_are_not_read_back(store, monkeypatch):
    cache = Cache(0)
    commit(store, do.Accept([letter("w/a"), letter("w/a")]), cache=cache)
    monkeypatch.setattr(store.runs, "get", fail)
    monkeypatch.setattr(store.runs, "work", fail)
    [grant] = commit(store, claim=1, cache=cache).grants
    claim, done = do.Claim("w/a", grant.session.claim), do.Ending("done", result=b"0")
    ending = do.Settle(claim, grant.work[0].run.id, done, 1.0)
    [grant] = commit(store, ending, claim=1, cache=cache).grants
    assert [work.run.seq for work in grant.work] == [1]


def test_it_forgets_the_sessions_that_were_used_longest_ago(store):
    cache = Cache(0)
    for number in range(3):
        letters = [letter(f"w/{number}-{n}") for n in range(500)]
        commit(store, do.Accept(letters), cache=cache)
    assert [bool(cache.get(f"w/{number}-0")) for number in range(3)] == [False, True, True]
