"""Short runs of the harness: the product passes, and each planted bug is caught."""

from functools import partial

import pytest

from chaos.clients import Client, Laggard
from chaos.faults import CLUSTER, ONE_NODE
from chaos.planner import Planner
from chaos.traces import traces
from chaos.trial import PADDED, WITHOUT_PLANS, run_trial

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


def finished_calls(report):
    return {trace.call["do"] for trace in traces(report.history) if trace.has_finished}


def planning(*sorts):
    """Options for traffic that is all plans, with only these sorts of call."""
    return {"crowd": [partial(Planner, sorts=sorts)] * 8, "large": False}


def test_one_node_keeps_the_promises_through_every_kind_of_fault(trial):
    report = trial(100)
    assert report.faults.keys() == ONE_NODE.keys()
    assert padded(report) == PADDED
    assert finished_calls(report) == {"step", "sleep", "wait", "ask", "map"}
    assert (report.violations, report.grown) == ([], [])


def test_a_cluster_keeps_the_promises_through_every_kind_of_fault(trial):
    report = trial(40, cluster=True)
    assert report.faults.keys() == CLUSTER.keys()
    assert report.history.lapses
    assert padded(report) == PADDED
    assert finished_calls(report) == {"step", "sleep", "wait", "ask", "map"}
    assert (report.violations, report.grown) == ([], [])


def test_acknowledging_before_the_commit_is_caught(trial):
    report = trial(
        10, weights={"kill_supervisor": 1, "kill_worker": 1}, bug="acknowledge_before_commit"
    )
    assert "acknowledged_messages_are_kept" in report.broken


def test_skipping_the_fence_is_caught(trial):
    report = trial(4, bug="skip_the_fence", **TAKEOVERS)
    assert "each_step_is_logged_once" in report.broken


def test_workers_that_outstay_their_lease_are_caught(trial):
    report = trial(3, bug="outstay_the_lease", **TAKEOVERS)
    assert report.broken == {"attempts_never_overlap"}


def test_reconnecting_one_event_off_is_caught(trial):
    report = trial(20, weights={"kill_worker": 1}, bug="reconnect_one_off")
    assert "readers_see_no_gap_and_no_repeat" in report.broken


def test_a_hole_among_a_feeds_recent_events_is_caught(trial):
    traffic = {"crowd": [Laggard] * 8, "until": lambda history: len(history.readings) >= 150}
    report = trial(60, weights={"freeze_worker": 1}, bug="leave_a_hole_in_a_feed", **traffic)
    assert report.broken == {"readers_see_no_gap_and_no_repeat"}


def test_resuming_one_event_off_is_caught(trial):
    report = trial(60, weights={"kill_worker": 1}, bug="resume_one_off")
    assert report.broken == {"each_step_is_logged_once", "state_changes_apply_once"}


def test_executing_a_run_again_for_no_reason_is_caught(trial):
    report = trial(30, weights={"freeze_worker": 1}, bug="forget_a_result")
    assert report.broken == {"nothing_executes_twice_without_a_fault"}


def test_a_daemon_that_outlives_its_supervisor_is_caught(trial):
    report = trial(2, weights={"kill_worker": 1}, bug="spare_daemons")
    assert report.broken == {"nothing_outlives_its_supervisor"}


def test_a_leak_is_caught(trial):
    report = trial(40, weights={"kill_worker": 1}, bug="leak_a_descriptor")
    assert "descriptors" in report.grown


def test_running_a_finished_step_again_is_caught(trial):
    report = trial(10, weights={"kill_worker": 1}, bug="forget_a_step", **planning("step", "retry"))
    assert report.broken >= {
        "a_step_that_has_returned_never_runs_again",
        "every_attempt_gets_the_same_result",
    }


def test_a_rewind_that_loses_a_finished_steps_events_is_caught(trial):
    report = trial(10, weights={"kill_worker": 1}, bug="rewind_too_much", **planning("overtaken"))
    assert report.broken == {"clients_are_left_with_the_events_of_finished_steps"}


def test_careless_timers_are_caught(trial):
    traffic = planning("delay", "replace", "unsend")
    report = trial(20, weights={"freeze_worker": 1}, bug="keep_timers_badly", **traffic)
    assert report.broken == {"no_timer_fires_early", "a_timer_that_was_taken_back_never_fires"}


def test_a_lost_wake_up_is_caught(trial):
    def has_tried_the_bug(history):
        """No more than there are clients, as each may be left waiting."""
        return sum(send.session.startswith("solo/") for send in history.sends) >= 8

    traffic = planning("ask", "map") | {"until": has_tried_the_bug}
    report = trial(4, weights={"freeze_worker": 1}, bug="lose_a_wake_up", draining=1, **traffic)
    assert "no_wake_up_is_lost" in report.broken
