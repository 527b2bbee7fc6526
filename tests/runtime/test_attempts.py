"""The attempt loop, through runtime.testing.run."""

import asyncio
import collections
import functools
import itertools

import pytest

from supervisord_lite.runtime import Event, Fail
from supervisord_lite.runtime.testing import HandlerRaised, run

TOKENS = ["a", "b", "c", "d"]


def function(ctx, message):
    return message


async def coroutine(ctx, message):
    await asyncio.sleep(0)
    return message


def generator(ctx, message):
    yield from TOKENS
    return message


async def async_generator(ctx, message):
    for token in TOKENS:
        yield token
    ctx.result = message


class Built:
    def __init__(self, tokens=TOKENS):
        self.tokens = tokens

    async def __call__(self, ctx, message):
        for token in self.tokens:
            yield token
        ctx.result = message


def decorated(ctx, message):
    return async_generator(ctx, message)


@pytest.mark.parametrize("handler", [function, coroutine, functools.partial(coroutine)])
def test_a_function_replies(handler):
    outcome = run(handler, {"x": [1, None]})
    assert (outcome.status, outcome.events, outcome.result) == ("done", [], {"x": [1, None]})


@pytest.mark.parametrize("crash_after", [None, 0, 1, 4])
@pytest.mark.parametrize("handler", [generator, async_generator, Built, decorated])
def test_a_replayed_stream_has_each_event_once(handler, crash_after):
    outcome = run(handler, 7, crash_after=crash_after)
    assert (outcome.data, outcome.result) == (TOKENS, 7)
    assert outcome.attempts == (1 if crash_after is None else 2)


def test_a_class_is_built_with_its_options():
    assert run(Built, options={"tokens": ["z"]}).data == ["z"]


def test_it_can_be_called_inside_an_event_loop():
    async def main():
        return run(coroutine, 1).result

    assert asyncio.run(main()) == 1


def test_an_exception_reaches_the_test():
    with pytest.raises(HandlerRaised, match="ZeroDivisionError"):
        run(lambda ctx, message: 1 / 0)


def test_fail_rolls_back_to_the_last_checkpoint():
    def handler(ctx, message):
        ctx.state["kept"] = 1
        ctx.send("other", "s", "kept")
        ctx.checkpoint()
        ctx.state["lost"] = 1
        ctx.send("other", "s", "lost")
        raise Fail("why")

    outcome = run(handler, state={"old": 0})
    assert (outcome.status, outcome.reason, outcome.message) == ("failed", "fail", "why")
    assert outcome.state == {"old": 0, "kept": 1}
    assert outcome.sends == [("other", "s", "kept")]


@pytest.mark.parametrize(
    "second", [["a", "x", "c"], ["a"], [Event("a", "other"), "b"], [1, 2]], ids=str
)
def test_a_replay_that_differs_or_ends_early_diverges(second):
    def handler(ctx, message):
        yield from TOKENS if ctx.attempt == 1 else second

    outcome = run(handler, crash_after=2)
    assert (outcome.reason, outcome.data) == ("diverged", ["a", "b"])
    assert "ctx.resume()" in outcome.message
    assert "ctx.rewind()" in outcome.message


def test_the_order_of_keys_is_not_a_conflict_but_true_for_one_is():
    def handler(ctx, message):
        yield {"a": 1, "b": 2} if ctx.attempt == 1 else message

    assert run(handler, {"b": 2, "a": 1}, crash_after=1).status == "done"
    assert run(handler, {"b": 2, "a": True}, crash_after=1).reason == "diverged"


@pytest.mark.parametrize("crash_after", range(7))
def test_a_checkpoint_is_atomic_with_its_event(crash_after):
    def handler(ctx, message):
        for page in range(ctx.progress or 0, 3):
            yield f"starting {page}"
            ctx.state["pages"] = ctx.state.get("pages", 0) + 1
            ctx.send("index", "all", page)
            yield Event(page, name="page", checkpoint=page + 1)

    crashed, whole = run(handler, crash_after=crash_after), run(handler)
    assert (crashed.events, crashed.state, crashed.sends) == (
        whole.events,
        {"pages": 3},
        whole.sends,
    )


def test_a_checkpoint_in_mid_replay_keeps_the_rest_of_the_tail():
    def handler(ctx, message):
        for i in range(ctx.progress or 0, 4):
            yield Event(i, checkpoint=i + 1 if ctx.attempt > 1 else None)

    assert run(handler, crash_after=3).data == [0, 1, 2, 3]


