"""Each step of a sweep is bounded, however many sessions share it."""

import math
import random

from harness.stores import commit, message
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
