"""Repeated, late, out-of-order and conflicting batches never spoil a log or strand a run."""

import pytest

from harness.stores import checkpoint, commit, logged, message, sends
from supervisord_lite.runtime import wire
from supervisord_lite.supervisor.core.records import Crashes
from supervisord_lite.supervisor.core.suspicion import Cohort
from supervisord_lite.supervisor.sessions.rules import commands as do

KEY = "w/a"
DONE = ("done", b'"ok"')


class Owner:
    """A node that has claimed the session."""

    def __init__(self, store, node, *commands):
        [grant] = commit(store, *commands, node=node, claim=1).grants
        self.claim = do.Claim(KEY, grant.session.claim)
        self.run = grant.work.run.id
        self.checkpoint, self.state = grant.work.checkpoint, grant.state

    def says(self, position, *lines, at=100.0, saved=()):
        data, started = b"\n".join(lines), None if position else at
        return do.Progress(
            self.claim, self.run, position, "token", len(lines), data, at, started, *saved
        )

    def done(self, at=100.0, started=100.0, **fields):
        return do.Settle(
            self.claim, self.run, do.Ending("done", result=b'"ok"'), at, started, **fields
        )


@pytest.fixture
def owner(store):
    return Owner(store, "a", do.Accept([message(KEY)]))


@pytest.fixture(params=["one commit", "a commit each"])
def apply(request, store):
    together = request.param == "one commit"
    return lambda *all: [commit(store, *some) for some in ([all] if together else zip(all))]


def tokens(*lines):
    return [("token", line) for line in lines]


@pytest.mark.parametrize(
    ("position", "lines"),
    [(0, [b"0", b"1"]), (0, [b"8", b"9"]), (1, [b"1", b"2"]), (3, [b"3"])],
    ids=["duplicate", "conflicting", "overlapping", "out of order"],
)
def test_a_batch_out_of_sequence_is_not_logged_and_another_attempt_ends_the_run(
    store, owner, apply, position, lines
):
    apply(
        owner.says(0, b"0", b"1"), owner.says(position, *lines), owner.says(2, b"7"), owner.done()
    )
    assert logged(store, KEY) == tokens(b"0", b"1")

    again = Owner(store, "a")
    apply(again.says(0, b"2"), again.done())
    assert logged(store, KEY) == [*tokens(b"0", b"1", b"2"), DONE]


def test_nothing_from_an_older_claim_has_any_effect(store, owner, apply):
    apply(owner.says(0, b"0"))
    heir = Owner(store, "b", do.Release(owner.claim, ""))
    before = store.sessions.get([KEY]), store.runs.get([owner.run])

    apply(
        owner.says(0, b"9"),
        owner.says(1, b"9", saved=(checkpoint(b"\x81\1\1", b"\1"), sends("w/b"))),
        owner.done(state=b"\x81\1\1"),
        do.Retry(owner.claim, owner.run, do.Crash("it crashed"), Crashes(), False, 100.0),
        do.Release(owner.claim, owner.run),
    )
    assert (store.sessions.get([KEY]), store.runs.get([owner.run])) == before
    assert (store.sessions.states([KEY]), store.runs.page(["w/b"], 0, 1)) == ({}, [])
    apply(heir.says(0, b"1"), heir.done())
    assert logged(store, KEY) == [*tokens(b"0", b"1"), DONE]


def test_a_repeated_ending_ends_the_run_and_sends_its_messages_once(store, owner, apply):
    ending = owner.done(sends=sends("w/b"))
    apply(ending, ending, owner.says(0, b"late"))
    assert logged(store, KEY) == [DONE]
    assert len(store.runs.page(["w/b"], 0, 9)) == 1


def test_batches_that_arrive_after_a_deadline_are_dropped(store, owner, apply):
    apply(
        do.Stop(KEY, owner.run, do.Ending("failed", "deadline")), owner.says(0, b"0"), owner.done()
    )
    assert [name for name, _ in logged(store, KEY)] == ["failed"]
    assert [(s.pending, s.owner) for s in store.sessions.get([KEY])] == [(0, None)]