def test_resume_gives_the_events_of_one_name_and_goes_on_after_all():
    def handler(ctx, message):
        said, tools = ctx.resume(), ctx.resume("tool")
        if ctx.attempt == 1:
            yield from ["a", Event("search", "tool"), "b", "never"]
        yield "c"
        return [said, tools]

    outcome = run(handler, crash_after=3)
    assert outcome.data == ["a", "search", "b", "c"]
    assert outcome.result == [["a", "b"], ["search"]]


def test_rewind_voids_only_what_came_after_the_checkpoint():
    def handler(ctx, message):
        for step in range(ctx.progress or 0, 2):
            ctx.rewind()
            yield f"{step}.first.{ctx.attempt}"
            yield f"{step}.second.{ctx.attempt}"
            ctx.checkpoint(step + 1)

    assert run(handler, crash_after=3).events[2:5] == [
        Event("1.first.1"),
        Event({"run": "test-run", "from": 2}, "rewind"),
        Event("1.first.2"),
    ]
    assert "rewind" not in [event.name for event in run(handler).events]


def big_state():
    return {"n": 0, "history": [{"text": str(i)} for i in range(5000)], "small": {"list": []}}


CHANGES = {
    "a key": lambda ctx, held: ctx.state.update(n=1),
    "through an alias": lambda ctx, held: held.append("x"),
    "a nested list": lambda ctx, held: ctx.state["small"]["list"].append(1),
    "deep in a long list": lambda ctx, held: held[-1].update(text="edited"),
    "a value for an equal one of another type": lambda ctx, held: ctx.state.update(n=False),
    "a list for a tuple": lambda ctx, held: ctx.state["small"].update(list=()),
    "a key's name": lambda ctx, held: held[7].update(title=held[7].pop("text")),
    "the order": lambda ctx, held: held.reverse(),
    "all of it": lambda ctx, held: setattr(ctx, "state", {}),
    "a send": lambda ctx, held: ctx.send("other", "s", 1),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("at", [1, 150])
def test_a_change_between_yields_after_resume_is_unsaved_state(change, at):
    def handler(ctx, message):
        held = ctx.state["history"]
        for i in range(len(ctx.resume()), 200):
            if i == at:
                CHANGES[change](ctx, held)
            yield i

    outcome = run(handler, state=big_state())
    assert (outcome.reason, outcome.data) == ("unsaved_state", list(range(at)))
    assert outcome.state == big_state()


def test_assigning_what_the_state_already_holds_is_no_change_and_is_watched_from_then_on():
    def handler(ctx, message):
        ctx.resume()
        ctx.state["small"]["list"] = []
        yield 0
        ctx.state["small"] = {"list": []}
        yield 1
        ctx.state["small"]["list"].append("lost in a crash")
        yield 2

    outcome = run(handler, state=big_state())
    assert (outcome.reason, outcome.data) == ("unsaved_state", [0, 1])


def test_state_that_is_first_touched_between_yields_is_checked_too():
    def handler(ctx, message):
        ctx.resume()
        yield 0
        ctx.state["n"] = message
        yield 1

    assert run(handler, 1, state={"n": 0}).reason == "unsaved_state"
    assert run(handler, 0, state={"n": 0}).status == "done"


@pytest.mark.parametrize("crash_after", [None, 1, 3])
def test_state_may_change_before_the_first_yield_and_after_the_last(crash_after):
    def handler(ctx, message):
        said = ctx.resume()
        ctx.state["log"] = ["asked"]
        for token in TOKENS[len(said) :]:
            said.append(token)
            yield token
        ctx.state["log"].append("".join(said))

    assert run(handler, crash_after=crash_after).state == {"log": ["asked", "abcd"]}


def test_state_may_change_between_yields_with_a_checkpoint():
    def handler(ctx, message):
        ctx.resume()
        for i in range(ctx.progress or 0, 3):
            ctx.state["n"] = ctx.state.get("n", 0) + 1
            yield Event(i, checkpoint=i + 1)

    assert run(handler, crash_after=2).state == {"n": 3}


def test_a_large_state_is_not_packed_for_each_event(monkeypatch):
    from supervisord_lite.runtime import values

    packed, pack = [], values.pack_state
    monkeypatch.setattr(values, "pack_state", lambda value: packed.append(1) or pack(value))

    def handler(ctx, message):
        ctx.resume()
        for i in range(200):
            yield i + ctx.state["n"]

    assert run(handler, state=big_state()).status == "done"
    assert len(packed) < 20


def test_state_and_progress_have_the_same_types_after_a_crash():
    value = {1: b"\0", "pair": (1, ("a", [2.0])), (1, 2): None}

    def handler(ctx, message):
        if ctx.progress is None:
            ctx.state["value"] = value
            ctx.checkpoint(value)
        yield repr((ctx.state["value"], ctx.progress))

    assert run(handler, crash_after=1).data == [repr((value, value))]
    assert run(handler, crash_after=1).status == "done"


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def cycle():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": [0, {1, 2}]}, "event['a'][1] has type set"),
        ({"a": b"x"}, "event['a'] has type bytes"),
        ([1j], "event[0] has type complex"),
        ({"a": float("nan")}, "event['a'] is the float nan"),
        ({1: "a"}, "event has the int key 1"),
        ("\ud800", "event is a str with a lone surrogate"),
        (object(), "event has type object"),
        (nested(101), "100 levels"),
        (nested(100_000), "100 levels"),
        (cycle(), "100 levels"),
        ("x" * 2**24, "past the limit of 16,777,216"),
        (Event(1, name="done"), "is reserved"),
        (Event(1, name="a\ndata: b"), "printable"),
        (Event(1, checkpoint={"at": {1}}), "progress['at'] has type set"),
    ],
    ids=itertools.count(),
)
def test_an_event_that_cannot_be_stored_fails_the_run_by_name(value, words):
    outcome = run(lambda ctx, message: iter([value]))
    assert (outcome.status, outcome.events) == ("failed", [])
    assert words in outcome.message


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"b": [{1}]}, "ctx.state['a']['b'][0] has type set"),
        (collections.Counter("ab"), "ctx.state['a'] has type Counter"),
        (bytearray(b"x"), "ctx.state['a'] has type bytearray"),
        (2**64, "ctx.state['a'] is an int of more than 64 bits"),
        (nested(100), "100 levels"),
        (cycle(), "100 levels"),
        (b"x" * 2**26, "past the limit of 67,108,864"),
    ],
    ids=itertools.count(),
)
def test_state_that_cannot_be_stored_fails_the_run_by_name(value, words):
    outcome = run(lambda ctx, message: ctx.state.update(a=value))
    assert (outcome.status, outcome.state) == ("failed", {})
    assert words in outcome.message


