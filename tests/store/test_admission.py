"""What is let into a mailbox, and when: retries of dead letters, and deliveries."""

import pytest

from harness.stores import commit, message, policy_of, sends
from supervisord_lite.supervisor.config import Limits
from supervisord_lite.supervisor.core.errors import NotFound
from supervisord_lite.supervisor.core.records import Backlog, Delivery, Run
from supervisord_lite.supervisor.sessions.rules import commands as do

KEY = "w/a"
DONE, FAILED = do.Ending("done", result=b"null"), do.Ending("failed", "fail", "no")


def settle(grant, ending=DONE, **fields):
    claim = do.Claim(grant.session.key, grant.session.claim)
    return do.Settle(claim, grant.work.run.id, ending, 1.0, 1.0, **fields)


def accept(store, *messages):
    return commit(store, do.Accept(messages)).outcomes[0]


@pytest.fixture
def dead_letter(store):
    [grant] = commit(store, do.Accept([message(KEY, idempotency="k")]), claim=1).grants
    commit(store, settle(grant, FAILED))
    return grant.work.run.id


def test_two_requests_at_once_retry_a_dead_letter_once(store, dead_letter):
    outcomes = accept(store, *(message(KEY, retry_of=dead_letter) for _ in range(2)))
    assert list(map(type, outcomes)) == [Run, NotFound]


def test_a_retry_leaves_an_idempotency_key_with_the_run_that_reused_it(store, dead_letter):
    commit(store, do.Sweep(KEY, store.now() + 1))
    [newer] = accept(store, message(KEY, b"2", idempotency="k"))
    accept(store, message(KEY, retry_of=dead_letter))
    assert [run.id for run in accept(store, message(KEY, b"2", idempotency="k"))] == [newer.id]


def test_maintenance_is_told_of_deliveries_that_a_callers_message_could_not_move(store):
    policy = policy_of(Limits(waiting_messages=4), mailbox=3)
    [sender] = commit(store, do.Accept([message("w/sender")]), claim=1, policy=policy).grants
    commit(store, settle(sender, sends=sends(*[KEY] * 10)), claim=1, policy=policy)
    commit(store, do.Accept([message("w/other")]), policy=policy)  # the worker is at its limit now

    transaction = commit(store, do.Accept([message(KEY)]), policy=policy)
    assert store.deliveries.deliverable("w", 9) == [KEY]
    assert transaction.deliveries.need_maintenance


@pytest.mark.parametrize(("count", "size", "steps"), [(2500, 1, 3), (5, 2**20, 3)])
def test_a_backlog_of_deliveries_is_deleted_in_steps(store, count, size, steps):
    accept(store, message(KEY))
    with store.transaction():
        store.deliveries.add([(Delivery(KEY, 0, size, 1.0), b"1" * size)] * count)
    assert store.deliveries.backlogs() == {"w": Backlog(count, count * size)}

    done = [commit(store, do.Delete(KEY)).outcomes[0].done for _ in range(steps)]
    assert (done, store.deliveries.backlogs()) == ([False] * (steps - 1) + [True], {})


def test_a_delayed_message_that_is_refused_takes_no_room_from_the_next(store):
    large, small = (message(KEY, body, delay=60) for body in (b"1" * 101, b"1"))
    policy = policy_of(Limits(delivery_bytes=100))
    refused, run = commit(store, do.Accept([large, small]), policy=policy).outcomes[0]
    assert (refused.reason, run.status) == ("too_many_timers", "delayed")
