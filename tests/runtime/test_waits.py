"""Sleeps, signals, asks and delayed sends under `testing.run`, which parks at each wait."""

import asyncio
import contextlib
import itertools
import random
from datetime import timedelta

import pytest

from supervisord_lite.runtime import Fail, Retry, RunFailed
from supervisord_lite.runtime.testing import run


def double(ctx, number):
    if number < 0:
        raise Fail(f"{number} is below zero")
    return number * 2


def test_waking_is_no_attempt_and_code_outside_steps_runs_again():
    passes = []

    def handler(ctx, message):
        passes.append(ctx.attempt)
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        yield "before"
        ctx.sleep("nap", timedelta(hours=4))
        yield ctx.wait("go")

    outcome = run(handler, signals={"go": {"ok": True}})
    assert (outcome.data, outcome.state) == (["before", {"ok": True}], {"count": 1})
    assert (passes, outcome.seconds) == ([1, 1, 1], 4 * 3600)


def test_with_nothing_to_wake_it_a_run_stays_parked():
    outcome = run(lambda ctx, message: ctx.wait("approval"))
    assert (outcome.status, outcome.waiting_for) == ("parked", ["approval"])


def test_a_run_that_never_ends_is_left_parked():
    def sleeps(ctx, message):
        for turn in itertools.count(ctx.progress or 0):
            ctx.sleep(f"nap-{turn}", 60)
            ctx.checkpoint(turn + 1)

    def retries(ctx, message):
        raise Retry(after=60)

    for handler in (sleeps, retries):
        outcome = run(handler, max_wakes=5)
        assert (outcome.status, outcome.seconds) == ("parked", 300)


def test_a_timeout_is_raised_in_every_pass_and_fails_the_run_if_it_is_not_caught():
    def catches(ctx, message):
        try:
            ctx.wait("go", timeout="1m")
        except TimeoutError:
            yield "late"
        ctx.sleep("nap", 1)

    assert run(catches).data == ["late"]
    outcome = run(lambda ctx, message: ctx.wait("go", timeout="1m"))
    assert (outcome.status, outcome.reason, outcome.attempts) == ("failed", "timeout", 1)


def test_parking_runs_finally_and_skips_except_and_nothing_commits_afterwards():
    seen = []

    def handler(ctx, message):
        try:
            ctx.sleep("nap", 1)
        except Exception:
            seen.append("except")
        except BaseException:
            ctx.state["swallowed"] = True
            ctx.emit("swallowed")
            ctx.send("w", "s", "swallowed")
            ctx.checkpoint()
            return "swallowed"
        finally:
            seen.append("finally")
        return "woke"

    outcome = run(handler)
    assert (outcome.result, outcome.state, outcome.events, outcome.sends) == ("woke", {}, [], [])
    assert seen == ["finally"] * 2


def test_a_pending_send_is_delivered_as_the_wait_begins_and_only_then():
    def handler(ctx, message):
        ctx.send("mail", "boss", "please approve")
        ctx.wait("approval")
        ctx.sleep("nap", 1)

    sent = [("mail", "boss", "please approve")]
    assert run(handler).sends == run(handler, signals={"approval": 1}).sends == sent


@pytest.mark.parametrize(
    "act", [lambda ctx, value: ctx.send("w", "s", value), lambda c, v: c.emit(v)]
)
def test_what_varies_outside_steps_is_found_out(act):
    def handler(ctx, message):
        act(ctx, random.random())
        ctx.sleep("nap", 1)

    outcome = run(handler)
    assert outcome.reason == "diverged"
    assert "ctx.step()" in outcome.message


def test_ask_and_map_give_results_in_order():
    async def handler(ctx, message):
        one = await ctx.ask("one", "double", 21)
        return one, await ctx.map("many", "double", range(3)), await ctx.map("none", "double", [])

    assert run(handler, workers={"double": double}).result == [42, [0, 2, 4], []]


def test_a_session_that_is_asked_keeps_its_state():
    def count(ctx, message):
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        return ctx.state["n"]

    def handler(ctx, message):
        return [ctx.ask(f"{n}", "count", None, session) for n, session in enumerate(message)]

    assert run(handler, ["s", "s", None, None], workers={"count": count}).result == [1, 2, 1, 1]


def test_the_failure_of_a_run_that_was_asked_is_raised_or_returned():
    def returns(ctx, message):
        ends = ctx.map("many", "double", [1, -1], return_exceptions=True)
        return [end.message if isinstance(end, RunFailed) else end for end in ends]

    assert run(returns, workers={"double": double}).result == [2, "-1 is below zero"]
    outcome = run(lambda ctx, _: ctx.map("many", "double", [1, -1]), workers={"double": double})
    assert (outcome.status, outcome.reason, outcome.attempts) == ("failed", "fail", 1)
    assert "-1 is below zero" in outcome.message


def test_a_worker_with_no_stand_in_is_named():
    outcome = run(lambda ctx, message: ctx.ask("q", "helper", 1))
    assert outcome.reason == "unknown_worker"
    assert "workers={'helper': handler}" in outcome.message


def test_a_send_that_has_come_due_can_not_be_taken_back():
    def handler(ctx, message):
        ctx.send("w", "s", "remind", delay="1m", key="k")
        ctx.sleep("nap", "1h")
        ctx.unsend("k")

    assert run(handler).delayed_sends == [("w", "s", "remind", 60)]


def test_a_key_replaces_its_earlier_send_and_unsend_takes_it_back():
    def handler(ctx, message):
        ctx.send("w", "s", "first", delay="1h", key="remind")
        ctx.send("w", "s", "second", delay="2h", key="remind")
        ctx.send("w", "s", "never", delay=1, key="other")
        ctx.send("w", "s", "plain", delay=5)
        ctx.unsend("other")

    assert run(handler).delayed_sends == [("w", "s", "second", 7200), ("w", "s", "plain", 5)]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_class_that_is_a_context_manager_is_entered_and_left(is_async):
    seen = []

    class Plain(contextlib.AbstractContextManager):
        def __enter__(self):
            seen.append("in")

        def __exit__(self, *_):
            seen.append("out")

        def __call__(self, ctx, message):
            seen.append("run")

    class Awaited(contextlib.AbstractAsyncContextManager):
        async def __aenter__(self):
            self.loop = asyncio.get_running_loop()
            seen.append("in")

        async def __aexit__(self, *_):
            seen.append("out")

        async def __call__(self, ctx, message):
            seen.append("run" if self.loop is asyncio.get_running_loop() else "another loop")

    run(Awaited if is_async else Plain)
    assert seen == ["in", "run", "out"]