def test_values_at_the_edge_of_what_is_allowed_pass():
    class Score(float):
        pass

    values = [nested(100), (1, 2), Score(0.5), 2**70, "[" * 200]
    assert run(lambda ctx, message: iter(values)).data == [
        nested(100),
        [1, 2],
        0.5,
        2**70,
        "[" * 200,
    ]


def test_an_artifact_is_logged_once_across_a_crash(tmp_path):
    (tmp_path / "out").write_bytes(content := bytes(range(256)) * 3000)

    def handler(ctx, message):
        ctx.attach(tmp_path / "out", "out.bin")
        yield "after"

    outcome = run(handler, crash_after=1)
    assert [event.name for event in outcome.events] == ["artifact", "token"]
    assert outcome.artifacts == {"out.bin": content}


def test_resume_in_a_loop_needs_a_checkpoint_between_the_steps():
    def handler(ctx, checkpoints):
        for step in range(ctx.progress or 0, 2):
            yield from TOKENS[len(ctx.resume()) :]
            if checkpoints:
                ctx.checkpoint(step + 1)

    assert run(handler, False).reason == "bad_resume"
    assert run(handler, True, crash_after=6).data == TOKENS * 2


def test_a_ctx_that_is_kept_can_commit_nothing_after_its_run():
    kept = []
    run(lambda ctx, message: kept.append(ctx))
    for use in (
        kept[0].checkpoint,
        lambda: kept[0].send("w", "s", 1),
        lambda: kept[0].attach(b"x", "x"),
    ):
        with pytest.raises(RuntimeError, match="has ended"):
            use()


def test_a_fail_is_a_fail_in_a_task_group_and_whatever_its_class_says():
    class Quota(Fail):
        reason = object()

    async def handler(ctx, message):
        async def task():
            raise Quota("x" * 10**6)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(task())

    outcome = run(handler)
    assert (outcome.reason, len(outcome.message)) == ("fail", 10_000)


@pytest.mark.parametrize("call", [lambda work: work, asyncio.run])
def test_a_plain_decorator_may_pass_a_coroutine_on_or_run_it(call):
    wrapper = functools.wraps(coroutine)(lambda *args: call(coroutine(*args)))
    assert run(wrapper, 1).result == 1


def test_files_can_be_attached_from_several_threads():
    async def handler(ctx, message):
        await asyncio.gather(*(asyncio.to_thread(ctx.attach, n.encode() * 10**7, n) for n in "ab"))

    assert run(handler).artifacts == {"a": b"a" * 10**7, "b": b"b" * 10**7}


def test_a_send_needs_a_name_that_a_worker_could_have():
    assert run(lambda ctx, message: ctx.send("w/a", "b", 1)).reason == "unknown_worker"
