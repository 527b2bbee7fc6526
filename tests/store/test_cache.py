"""Whatever the cache holds or hands out is what the store holds, whoever else writes."""

import random

import pytest

from harness import wait_for
from harness.stores import checkpoint, commit, message, sends
from supervisord_lite.runtime.values import EMPTY_STATE
from supervisord_lite.supervisor.core.records import Crashes
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.sessions.rules.cache import Cache
from supervisord_lite.supervisor.store.port import StoreError

KEYS = "w/a", "w/b"


def some_command(dice, store):
    key = dice.choice(KEYS)
    runs = store.runs.page([key], 0, 1000)
    body = dice.choice([b"1", b"2", b"3" * 5000])
    if not runs or dice.random() < 0.3:
        dead = [run.id for run in runs if run.dead and dice.random() < 0.5]
        return do.Accept([message(key, body, retry_of=next(iter(dead), None))])
    [session] = store.sessions.get([key])
    run = next((run for run in runs if not run.ended), runs[-1]).id
    claim, state = do.Claim(key, session.claim), dice.randbytes(2)
    saved = checkpoint(state, dice.randbytes(2)), sends(dice.choice(KEYS), body=body)
    done = do.Ending("done", result=b"0")
    return dice.choice(
        [
            do.Progress(claim, run, session.position, "token", 1, b"0", 1.0, 1.0, *saved),
            do.Settle(claim, run, done, 1.0, 1.0, state=state),
            do.Settle(claim, run, done, 1.0, 1.0, release=False),
            do.Settle(claim, run, do.Ending("failed", "fail"), 1.0, 1.0),
            do.Retry(claim, run, do.Crash("it crashed"), Crashes(), False, 1.0),
            do.Release(claim, run),
            do.Stop(key, dice.choice(runs).id, do.CANCELLED, gentle=dice.random() < 0.5),
            do.Delete(key),
            do.Sweep(key, 0.0),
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
        options = {"node": node, "claim": dice.randint(0, 2), "cache": caches[node]}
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
            assert [grant.work] == store.runs.next_work([grant.session])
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
    commit(store, do.Accept([message("w/a"), message("w/a")]), cache=cache)
    monkeypatch.setattr(store.runs, "get", fail)
    monkeypatch.setattr(store.runs, "next_work", fail)
    [grant] = commit(store, claim=1, cache=cache).grants
    claim, done = do.Claim("w/a", grant.session.claim), do.Ending("done", result=b"0")
    ending = do.Settle(claim, grant.work.run.id, done, 1.0, 1.0)
    [grant] = commit(store, ending, claim=1, cache=cache).grants
    assert grant.work.run.seq == 1


def test_it_forgets_the_sessions_that_were_used_longest_ago(store):
    cache = Cache(0)
    for number in range(3):
        messages = [message(f"w/{number}-{n}") for n in range(1500)]
        commit(store, do.Accept(messages), cache=cache)
    assert [bool(cache.get(f"w/{number}-0")) for number in range(3)] == [False, True, True]


def test_a_delayed_run_that_falls_due_as_a_run_ends_skips_no_message(store):
    """The cache still has it at the place that it took when it was sent."""
    cache = Cache(0)
    sent = [message("w/a"), message("w/a", delay=1e-6), message("w/a")]
    first, delayed, second = (one.run for one in sent)
    [grant] = commit(store, do.Accept(sent), claim=1, cache=cache).grants
    wait_for(lambda: store.timers.upcoming(store.now(), 1))
    order = [first]
    for more in ([do.FireTimers("w/a")], []):
        claim = do.Claim("w/a", grant.session.claim)
        end = do.Settle(claim, order[-1], do.Ending("done", result=b"0"), 1.0, 1.0)
        [grant] = commit(store, *more, end, claim=1, cache=cache).grants
        order.append(grant.work.run.id)
    assert order == [first, second, delayed]
