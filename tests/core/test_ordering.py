import graphlib

from hypothesis import given
from hypothesis import strategies as st

from supervisord_lite.supervisor.core.ordering import reachable, start_after

NAMES = list("abcdefg")
acyclic = st.fixed_dictionaries(
    {
        name: st.sets(st.sampled_from(NAMES[:i])) if i else st.just(())
        for i, name in enumerate(NAMES)
    }
)


def test_each_step_of_a_sequence_comes_after_the_one_before():
    after = start_after(dict.fromkeys("abcd", ()), [[["a"], ["b", "c"], ["d"]]])
    assert after == {"a": set(), "b": {"a"}, "c": {"a"}, "d": {"b", "c"}}


def test_a_dependency_wins_over_a_sequence():
    assert start_after({"a": ["b"], "b": []}, [[["a"], ["b"]]]) == {"a": {"b"}, "b": set()}


@given(acyclic, st.lists(st.permutations(NAMES), max_size=3))
def test_sequences_keep_every_dependency_and_make_no_cycle(needs, orders):
    after = start_after(needs, [[[name] for name in order] for order in orders])
    assert all(after[name] >= set(needs[name]) for name in NAMES)
    assert sorted(graphlib.TopologicalSorter(after).static_order()) == NAMES


@given(acyclic, st.lists(st.sampled_from(NAMES)))
def test_everything_is_listed_once_and_after_what_it_leads_to(links, names):
    found = reachable(links, names)
    assert sorted(found) == sorted({*names, *(other for name in found for other in links[name])})
    assert all(set(links[name]) <= set(found[:i]) for i, name in enumerate(found))


def test_a_long_chain_needs_no_recursion():
    links = {str(n): [str(n - 1)] if n else [] for n in range(5000)}
    assert reachable(links, ["4999"]) == list(links)
