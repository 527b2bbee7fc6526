"""The restart policy, on a clock that is only a number."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisord_lite.supervisor.core.lifecycles import PROCESS, step
from supervisord_lite.supervisor.core.restarts import Backoff, Budget, Restart, restarted_with

NO_JITTER = 0.5


def delays(policy, times, budget=None):
    budget = budget or Budget()
    return [budget.charge(policy, now, NO_JITTER) for now in times]


@pytest.mark.parametrize(
    ("when", "after_success", "after_failure"),
    [("on-failure", False, True), ("always", True, True), ("never", False, False)],
)
def test_when_says_which_exits_merit_a_restart(when, after_success, after_failure):
    assert Restart(when=when).should_restart(failed=False) is after_success
    assert Restart(when=when).should_restart(failed=True) is after_failure


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("one_for_one", ["a", "b", "c"]),
        ("one_for_all", ["abc", "abc", "abc"]),
        ("rest_for_one", ["abc", "bc", "c"]),
    ],
)
def test_the_strategy_says_who_restarts_with_each_member(strategy, expected):
    assert ["".join(restarted_with(strategy, list("abc"), one)) for one in "abc"] == expected


def test_by_default_the_first_restart_is_immediate_and_the_sixth_is_refused():
    assert delays(Restart(), range(7)) == [0, 0.5, 1, 2, 4, None, None]


def test_a_budget_of_zero_allows_no_restart():
    assert delays(Restart(max_restarts=0), [0]) == [None]


def test_an_unlimited_streak_levels_off_at_the_maximum():
    policy = Restart(max_restarts=math.inf, backoff=Backoff(factor=1000.0))
    assert delays(policy, range(5000))[2:] == [30] * 4998


def test_time_alone_does_not_end_a_streak():
    assert delays(Restart(max_restarts=2), [0, 1e6, 2e6]) == [0, 0.5, None]


def test_the_end_of_a_streak_restores_the_budget_and_the_immediate_restart():
    policy, budget = Restart(max_restarts=2), Budget()
    delays(policy, [0, 1], budget)
    budget.end_streak()
    assert delays(policy, [2, 3, 4], budget) == [0, 0.5, None]


def test_a_window_forgets_each_restart_as_it_slides_past():
    policy = Restart(max_restarts=2, within=60)
    assert delays(policy, [0, 30, 59.9, 60, 89, 90, 500]) == [0, 0.5, None, 0.5, None, 0.5, 0]


def test_a_window_is_not_kept_full_by_a_clock_that_is_set_back():
    assert delays(Restart(max_restarts=2, within=60), [3600, 3601, 2]) == [0, 0.5, 0]


def test_the_end_of_a_streak_does_not_empty_a_window():
    policy, budget = Restart(max_restarts=2, within=60), Budget()
    delays(policy, [0, 1], budget)
    budget.end_streak()
    assert delays(policy, [2], budget) == [None]


@given(st.lists(st.integers(0, 300)).map(sorted), st.integers(0, 5), st.integers(1, 100))
def test_a_window_refuses_exactly_when_it_is_full(times, most, within):
    policy, budget, granted = Restart(max_restarts=most, within=within), Budget(), []
    for now in times:
        full = sum(earlier > now - within for earlier in granted) >= most
        assert (budget.charge(policy, now, NO_JITTER) is None) == full
        granted += [] if full else [now]


@given(st.integers(1, 10), st.floats(0, 1, exclude_max=True))
def test_jitter_stays_within_its_share_and_under_the_maximum(earlier, chance):
    plain = min(0.5 * 2 ** (earlier - 1), 30)
    assert plain * 0.9 <= Backoff().delay(earlier, chance) <= min(plain * 1.1, 30)


def test_jitter_spreads_the_delay_both_ways():
    assert [Backoff().delay(2, chance) for chance in (0, 1)] == [0.9, 1.1]


def test_an_illegal_step_names_both_states():
    with pytest.raises(RuntimeError, match="from stopping to running"):
        step(PROCESS, "stopping", "running")
