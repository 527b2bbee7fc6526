"""What a checkpoint in `finally` or `except` commits after a cancel, a crash or a recovery."""

import asyncio

import pytest

from supervisord_lite.runtime.testing import run

TOKENS = ["a", "b", "c", "d"]


def cleans_up(ctx, message):
    try:
        yield from TOKENS
    finally:
        ctx.state["cancelled"] = ctx.cancelled
        ctx.checkpoint()
        ctx.state["lost"] = True


async def cleans_up_async(ctx, message):
    try:
        for token in TOKENS:
            yield token
    finally:
        await asyncio.sleep(0)
        ctx.state["cancelled"] = ctx.cancelled
        ctx.checkpoint()


@pytest.mark.parametrize("handler", [cleans_up, cleans_up_async])
def test_a_cancel_runs_finally_which_may_checkpoint(handler):
    outcome = run(handler, cancel_after=2)
    assert (outcome.status, outcome.data) == ("cancelled", ["a", "b"])
    assert outcome.state == {"cancelled": True}


def test_a_crash_runs_no_finally_that_counts():
    def handler(ctx, message):
        try:
            yield from TOKENS
        finally:
            ctx.state["ends"] = ctx.state.get("ends", 0) + 1
            ctx.checkpoint()

    assert run(handler, crash_after=1).state == {"ends": 1}


def saves_on_the_way_out(ctx, message):
    said = ctx.resume()
    try:
        for token in TOKENS[len(said) :]:
            said.append(token)
            yield token
    finally:
        ctx.state["history"] = [*ctx.state.get("history", []), said]
        ctx.checkpoint()


def test_a_checkpoint_in_finally_counts_on_a_cancel_and_at_the_end():
    assert run(saves_on_the_way_out, cancel_after=1).state == {"history": [["a"]]}
    assert run(saves_on_the_way_out).state == {"history": [TOKENS]}


def cleans_up_twice(ctx, message):
    try:
        try:
            yield from TOKENS
        finally:
            ctx.state["ends"] = ctx.state.get("ends", 0) + 1
            ctx.send("w", "s", "inner")
            ctx.checkpoint()
    finally:
        ctx.send("w", "s", "outer")
        ctx.checkpoint()


def test_checkpoints_in_nested_finally_blocks_count_together_on_a_cancel():
    outcome = run(cleans_up_twice, cancel_after=1)
    assert outcome.state == {"ends": 1}
    assert [sent[-1] for sent in outcome.sends] == ["inner", "outer"]


def test_a_checkpoint_while_an_exception_is_handled_stays_ahead_of_later_events():
    def handler(ctx, message):
        if ctx.progress is None:
            yield "trying"
            try:
                raise ValueError
            except ValueError:
                ctx.state["fell_back"] = ctx.attempt
                ctx.checkpoint()
        yield "fallback"

    outcome = run(handler, crash_after=2)
    assert (outcome.data, outcome.state) == (["trying", "fallback"], {"fell_back": 1})
