"""The checker on a small made-up history: whole at first, and then damaged in one way at a time."""

import pytest

from chaos.checker import check
from chaos.history import (
    MAILBOX,
    MAX_RESTARTS,
    Event,
    Fault,
    History,
    Pulse,
    Reading,
    Run,
    Send,
    Session,
)
from chaos.inside.actors import fold

NAME = "solo/s"


@pytest.fixture
def history():
    """Run "a" was rewound once, and is done. Run "b" committed a page, and was cancelled."""
    first = {"tag": "a", "kind": "rewind", "steps": 2}
    second = {"tag": "b", "kind": "pages", "steps": 3, "forward": "tally/t"}
    result = fold(0, ["a", ["a", 0, 8], ["a", 1, 9]])
    log = [
        Event(0, "token", ["a", 0, 7]),
        Event(1, "rewind", {"run": "a", "from": 0}),
        Event(2, "token", ["a", 0, 8]),
        Event(3, "token", ["a", 1, 9]),
        Event(4, "done", result),
        Event(5, "page", ["b", 0, 5]),
        Event(6, "cancelled", {"reason": "cancelled"}),
    ]
    runs = [Run("a", first, "done", 2, log[:5]), Run("b", second, "cancelled", 1, log[5:])]
    tallied = Event(0, "done", fold(0, ["b:0"]))
    tally = Run("c", {"tag": "b:0", "kind": "tally"}, "done", 1, [tallied])
    return History(
        sends=[Send(NAME, first, 1, 2, {"a"}, result=result), Send(NAME, second, 3, 4, {"b"})],
        readings=[Reading(NAME, "a", 0, log[:5], finished=True), Reading(NAME, None, 3, log[3:6])],
        cancels_asked={"b"},
        cancels_acknowledged={"b"},
        depths=[(NAME, MAILBOX)],
        pulses=[Pulse(NAME, "a", "a1", 10, "step"), Pulse(NAME, "a", "a2", 11, "end")],
        faults=[Fault("kill_worker", 1, 1)],
        sessions={
            NAME: Session(runs, log, fold(result, ["b", 0, 5])),
            "tally/t": Session([tally], [tallied], tallied.data),
        },
    )


def broken(history):
    return {violation.rule for violation in check(history)}


def end_second_run(history, status, reason):
    session = history.sessions[NAME]
    run = session.runs[1]
    run.status = status
    run.events[-1] = session.log[-1] = Event(6, status, {"reason": reason})
    history.cancels_acknowledged.clear()
    return run


def test_a_whole_history_passes(history):
    assert check(history) == []


def test_an_attempt_that_goes_on_after_the_next_began_is_an_overlap(history):
    history.pulses.append(Pulse(NAME, "a", "a1", 10, "step"))
    assert broken(history) == {"attempts_never_overlap", "nothing_executes_twice_without_a_fault"}


def test_a_second_attempt_needs_a_fault_and_a_process_that_died_of_it(history):
    history.pulses.append(Pulse("solo/other", "x", "x1", 10, "step"))
    assert broken(history) == {"nothing_executes_twice_without_a_fault"}
    history.faults.append(Fault("crash_postgres", 0, 1))
    assert broken(history) == set()
    history.pulses.pop()
    history.faults = [Fault("kill_worker", 2, 2)]
    assert broken(history) == {"nothing_executes_twice_without_a_fault"}


def test_a_lapse_excuses_a_second_attempt_only_if_it_ended_the_first(history):
    history.faults, history.lapses = [], [0]
    assert broken(history) == {"nothing_executes_twice_without_a_fault"}
    history.lapses.append(len(history.pulses))
    assert broken(history) == set()
    history.pulses.append(Pulse("solo/other", "x", "x1", 10, "step"))
    assert broken(history) == {"nothing_executes_twice_without_a_fault"}


def test_a_second_attempt_is_excused_only_if_the_first_began_before_an_upgrade(history):
    history.pulses.append(Pulse("solo/other", "x", "x1", 10, "step"))
    history.faults = [Fault("upgrade", 0, 0)]
    assert broken(history) == {"nothing_executes_twice_without_a_fault"}
    history.faults = [Fault("upgrade", *[len(history.pulses)] * 2)]
    assert broken(history) == set()


def test_a_later_process_with_the_same_pid_is_another_process(history):
    history.pulses.append(Pulse("solo/other", "x", "x1", 10, "step", birth=1))
    assert broken(history) == set()


def test_a_run_that_was_cancelled_with_no_attempt_must_not_have_executed(history):
    history.sessions[NAME].runs[1].attempts = 0
    assert broken(history) == set()
    history.pulses.append(Pulse(NAME, "b", "b1", 11, "step"))
    assert broken(history) == {"a_run_that_was_stopped_before_it_began_never_executes"}


def test_a_send_must_not_overtake_an_earlier_one_of_its_sender(history):
    history.sessions[NAME].runs[0].message["forward"] = "tally/t"
    tally = history.sessions["tally/t"]
    tally.runs.append(Run("d", {"tag": "a:end", "kind": "tally"}, "done"))
    assert "sends_arrive_in_their_senders_order" in broken(history)
    tally.runs.reverse()
    assert "sends_arrive_in_their_senders_order" not in broken(history)


