"""What the port promises, of both adapters."""

import asyncio
import contextlib
import threading
import time

import pytest
from msgspec.structs import replace

from harness.stores import batch
from supervisord_lite.supervisor.core.records import (
    Backlog,
    Checkpoint,
    Crashes,
    Delivery,
    Extent,
    Part,
    Refusal,
    Run,
    Session,
    Work,
)
from supervisord_lite.supervisor.store.port import StoreError

AWKWARD = 'w/a "b" \\ {c,d} %s :key NULL \' é😀'
EVERY_BYTE = bytes(range(256))


@pytest.fixture(params=["alone", "in a transaction"])
def tables(request, store):
    with contextlib.nullcontext() if request.param == "alone" else store.transaction():
        yield store


def run(name, key="w/a", seq=0, **fields):
    return Run(name, key, seq, 4, **fields)


def add(store, *runs):
    store.runs.add([(one, b"null") for one in runs])


def put(store, name):
    store.sessions.save([Session(f"w/{name}", "w")])


def names(store):
    return "".join(session.name for session in store.sessions.get(["w/a", "w/b", "w/c"]))


def test_sessions_and_states_come_back_as_they_were_saved(tables):
    big = Session(
        AWKWARD, "w", next_id=2**62, owner="n", revoked=True, runnable_at=1798908147.000001
    )
    tables.sessions.save([Session("w/a", "w"), Session(AWKWARD, "w")])
    tables.sessions.save([big])
    tables.sessions.save_states({AWKWARD: b"old", "w/a": b""})
    tables.sessions.save_states({AWKWARD: EVERY_BYTE})

    assert tables.sessions.get([AWKWARD, "w/none", "w/a"]) == [big, Session("w/a", "w")]
    assert tables.sessions.states([AWKWARD, "w/a", "w/none"]) == {AWKWARD: EVERY_BYTE, "w/a": b""}


def test_sessions_are_found_by_what_is_to_be_done_with_them(tables):
    tables.nodes.announce("alive", "a", "w", "w", 0, 60)
    tables.nodes.announce("late", "b", "w", "w", 0, -1)
    tables.sessions.save(
        [
            Session("w/second", "w", pending=2, pending_bytes=5, runnable_at=2.0),
            Session("w/first", "w", pending=1, pending_bytes=1, runnable_at=1.0),
            Session("w/parked", "w", pending=1, runnable_at=0.5, waiting_for="backoff"),
            Session("w/idle", "w", sweep_at=5.0),
            Session("x/idle", "x", sweep_at=1.0),
            *(Session(f"v/{n}", "v", pending=1, owner=n) for n in ("alive", "late", "unknown")),
        ]
    )
    sessions = tables.sessions

    assert [s.name for s in sessions.lock_claimable("w", 9)] == ["first", "second"]
    assert [s.name for s in sessions.lock_claimable("w", 1)] == ["first"]
    assert sessions.lock_claimable("v", 9) == []
    assert {s.name for s in sessions.busy("w", 9)} == {"first", "second", "parked"}
    assert [len(sessions.parked(before, 9)) for before in (0.4, 9.0)] == [0, 1]
    assert {s.name for s in sessions.abandoned(tables.now(), 9)} == {"late", "unknown"}
    assert (sessions.count_parked("w"), sessions.workers_with_parked()) == (0, ["w"])
    assert sessions.backlogs() == {"w": Backlog(3, 6), "v": Backlog(3, 0)}
    assert [sessions.sweepable("w", before, 9) for before in (4.0, 5.0)] == [[], ["w/idle"]]
    assert sessions.workers() == ["w", "x"]


def test_locking_gives_thousands_of_new_sessions_at_once(store):
    keys = {f"w/{number}" for number in range(10_000)}
    with store.transaction():
        assert {session.key for session in store.sessions.lock(keys)} == keys