def test_after_a_restart_a_run_goes_on_from_its_checkpoint_and_a_replay_is_ignored(reopen):
    store = reopen()
    owner = Owner(store, "a", do.Accept([message(KEY)]))
    history = (
        owner.says(0, b"0", saved=[checkpoint(b"\x81\1\1", b"\1")]),
        owner.says(1, b"1"),
    )
    commit(store, *history)
    store.close()

    store = reopen()
    [orphan] = store.sessions.abandoned(store.now(), 9)
    heir = Owner(store, "b", do.Release(do.Claim(KEY, orphan.claim), ""))
    assert (heir.state, heir.checkpoint.progress, heir.checkpoint.tail_from) == (
        b"\x81\1\1",
        b"\1",
        1,
    )
    commit(store, *history, heir.says(0, b"2"), heir.done())
    assert logged(store, KEY) == [*tokens(b"0", b"1", b"2"), DONE]


@pytest.mark.parametrize("accepted", [None, 4e9], ids=["missing", "after the end"])
def test_node_times_are_kept_as_given_and_never_ordered(store, accepted):
    owner = Owner(store, "a", do.Accept([message(KEY, accepted=accepted)]))
    commit(store, owner.says(0, b"0", at=5000.0), owner.done(at=1400.0, started=5000.0))

    [run] = store.runs.get([owner.run])
    assert (run.status, run.accepted, run.started, run.finished) == ("done", accepted, 5000, 1400)
    assert [found.occurred_at for found in store.log.read({KEY: 0}, 2**20)] == [5000, 1400]
    assert run.settled == pytest.approx(store.now(), abs=60)


def test_one_sessions_refusal_leaves_the_rest_of_its_batch_alone(store, owner):
    refused = owner.done(sends=sends("nobody/b"))
    commit(store, do.Accept([message("w/before")]), refused, do.Accept([message("w/after")]))
    assert [name for name, _ in logged(store, KEY)] == ["failed"]
    assert [session.pending for session in store.sessions.get(["w/before", "w/after"])] == [1, 1]


def test_only_the_last_checkpoint_of_a_batch_is_written(store, owner, monkeypatch):
    written, save = [], store.runs.save_checkpoints
    monkeypatch.setattr(
        store.runs, "save_checkpoints", lambda all: save(all) or written.extend(all)
    )
    commit(store, *(owner.says(n, b"0", saved=[checkpoint(None, b"%d" % n)]) for n in range(3)))
    assert [saved.progress for saved in written] == [b"2"]
    assert store.runs.checkpoint(owner.run).tail_from == 3


def test_a_cancel_ends_the_run_though_its_owner_only_lets_go(store, owner, apply):
    apply(do.Stop(KEY, owner.run, do.CANCELLED, gentle=True), do.Release(owner.claim, owner.run))
    assert [name for name, _ in logged(store, KEY)] == ["cancelled"]


def test_a_checkpoint_that_keeps_the_whole_log_as_its_tail_counts_no_bytes_before_it(store):
    [grant] = commit(store, do.Accept([message("w/a")]), claim=1).grants
    claim, run = do.Claim("w/a", grant.session.claim), grant.work.run.id
    draft = wire.Checkpoint(1, None, b"\xc0", [], 0, "token", None)
    commit(store, do.Progress(claim, run, 0, "token", 1, b"123", 1.8e9, None, draft, None, 3))
    assert store.runs.checkpoint(run).logged == 0


@pytest.mark.parametrize("step", [200, -200], ids=["time passes", "the clock is set back"])
def test_a_suspects_wait_for_a_process_of_its_own_outlasts_its_claims(store, monkeypatch, step):
    [first] = commit(store, do.Accept([message("w/a")]), claim=1).grants
    run, crash = first.work.run.id, do.Crash(cohort=Cohort(2, 0))
    claim = do.Claim("w/a", first.session.claim)
    retry = do.Retry(claim=claim, run=run, crash=crash, earlier=Crashes(), got_further=False, at=1)
    [second] = commit(store, retry, claim=1).grants
    commit(store, do.Release(do.Claim("w/a", second.session.claim), run, False))
    later = store.now() + step
    monkeypatch.setattr(store, "now", lambda: later)
    [third] = commit(store, claim=1).grants
    assert second.suspected_for == 0
    assert third.suspected_for >= 100
