"""Steps, on the real attempt loop: what runs again after a crash, and what clients are shown."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from supervisord_lite.runtime import Event, Fail, Retry
from supervisord_lite.runtime.testing import HandlerRaised, run


@pytest.fixture
def calls():
    return Counter()


@pytest.fixture
def counted(calls):
    def function(name):
        calls[name] += 1
        return name.upper()

    return function


def words(prefix, count=3):
    for number in range(count):
        yield f"{prefix}{number}"


async def async_words(prefix, count=3):
    for word in words(prefix, count):
        yield word
        await asyncio.sleep(0)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", "abc")
@pytest.mark.parametrize("point", ["crash_after", "crash_in"])
def test_only_a_step_that_was_not_stored_runs_again(calls, counted, is_async, name, point):
    def plain(ctx, message):
        return [ctx.step(one, counted, one) for one in "abc"]

    async def awaited(ctx, message):
        return [await ctx.step(one, counted, one) for one in "abc"]

    outcome = run(awaited if is_async else plain, **{point: name})
    assert (outcome.result, outcome.attempts, outcome.events) == (["A", "B", "C"], 2, [])
    assert calls == Counter("abc" + name * (point == "crash_in"))
    assert outcome.steps == {"a": "A", "b": "B", "c": "C"}


def test_a_crash_point_that_is_never_reached_is_an_error():
    with pytest.raises(ValueError, match="no step named 'typo'"):
        run(lambda ctx, message: ctx.step("a", int), crash_after="typo")


def test_a_result_is_the_same_with_and_without_a_crash():
    seen = []

    def handler(ctx, message):
        seen.append(ctx.step("a", lambda: {"pair": (1, 2)}))
        yield "after"

    run(handler, crash_after=1)
    assert seen == [{"pair": [1, 2]}] * 2


@pytest.mark.parametrize("function", [words, async_words])
@pytest.mark.parametrize("crash_after", range(9))
def test_clients_have_each_event_once_wherever_the_crash(function, crash_after):
    def handler(ctx, message):
        yield "start"
        first = ctx.step("a", function, "a")
        yield "middle"
        return first + ctx.step("b", function, "b")

    outcome = run(handler, crash_after=crash_after)
    assert outcome.shown == ["start", *words("a"), "middle", *words("b")]
    assert outcome.result == [*words("a"), *words("b")]


@pytest.mark.parametrize("crash_after", range(1, 14))
def test_concurrent_steps_that_stream_keep_their_own_events(crash_after):
    async def handler(ctx, message):
        sizes = {"a": 1, "b": 9, "c": 3}
        await asyncio.gather(*(ctx.step(n, async_words, n, size) for n, size in sizes.items()))

    shown = run(handler, crash_after=crash_after).shown
    assert sorted(shown, key=lambda word: word[0]) == [*words("a", 1), *words("b", 9), *words("c")]


def test_a_step_that_resumes_is_not_rewound():
    def speak(ctx):
        yield from list(words("w", 5))[len(ctx.resume()) :]

    outcome = run(lambda ctx, message: ctx.step("speak", speak, ctx), crash_after=2)
    assert outcome.data == outcome.result == list(words("w", 5))


@pytest.mark.parametrize("crash_after", [None, 1, 2])
def test_a_step_that_resumes_and_emits_has_one_result_with_or_without_a_crash(crash_after):
    def speak(ctx):
        if not ctx.resume("status"):
            ctx.emit(Event("thinking", "status"))
        yield from "abc"[len(ctx.resume()) :]

    outcome = run(lambda ctx, message: ctx.step("speak", speak, ctx), crash_after=crash_after)
    assert outcome.result == ["thinking", "a", "b", "c"]


def test_a_generator_may_return_its_result_and_name_its_events():
    def speak():
        yield Event(1, name="progress")
        return "whole"

    outcome = run(lambda ctx, message: ctx.step("speak", speak))
    assert (outcome.result, outcome.events) == ("whole", [Event(1, "progress")])


def test_what_a_steps_own_thread_emits_belongs_to_the_step():
    def work(ctx):
        for word in "ab":
            thread = threading.Thread(target=ctx.emit, args=[word])
            thread.start()
            thread.join()

    outcome = run(lambda ctx, message: ctx.step("work", work, ctx), crash_in="work")
    assert [event.name for event in outcome.events].count("rewind") == 1
    assert outcome.shown == ["a", "b"]


def test_a_step_that_never_runs_again_is_voided_before_the_end():
    def handler(ctx, message):
        ctx.step("old" if ctx.attempt == 1 else "new", words, f"{ctx.attempt}-")

    assert run(handler, crash_after=2).shown == list(words("2-"))


def test_a_step_that_raised_may_be_called_again_and_its_events_are_voided(calls):
    def flaky():
        calls["flaky"] += 1
        yield calls["flaky"]
        if calls["flaky"] < 3:
            raise ConnectionError

    def handler(ctx, message):
        while True:
            try:
                return ctx.step("flaky", flaky)
            except ConnectionError:
                continue

    outcome = run(handler)
    assert outcome.shown == outcome.result == [3]


def test_a_fail_is_stored_with_its_class_and_raised_again(calls):
    class Declined(Fail):
        def __init__(self, code):
            super().__init__(f"declined with {code}")
            self.code = code

    def pay():
        calls["pay"] += 1
        raise Declined(51)

    def handler(ctx, message):
        try:
            ctx.step("pay", pay)
        except Declined as error:
            yield str(error)
            return error.code

    outcome = run(handler, crash_after=1)
    assert (outcome.data, outcome.result, calls["pay"]) == (["declined with 51"], 51, 1)


def test_another_exception_is_not_stored():
    with pytest.raises(HandlerRaised, match="ZeroDivisionError"):
        run(lambda ctx, message: ctx.step("a", lambda: 1 / 0))


def test_a_steps_sends_commit_with_it_and_those_outside_with_the_run():
    def handler(ctx, message):
        ctx.step("tell", ctx.send, "w", "s", "inside")
        ctx.send("w", "s", "outside")

    for crash in ({"crash_in": "tell"}, {"crash_after": "tell"}):
        assert run(handler, **crash).sends == [("w", "s", "inside"), ("w", "s", "outside")]


def test_a_step_may_call_steps(calls, counted):
    def handler(ctx, message):
        return ctx.step("outer", lambda: [ctx.step(name, counted, name) for name in "ab"])

    assert run(handler, crash_in="outer").result == ["A", "B"]
    assert calls == Counter("ab")


def test_steps_run_side_by_side_in_threads(calls, counted):
    both = threading.Barrier(2, timeout=20)

    def meet(name):
        both.wait()
        return counted(name)

    def plain(ctx, message):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda name: ctx.step(name, meet, name), "ab"))

    async def awaited(ctx, message):
        return await asyncio.gather(*(ctx.step(name, meet, name) for name in "ab"))

    assert run(plain).result == run(awaited).result == ["A", "B"]


def test_a_race_has_the_same_winner_in_every_pass():
    winners = []

    async def handler(ctx, message):
        slow = asyncio.ensure_future(ctx.step("slow", asyncio.sleep, 0.05, "slow"))
        quick = asyncio.ensure_future(ctx.step("quick", asyncio.sleep, 0, "quick"))
        done, _ = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
        winners.append([task.result() for task in done])
        await slow
        await ctx.sleep("nap", 1)

    run(handler)
    assert winners == [["quick"]] * 2


def test_a_loop_with_checkpoints_goes_on_from_its_turn(calls, counted):
    def handler(ctx, message):
        plan = ctx.step("plan", counted, "plan")
        for turn in range(ctx.progress or 0, 3):
            ctx.state.setdefault("all", []).append(ctx.step(f"turn-{turn}", counted, f"t{turn}"))
            ctx.checkpoint(turn + 1)
            ctx.commit()
        return plan

    outcome = run(handler, crash_after="turn-1")
    assert (outcome.result, outcome.state) == ("PLAN", {"all": ["T0", "T1", "T2"]})
    assert set(calls.values()) == {1}


def test_a_step_above_a_loop_that_waits_keeps_its_result_though_progress_was_read(calls, counted):
    def handler(ctx, message):
        first = ctx.progress or 0
        plan = ctx.step("plan", counted, "plan")
        for turn in range(first, 3):
            ctx.sleep(f"nap-{turn}", 1)
            ctx.checkpoint(turn + 1)
        return plan

    assert (run(handler).result, calls["plan"]) == ("PLAN", 1)


def test_a_step_that_was_cut_off_vouches_for_an_earlier_name():
    def handler(ctx, message):
        first = ctx.progress or 0
        ctx.step("plan", int)
        for turn in range(first, 2):
            ctx.step(f"turn-{turn}", int)
            ctx.checkpoint(turn + 1)

    assert run(handler, crash_in="turn-1").status == "done"


def test_a_forgotten_await_is_not_an_approval():
    async def handler(ctx, message):
        return "paid" if ctx.wait("approval") else "refused"

    outcome = run(handler)
    assert (outcome.status, outcome.reason) == ("failed", "not_awaited")


def test_a_step_that_is_given_a_result_in_place_of_a_function_says_so():
    with pytest.raises(HandlerRaised, match=r"got a str; write ctx.step\('a', f, x\)"):
        run(lambda ctx, message: ctx.step("a", str(1)))


def twice(ctx, message):
    ctx.step("a", int)
    ctx.step("a", int)


def approval_in_a_loop(ctx, message):
    for turn in range(ctx.progress or 0, 2):
        ctx.wait("approval")
        ctx.checkpoint(turn + 1)
        ctx.sleep(f"nap-{turn}", 1)


def after_a_wake(ctx, message):
    if not ctx.progress:
        ctx.wait("approval")
        ctx.checkpoint(1)
    ctx.sleep("nap", 1)
    ctx.wait("approval")


def swallows_it(ctx, message):
    try:
        twice(ctx, message)
    except Exception:
        return "fine"


def changes_state(ctx, message):
    notes = ctx.state.setdefault("notes", [])
    ctx.step("note", notes.append, 1)


@pytest.mark.parametrize(
    ("handler", "reason", "words"),
    [
        (twice, "duplicate_step", "'a'"),
        (approval_in_a_loop, "duplicate_step", "'approval'"),
        (after_a_wake, "duplicate_step", "'approval'"),
        (swallows_it, "duplicate_step", "'a'"),
        (changes_state, "unsaved_state", "'note'"),
        (lambda ctx, _: ctx.step("s", lambda: ctx.state.update(a=1)), "unsaved_state", "'s'"),
        (lambda ctx, _: ctx.step("s", ctx.checkpoint), "inside_step", "a checkpoint"),
        (lambda ctx, _: ctx.step("s", ctx.sleep, "nap", 1), "inside_step", "'nap'"),
        (lambda ctx, _: ctx.step("s", ctx.wait, "go"), "inside_step", "'go'"),
        (lambda ctx, _: ctx.step("s", ctx.ask, "q", "w", 1), "inside_step", "'q'"),
        (lambda ctx, _: ctx.step("s", object), "unstorable", "the step 's'"),
        (lambda ctx, _: ctx.step("", int), "unstorable", "step name"),
        (lambda ctx, _: ctx.step("s", lambda: "x" * 2**26), "too_large", "limits.step_result"),
    ],
)
def test_a_broken_rule_fails_the_run_and_is_named(handler, reason, words):
    outcome = run(handler, signals={"approval": True})
    assert (outcome.status, outcome.reason) == ("failed", reason)
    assert words in outcome.message


def test_a_step_may_read_the_state():
    outcome = run(lambda ctx, _: ctx.step("read", lambda: ctx.state["n"]), state={"n": 1})
    assert outcome.result == 1


def test_retry_is_another_attempt_after_that_long_and_lets_other_steps_finish(calls):
    async def limited(ctx):
        if ctx.attempt < 3:
            raise Retry(after="20s")

    async def slow():
        await asyncio.sleep(0.02)
        calls["slow"] += 1

    async def handler(ctx, message):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("slow", slow))
            group.create_task(ctx.step("limited", limited, ctx))

    outcome = run(handler)
    assert (outcome.status, outcome.attempts, outcome.seconds, calls["slow"]) == ("done", 3, 40, 1)


def test_a_step_in_finally_still_runs_after_a_cancel(calls, counted):
    def handler(ctx, message):
        try:
            ctx.step("book", counted, "book")
            ctx.step("pay", counted, "pay")
        finally:
            ctx.step("undo", counted, "undo")

    assert run(handler, cancel_after="book").status == "cancelled"
    assert calls == {"book": 1, "undo": 1}