def test_runs_keep_their_order_messages_and_checkpoints(tables):
    first = run("r0", idempotency=AWKWARD, digest=EVERY_BYTE, accepted=9.25, deadline=7.0)
    second, third = run("r1", seq=1, deadline=8.0), run("r2", seq=2, deadline=6.0)
    runs, session, saved = tables.runs, Session("w/a", "w"), Checkpoint("r1", EVERY_BYTE, 3, 4)
    runs.add([(third, b"3"), (first, b"1"), (second, b"2")])
    first = replace(first, status="done", first_id=0, last_id=0, started=5.0, finished=1.0)
    runs.save([first])
    runs.save_checkpoints([replace(saved, tail_from=0)])
    runs.save_checkpoints([saved])
    runs.save_crashes({"r1": (crashes := Crashes(2, 1, (1.5,), traceback="\0é"))})

    assert runs.get(["r0", "none"]) == [first]
    assert runs.with_idempotency([("w/a", AWKWARD)]) == {("w/a", AWKWARD): first}
    assert runs.page(["w/a"], 1, 9) == runs.open([session], 9) == [second, third]
    assert runs.next_work([session]) == [Work(second, b"2", saved, crashes)]
    assert runs.next_work([replace(session, open_seq=2)]) == [Work(third, b"3")]
    assert runs.due(8.0, 9) == [third, second]
    assert (runs.messages(["r2"]), runs.checkpoint("r1")) == ({"r2": b"3"}, saved)
    runs.remove(["r1"])
    assert (runs.page(["w/a"], 0, 9), runs.checkpoint("r1")) == ([first, third], None)
    assert runs.crashes("r1") == Crashes()


def test_the_log_is_read_a_page_at_a_time_from_any_id(tables):
    batches = [batch("w/a", first, 3, b"x" * 10_000) for first in range(0, 15, 3)]
    log, other = tables.log, batch(AWKWARD, 0)
    log.append([*batches, other])
    add(tables, run("r", settled=4.0))

    assert log.read({"w/a": 4, AWKWARD: 0, "w/none": 0}, 15_000) == [*batches[1:3], other]
    assert log.read({"w/a": 0}, 1) == log.at([("w/a", 2), ("w/a", 3)]) == batches[:1]
    assert log.read({"w/a": 15}, 1) == []
    log.trim({"w/a": 5})
    assert log.oldest(["w/a", "w/none"], 1) == [Extent("w/a", 8, 10_000, "r", "token", 4.0, False)]
    assert log.read({"w/a": 0, AWKWARD: 0}, 2**20) == [*batches[2:], other]


def test_an_artifact_loses_its_description_first(tables):
    artifacts = tables.artifacts
    artifacts.add([Part("r", "a", number, bytes([number])) for number in (1, 2, 3, 0)])

    assert artifacts.read("r", "a", 1, 2) == [b"\1", b"\2"]
    assert artifacts.remove_some(["r", "none"], 3) == {"r"}
    assert artifacts.read("r", "a", 0, 9) == [b"\3"]
    assert artifacts.remove_some(["r"], 1) == set()


def test_dead_letters_are_counted_capped_and_purged_by_worker(tables):
    letters = tables.dead_letters
    refusals = [Refusal("w", f"w/{number}", "mailbox_full", 1.0) for number in range(5)]
    failed = {"dead": True, "error": b"{}", "settled": 5.0}
    dead, neighbour = run("dead", seq=1, **failed), run("other", "w-2/a", **failed)
    tables.sessions.save([Session("w/a", "w", first_seq=1), Session("w-2/a", "w-2")])
    add(tables, run("of a deleted session", **failed), dead, neighbour)
    letters.note(refusals[:2], keep=3)
    letters.note(refusals[2:], keep=3)

    assert (letters.runs("w", 9), letters.refusals("w", 9)) == ([dead], refusals[:1:-1])
    assert letters.count("w") == (1, 3, 2)
    assert [len(letters.failed_by("w", before, 9)) for before in (4.0, 5.0)] == [0, 2]
    assert letters.workers() == ["w", "w-2"]
    letters.forget_refusals("w/3")
    assert letters.refusals("w", 9) == [refusals[4], refusals[2]]
    letters.purge_refusals("w")
    assert (letters.count("w"), letters.runs("w-2", 9)) == ((1, 0, 0), [neighbour])


def test_deliveries_keep_their_order_and_are_found_unless_their_mailbox_is_full(tables):
    deliveries = tables.deliveries
    tables.sessions.save([Session("w/full", "w", has_deliveries=True), Session("w/a", "w")])
    keys = ["w/a", "w/full", AWKWARD, "w/a", "w-2/a", "w/a", "wa/a"]
    deliveries.add([(Delivery(key, 0, 1, 1.5), b"%d" % number) for number, key in enumerate(keys)])

    assert deliveries.deliverable("w", 9) == ["w/a", AWKWARD]
    assert deliveries.backlogs() == {"w": Backlog(5, 5), "w-2": Backlog(1, 1), "wa": Backlog(1, 1)}
    first = deliveries.first({"w/a": 2, AWKWARD: 2})
    assert deliveries.messages(first) == [b"0", b"3", b"2"]
    deliveries.remove(first)
    assert deliveries.messages(deliveries.first({"w/a": 9, AWKWARD: 9})) == [b"5"]


