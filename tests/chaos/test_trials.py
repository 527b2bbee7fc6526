"""Short runs of the harness: the product passes, and each planted bug is caught."""

from functools import partial

import pytest

from chaos.clients import Client, Laggard
from chaos.faults import CLUSTER, ONE_NODE
from chaos.planner import Planner
from chaos.traces import traces
from chaos.trial import PADDED, WITHOUT_PLANS, breaks, run_trial

KILLS, FREEZES = {"kill_worker": 1}, {"freeze_worker": 1}
# With small events only: a large one fills the pipe to a frozen supervisor, and stops its worker.
TAKEOVERS = {
    "cluster": True,
    "weights": {"freeze_supervisor_until_taken_over": 1},
    "crowd": [Client] * 12,
    "large": False,
}


@pytest.fixture
def trial(tmp_path):
    def run(count, cluster=False, **options):
        if "bug" in options:
            options.setdefault("crowd", WITHOUT_PLANS)
        print(report := run_trial(tmp_path, count, seed=1, cluster=cluster, **options))
        return report

    return run


def padded(report):
    return {field for send in report.history.sends for field in send.message} & PADDED


def has_every_sort_of_call(history):
    finished = {trace.call["do"] for trace in traces(history) if trace.has_finished}
    return finished == {"step", "sleep", "wait", "ask", "map"}


def planning(*sorts):
    """Options for traffic that is all plans, with only these sorts of call."""
    return {"crowd": [partial(Planner, sorts=sorts)] * 8, "large": False}


def test_one_node_keeps_the_promises_through_every_kind_of_fault(trial):
    report = trial(100, until=has_every_sort_of_call)
    assert report.faults.keys() == ONE_NODE.keys()
    assert padded(report) == PADDED
    assert has_every_sort_of_call(report.history)
    assert (report.violations, report.grown) == ([], [])


def test_a_cluster_keeps_the_promises_through_every_kind_of_fault(trial):
    report = trial(40, cluster=True, until=has_every_sort_of_call)
    assert report.faults.keys() == CLUSTER.keys()
    assert report.history.lapses
    assert padded(report) == PADDED
    assert has_every_sort_of_call(report.history)
    assert (report.violations, report.grown) == ([], [])


def test_acknowledging_before_the_commit_is_caught(trial):
    rules, weights = {"acknowledged_messages_are_kept"}, {"kill_supervisor": 1, "kill_worker": 1}
    report = trial(10, weights=weights, bug="acknowledge_before_commit", until=breaks(rules))
    assert report.broken >= rules


def test_skipping_the_fence_is_caught(trial):
    rules = {"each_step_is_logged_once"}
    report = trial(4, bug="skip_the_fence", until=breaks(rules), **TAKEOVERS)
    assert report.broken >= rules


def test_workers_that_outstay_their_lease_are_caught(trial):
    rules = {"attempts_never_overlap"}
    report = trial(3, bug="outstay_the_lease", until=breaks(rules), **TAKEOVERS)
    assert report.broken == rules


def test_reconnecting_one_event_off_is_caught(trial):
    rules = {"readers_see_no_gap_and_no_repeat"}
    report = trial(20, weights=KILLS, bug="reconnect_one_off", until=breaks(rules))
    assert report.broken >= rules


def test_a_hole_among_a_feeds_recent_events_is_caught(trial):
    rules, crowd = {"readers_see_no_gap_and_no_repeat"}, [Laggard] * 8
    report = trial(
        60, weights=FREEZES, bug="leave_a_hole_in_a_feed", until=breaks(rules), crowd=crowd
    )
    assert report.broken == rules


def test_resuming_one_event_off_is_caught(trial):
    rules = {"each_step_is_logged_once", "state_changes_apply_once"}
    report = trial(60, weights=KILLS, bug="resume_one_off", until=breaks(rules))
    assert report.broken == rules


def test_executing_a_run_again_for_no_reason_is_caught(trial):
    rules = {"nothing_executes_twice_without_a_fault"}
    report = trial(30, weights=FREEZES, bug="forget_a_result", until=breaks(rules))
    assert report.broken == rules


def test_a_daemon_that_outlives_its_supervisor_is_caught(trial):
    report = trial(2, weights=KILLS, bug="spare_daemons")
    assert report.broken == {"nothing_outlives_its_supervisor"}


def test_a_leak_is_caught(trial):
    report = trial(40, weights=KILLS, bug="leak_a_descriptor")
    assert "descriptors" in report.grown


def test_running_a_finished_step_again_is_caught(trial):
    rules = {"a_step_that_has_returned_never_runs_again", "every_attempt_gets_the_same_result"}
    traffic = planning("step", "retry")
    report = trial(10, weights=KILLS, bug="forget_a_step", until=breaks(rules), **traffic)
    assert report.broken >= rules


def test_a_rewind_that_loses_a_finished_steps_events_is_caught(trial):
    rules, traffic = {"clients_are_left_with_the_events_of_finished_steps"}, planning("overtaken")
    report = trial(10, weights=KILLS, bug="rewind_too_much", until=breaks(rules), **traffic)
    assert report.broken == rules


def test_careless_timers_are_caught(trial):
    rules = {"no_timer_fires_early", "a_timer_that_was_taken_back_never_fires"}
    traffic = planning("delay", "replace", "unsend")
    report = trial(20, weights=FREEZES, bug="keep_timers_badly", until=breaks(rules), **traffic)
    assert report.broken == rules


def test_a_lost_wake_up_is_caught(trial):
    rules, traffic = {"no_wake_up_is_lost"}, planning("ask", "map") | {"draining": 1}
    report = trial(4, weights=FREEZES, bug="lose_a_wake_up", until=breaks(rules), **traffic)
    assert report.broken >= rules
