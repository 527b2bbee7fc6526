"""What retention removes and keeps. Each step is bounded, however many sessions share it."""

import math
import random

import pytest

from harness import wait_for
from harness.stores import commit, message, policy_of
from supervisord_lite.supervisor.config import Limits
from supervisord_lite.supervisor.core.records import Part
from supervisord_lite.supervisor.sessions.rules import commands as do


def ended(store, key, *bodies):
    """Gives the ids of that many runs, each with its one event."""
    messages = [message(key, body) for body in bodies]
    commit(store, do.Accept(messages))
    [runs] = commit(store, do.Stop(key, None, do.CANCELLED, count=len(messages))).outcomes
    return [run.id for run in runs]


def step(store, before=math.inf):
    keys = store.sessions.sweepable("w", before, 100)
    commit(store, *(do.Sweep(key, before) for key in keys))
    return keys


def test_a_hundred_short_sessions_go_in_one_step(store):
    runs = [run for number in range(100) for run in ended(store, f"w/{number}", b"1", b"2")]
    step(store)
    assert (store.runs.get(runs), step(store)) == ([], [])


def test_large_messages_count_towards_a_step(store):
    runs = [run for number in range(9) for run in ended(store, f"w/{number}", b"1" * 2**20)]
    step(store)
    assert len(store.runs.get(runs)) == 7


def test_a_large_artifact_holds_up_only_its_own_session(store):
    [heavy], [light] = ended(store, "w/a", b"1"), ended(store, "w/b", b"1")
    store.artifacts.add([Part(heavy, "a", number, b"x") for number in range(20)])
    step(store)
    assert [run.id for run in store.runs.get([heavy, light])] == [heavy]
    assert [step(store) for _ in range(3)] == [["w/a"], ["w/a"], []]
    assert (store.runs.get([heavy]), store.artifacts.read(heavy, "a", 0, 20)) == ([], [])


def test_steps_remove_all_that_has_expired_and_nothing_else(store):
    chance, keys = random.Random(1), [f"w/{number}" for number in range(130)]

    def some_runs():
        sizes = {key: chance.choices([1, 10**5], [20, 1], k=chance.randint(1, 9)) for key in keys}
        return [run for key in keys for run in ended(store, key, *(b"1" * n for n in sizes[key]))]

    old, cutoff, new = some_runs(), store.now(), some_runs()
    assert not all(step(store, cutoff) for _ in range(30))
    assert {run.id for run in store.runs.get(old + new)} == set(new)
    assert {extent.run for extent in store.log.oldest(keys, 99)} == set(new)


@pytest.mark.parametrize("together", [True, False], ids=["one commit", "two commits"])
def test_a_session_whose_delayed_run_waits_for_room_is_not_idle(store, together):
    policy = policy_of(Limits(waiting_messages=1))
    [[delayed]] = commit(store, do.Accept([message("w/a", delay=0.001)]), policy=policy).outcomes
    commit(store, do.Accept([message("w/b")]), policy=policy)
    wait_for(lambda: store.timers.due("w/a", store.now(), 1))
    commands = [do.FireTimers("w/a"), do.Retire("w/a", 9e9)]
    for some in [commands] if together else [commands[:1], commands[1:]]:
        commit(store, *some, policy=policy)
    commit(store, do.Stop("w/b", None, do.CANCELLED), policy=policy)
    commit(store, do.Deliver("w/a"), policy=policy)
    assert [grant.work.run.id for grant in commit(store, claim=1).grants] == [delayed.id]


def test_a_deleted_jobs_name_can_be_an_ordinary_sessions_before_it_is_swept(store):
    commit(store, do.Accept([message("w/j", job=True)]))
    commit(store, do.Delete("w/j"))
    commit(store, do.Accept([message("w/j")]))
    assert not store.sessions.get(["w/j"])[0].job