def test_a_removed_session_leaves_its_counters_unless_it_was_a_job(tables):
    counters = {"version": 9, "next_id": 7, "next_seq": 3, "claim": 5}
    used = [Session("w/a", "w", **counters), Session("w/job", "w", job=True, **counters)]
    tables.sessions.save(used)
    tables.sessions.save_states({"w/a": b"state"})
    tables.sessions.remove(used)

    empty = Session("w/a", "w", first_id=7, first_seq=3, open_seq=3, **counters)
    assert tables.sessions.get(["w/a", "w/job"]) == [empty]
    assert (tables.sessions.lock(["w/a"]), tables.sessions.states(["w/a"])) == ([empty], {})


def test_a_replaced_node_is_hidden_but_keeps_its_commit_number_for_a_day(store):
    nodes = store.nodes
    for node, name, lease in ("gone", "b", -86_500), ("frozen", "a", -1), ("new", "a", 60):
        with store.transaction():
            nodes.number_commit(node, 7)
        nodes.announce(node, name, "v w", "w", 0.5, lease)

    assert [(n.id, n.workers, n.serving, n.skew) for n in nodes.all()] == [("new", "v w", "w", 0.5)]
    assert [nodes.has_committed(node, 7) for node in ("frozen", "gone")] == [True, False]


def test_a_commit_number_counts_only_if_its_transaction_commits(store):
    with store.transaction():
        store.nodes.number_commit("a", 1)
    with contextlib.suppress(KeyError), store.transaction():
        store.nodes.number_commit("a", 2)
        raise KeyError
    with store.transaction():
        store.nodes.probe()
    assert not store.nodes.has_committed("a", 2)


def test_the_clock_is_in_seconds_since_1970(tables):
    assert tables.now() == pytest.approx(time.time(), abs=30)
    assert tables.instant(time.time() + 500) - tables.now() == pytest.approx(500, abs=30)


def test_what_was_committed_is_there_after_reopening(reopen):
    first = reopen()
    with first.transaction():
        put(first, "a")
    secret = first.secret
    first.close()

    second = reopen()
    assert (names(second), second.secret, len(secret)) == ("a", secret, 32)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("read_back", [False, True])
def test_an_exception_rolls_back(store, error, read_back):
    with pytest.raises(error), store.transaction():
        put(store, "a")
        assert not read_back or names(store) == "a"
        raise error
    put(store, "b")
    assert names(store) == "b"


def test_cancellation_rolls_back(store):
    async def cancelled():
        with store.transaction():
            put(store, "a")
            assert names(store) == "a"
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancelled())
    assert names(store) == ""


def test_a_nested_transaction_rolls_back_alone_or_with_its_parent(store):
    with store.transaction():
        put(store, "a")
        with pytest.raises(ValueError), store.transaction():
            with store.transaction():
                put(store, "b")
            raise ValueError
        with store.transaction():
            put(store, "c")
    assert names(store) == "ac"


def test_a_refused_write_fails_its_transaction_and_no_more(store):
    store.log.append([batch("w/a", 0)])
    with pytest.raises(StoreError), store.transaction():
        put(store, "a")
        store.log.append([batch("w/a", 0)])
    with store.transaction():
        put(store, "b")
        with pytest.raises(StoreError), store.transaction():
            put(store, "c")
            store.log.append([batch("w/a", 0)])
    assert names(store) == "b"


def test_another_task_does_not_see_an_open_transaction(store):
    async def main():
        written = asyncio.Event()

        async def look():
            await written.wait()
            return names(store)

        looking = asyncio.create_task(look())
        with store.transaction():
            put(store, "a")
            written.set()
            return names(store), await looking

    assert asyncio.run(main()) == ("a", "")


def test_another_threads_write_is_not_rolled_back_with_this_transaction(store):
    began = threading.Event()
    other = threading.Thread(target=lambda: began.wait() and put(store, "b"))
    other.start()
    with pytest.raises(ValueError), store.transaction():
        put(store, "a")
        began.set()
        assert "a" in names(store)
        raise ValueError
    other.join()
    assert names(store) == "b"


def test_a_task_that_outlives_its_parents_transaction_writes_on_its_own(store):
    async def later():
        put(store, "b")

    async def main():
        with pytest.raises(ValueError), store.transaction():
            put(store, "a")
            task = asyncio.create_task(later())
            raise ValueError
        await task

    asyncio.run(main())
    assert names(store) == "b"


def test_values_larger_than_any_socket_buffer_go_both_ways_in_one_transaction(store):
    states = {"w/a": EVERY_BYTE * 2**16}
    with store.transaction():
        store.sessions.save_states(states)
        assert store.sessions.states(["w/a"]) == states