def test_attempts_of_different_sessions_may_interleave(history):
    history.pulses.insert(1, Pulse("solo/other", "x", "x1", 12, "step"))
    history.pulses.append(Pulse("solo/other", "x", "x1", 12, "end"))
    assert broken(history) == set()


def test_a_message_may_not_overtake_one_that_was_acknowledged_before_it_was_sent(history):
    history.sends[0].began, history.sends[0].acknowledged = 5, 6
    assert broken(history) == {"messages_are_queued_in_the_order_acknowledged"}


def test_messages_sent_at_the_same_time_may_be_queued_either_way(history):
    history.sends[0].began, history.sends[0].acknowledged = 3.5, 6
    assert broken(history) == set()


def test_a_run_may_not_stream_before_the_one_ahead_has_ended(history):
    history.sessions[NAME].runs.reverse()
    assert "runs_take_their_turns" in broken(history)


@pytest.mark.parametrize(
    ("acknowledged", "rules"), [(6, {"acknowledged_messages_are_kept"}), (None, set())]
)
def test_a_message_may_be_missing_only_if_it_was_never_acknowledged(history, acknowledged, rules):
    history.sends.append(Send(NAME, {"tag": "z"}, 5, acknowledged))
    assert broken(history) == rules


def test_a_run_may_not_be_done_after_its_cancel_was_acknowledged(history):
    history.cancels_acknowledged.add("a")
    assert broken(history) == {"acknowledged_cancels_hold"}


def test_the_log_may_not_contradict_a_reader(history):
    history.readings[0].events[0] = Event(0, "token", ["a", 0, 1])
    assert broken(history) == {"what_was_shown_is_kept"}


def test_the_log_may_not_contradict_a_caller(history):
    history.sends[0].result += 1
    assert broken(history) == {"what_was_shown_is_kept"}


@pytest.mark.parametrize("reader", [0, 1], ids=["of a run", "of a session"])
@pytest.mark.parametrize("places", [(1, 2), (0, 2), (0, 1, 1, 2)], ids=["late", "gap", "repeat"])
def test_a_reader_must_get_each_id_once(history, reader, places):
    reading = history.readings[reader]
    reading.events, reading.finished = [reading.events[place] for place in places], False
    assert broken(history) == {"readers_see_no_gap_and_no_repeat"}


def test_a_stream_may_not_finish_before_its_last_event(history):
    history.readings[0].events.pop()
    assert broken(history) == {"readers_see_no_gap_and_no_repeat"}


def test_output_may_not_start_again_without_a_rewind(history):
    del history.sessions[NAME].runs[0].events[1]
    assert "each_step_is_logged_once" in broken(history)


@pytest.mark.parametrize("times", [0, 2])
def test_a_checkpointed_change_may_be_neither_lost_nor_doubled(history, times):
    session = history.sessions[NAME]
    session.checksum = history.sends[0].result
    for _ in range(times):
        session.checksum = fold(session.checksum, ["b", 0, 5])
    assert broken(history) == {"state_changes_apply_once"}


def test_one_idempotency_key_may_not_name_two_runs(history):
    history.sends[0].runs.add("another")
    assert broken(history) == {"each_message_is_accepted_once"}


def test_a_refused_message_may_not_run(history):
    history.sends[1].refused = True
    assert broken(history) == {"each_message_is_accepted_once"}


def test_a_committed_send_may_not_be_lost(history):
    del history.sessions["tally/t"]
    assert broken(history) == {"each_message_is_accepted_once"}


def test_a_send_that_was_rolled_back_may_not_arrive(history):
    history.sessions["tally/t"].runs.append(Run("d", {"tag": "b:1", "kind": "tally"}, "waiting"))
    assert "each_message_is_accepted_once" in broken(history)


@pytest.mark.parametrize("endings", [0, 2])
def test_a_run_must_end_exactly_once(history, endings):
    events = history.sessions[NAME].runs[1].events
    events[-1:] = events[-1:] * endings
    assert "each_run_ends_once" in broken(history)


@pytest.mark.parametrize("reason", ["diverged", "deadline", "fail", "worker_failed"])
def test_a_run_may_not_fail_for_no_cause(history, reason):
    end_second_run(history, "failed", reason)
    assert broken(history) == {"each_ending_has_a_cause"}


def test_a_run_may_use_its_budget_up_but_not_on_anothers_poison(history):
    end_second_run(history, "failed", "max_restarts").attempts = MAX_RESTARTS + 1
    assert broken(history) == set()
    history.pulses.append(Pulse(NAME, "b", "b1", 12, "poisoned"))
    assert broken(history) == {"runs_pay_only_for_their_own_crashes"}


def test_a_mailbox_may_not_overflow(history):
    history.depths.append((NAME, MAILBOX + 2))
    assert broken(history) == {"mailboxes_are_bounded"}


def test_survivors_and_surprises_are_violations(history):
    history.survivors.append("sleep")
    history.surprises.append("410")
    assert broken(history) == {"nothing_outlives_its_supervisor", "nothing_unexpected_happens"}
