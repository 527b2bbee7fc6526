"""A claimed run's state machine, through any order of the events that can happen to it."""

from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisord_lite.supervisor.sessions.dispatch import claimed_run
from supervisord_lite.supervisor.sessions.dispatch.machine import (
    TRANSITIONS,
    Action,
    Event,
    State,
    step,
)

FROM_OUTSIDE = "cancel", "unwanted", "claim_lost", "lease_lost"
GIVES_UP = "settle", "settle_cancelled", "park", "retry", "release"


class World:
    """What is around a run. It knows only the events and the actions, and never the state."""

    def __init__(self):
        self.state = "loading"
        self.happened, self.done = [], []
        self.is_loading, self.is_queued, self.is_alive, self.has_timer = True, False, False, False

    def possible(self):
        if any(action in GIVES_UP for action in self.done):
            return []
        return [
            *FROM_OUTSIDE,
            *["tail_loaded", "tail_unreadable"] * self.is_loading,
            *["assigned"] * self.is_queued,
            *["finished", "parked", "broke_off"] * self.is_alive,
            *["limit_broken"] * (self.is_alive and "mute" not in self.done),
            *["grace_over"] * self.has_timer,
        ]

    def happen(self, event):
        self.happened.append(event)
        self.is_loading &= not event.startswith("tail")
        self.is_queued &= event != "assigned"
        self.is_alive &= event not in ("finished", "parked", "broke_off")
        self.has_timer &= event != "grace_over"
        self.state, actions = step(self.state, event)
        for action in actions:
            self.do(action)
        self.check(event, actions)

    def do(self, action):
        assert action == "kill" or action not in self.done, "only a kill is ever repeated"
        assert not any(earlier in GIVES_UP for earlier in self.done), "nothing follows the release"
        if action == "start":
            assert not self.any_of(*FROM_OUTSIDE)
        if action in ("sample_stacks", "interrupt", "kill", "mute", "fail"):
            assert self.is_alive
        if action in GIVES_UP:
            assert not self.is_alive, "the session's next run could begin beside this attempt"
        if action in ("settle", "retry"):
            assert not self.any_of("cancel", "claim_lost", "lease_lost", "limit_broken")
        if action == "settle_cancelled":
            assert self.any_of("cancel")
        self.done.append(action)
        self.is_queued |= action == "enqueue"
        self.is_alive |= action == "start"
        self.has_timer |= action == "interrupt"

    def check(self, event, actions):
        assert (self.state == "released") == any(action in GIVES_UP for action in self.done)
        assert self.state == "released" or self.is_loading or self.is_queued or self.is_alive
        if self.is_alive and self.any_of("cancel", "claim_lost", "lease_lost", "limit_broken"):
            assert self.has_timer or "kill" in self.done, "it could go on for ever"
        if self.is_alive and self.any_of("claim_lost", "lease_lost", "limit_broken"):
            assert "mute" in self.done
        if self.is_alive and event == "lease_lost":
            assert "kill" in actions
        if event == "limit_broken":
            assert "fail" in actions

    def any_of(self, *events):
        return any(event in self.happened for event in events)


def after(events):
    world = World()
    for event in events:
        world.happen(event)
    return world


@given(st.data())
def test_the_rules_hold_through_a_long_random_life(data):
    world = after(["tail_loaded", "assigned"][: data.draw(st.integers(0, 2))])
    for _ in range(data.draw(st.integers(0, 50))):
        if not world.possible():
            break
        world.happen(data.draw(st.sampled_from(world.possible())))
    assert world.done.count("start") == world.happened.count("assigned") <= 1


def test_the_rules_hold_for_every_order_of_seven_events_and_those_use_the_whole_table():
    used, lives = set(), [[]]
    for _ in range(7):
        longer = []
        for life in lives:
            world = after(life)
            for event in world.possible():
                used.add((world.state, event))
                longer.append(after([*life, event]).happened)
        lives = longer
    assert used == {(state, event) for state, row in TRANSITIONS.items() for event in row}


def test_an_event_that_cannot_happen_names_both_sides():
    with pytest.raises(RuntimeError, match=r"'finished'.*queued"):
        step("queued", "finished")


def test_the_table_and_the_shell_use_every_name():
    entries = [(event, *entry) for row in TRANSITIONS.values() for event, entry in row.items()]
    assert set(TRANSITIONS) == set(get_args(State))
    assert {event for event, _, _ in entries} == set(get_args(Event))
    actions = {action for _, _, actions in entries for action in actions}
    assert actions == set(get_args(Action)) == set(claimed_run._ACTIONS)
