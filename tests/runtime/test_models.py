"""Typed messages and results."""

import enum
import subprocess
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import msgspec
import numpy
import pydantic
import pytest

from harness import ROOT
from supervisord_lite.runtime import Event
from supervisord_lite.runtime.testing import run

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Plain:
    count: int
    at: datetime


class Packed(msgspec.Struct):
    count: int
    at: datetime


class Checked(pydantic.BaseModel):
    count: int
    at: datetime


MODELS = [Plain, Packed, Checked]
AS_JSON = {"count": 1, "at": "2030-01-01T12:00:00Z"}


@pytest.mark.parametrize("model", MODELS)
def test_a_message_is_decoded_by_its_annotation_and_can_be_passed_on(model):
    def handler(ctx, orders: dict[str, list[model]]):
        assert orders == {"a": [model(count=1, at=NOON)]}
        ctx.send("w", "s", orders["a"][0])
        yield orders["a"][0]
        return orders["a"][0]

    outcome = run(handler, {"a": [AS_JSON]})
    assert [outcome.result] == outcome.data == [outcome.sends[0][2]] == [AS_JSON]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("message", [AS_JSON | {"count": "many"}, {"at": AS_JSON["at"]}])
def test_a_message_that_does_not_fit_fails_at_once_and_the_field_is_named(model, message):
    async def handler(ctx, order: model):
        raise AssertionError

    outcome = run(handler, message)
    assert (outcome.reason, outcome.attempts) == ("bad_message", 1)
    assert "count" in outcome.message


def test_an_annotation_with_no_model_is_not_enforced():
    def handler(ctx, message: dict[str, int]):
        return message

    assert run(handler, "text").result == "text"


def test_an_annotation_may_be_a_string_or_name_what_is_not_there():
    def quoted(ctx, message: "Plain"):  # noqa: UP037
        return type(message).__name__

    def for_the_checker(ctx: NotImported, message: NotImported):  # noqa: F821
        return type(message).__name__

    assert (run(quoted, AS_JSON).result, run(for_the_checker, AS_JSON).result) == ("Plain", "dict")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((model, model(count=1, at=NOON)) for model in MODELS),
        (list[Checked] | None, [Checked(count=1, at=NOON)]),
        (tuple[Plain, int], (Plain(1, NOON), 2)),
        (datetime, NOON),
        (uuid.UUID, uuid.UUID(int=1)),
        (Colour, Colour.RED),
        (numpy.float32, numpy.float32(0.5)),
    ],
)
def test_a_steps_result_has_its_type_with_and_without_a_crash(annotation, value):
    seen = []

    def function() -> annotation:
        return value

    def handler(ctx, message):
        seen.append(ctx.step("a", function))
        yield "after"

    run(handler, crash_after=1)
    assert [(type(one), one) for one in seen] == [(type(value), value)] * 2


def test_the_items_of_a_generator_step_have_their_type():
    def orders() -> Iterator[Plain]:
        yield Plain(1, NOON)

    assert run(lambda ctx, _: ctx.step("a", orders) == [Plain(1, NOON)]).result is True


def test_an_event_and_a_name_for_the_type_checker_are_plain_json_in_a_result():
    def speak() -> Iterator[Event]:
        yield Event("x", "status")

    def pair() -> tuple[int, NotImported]:  # noqa: F821
        return 1, {"a": 1}

    outcome = run(lambda ctx, _: repr([ctx.step("a", speak), ctx.step("b", pair)]))
    assert outcome.result == "[['x'], (1, {'a': 1})]"


def test_a_secret_does_not_come_back_as_asterisks():
    class Login(pydantic.BaseModel):
        tokens: list[pydantic.SecretStr]

    def log_in() -> Login:
        return Login(tokens=["abc"])

    outcome = run(lambda ctx, _: ctx.step("a", log_in))
    assert (outcome.reason, "secret" in outcome.message) == ("bad_result", True)


def test_a_result_that_does_not_fit_its_annotation_fails_the_run():
    def lies() -> Plain:
        return {"count": 1}

    outcome = run(lambda ctx, message: ctx.step("a", lies))
    assert outcome.reason == "bad_result"
    assert "`at`" in outcome.message


def test_times_ids_enums_and_arrays_are_written_as_json():
    values = [NOON, uuid.UUID(int=1), Colour.RED, numpy.arange(4).reshape(2, 2), numpy.int8(3)]
    expected = [AS_JSON["at"], str(uuid.UUID(int=1)), "red", [[0, 1], [2, 3]], 3]
    outcome = run(lambda ctx, message: iter([*values, values]))
    assert outcome.data == [*expected, expected]


@pytest.mark.parametrize(
    "value",
    [Plain(float("nan"), NOON), numpy.array([numpy.inf]), Plain(object(), NOON), Decimal(1)],
)
def test_a_typed_value_that_would_change_is_refused(value):
    assert run(lambda ctx, message: value).reason == "unstorable"


TYPED = """
from collections.abc import AsyncIterator, Generator, Iterator
from typing import assert_type
from supervisord_lite.runtime import AsyncContext, Context

def plain(text: str) -> int: return 1
async def awaited(text: str) -> bytes: return b""
def items() -> Iterator[str]: yield ""
async def async_items() -> AsyncIterator[str]: yield ""
def returns() -> Generator[str, None, float]:
    yield ""
    return 1.0

def handler(ctx: Context) -> None:
    assert_type(ctx.step("a", plain, "x"), int)
    assert_type(ctx.step("a", items), list[str])
    assert_type(ctx.step("a", returns), float)
    ctx.step("a", plain, 1)  # type: ignore[call-overload]

async def async_handler(ctx: AsyncContext) -> None:
    assert_type(await ctx.step("a", plain, text="x"), int)
    assert_type(await ctx.step("a", awaited, "x"), bytes)
    assert_type(await ctx.step("a", async_items), list[str])
"""


def test_a_type_checker_knows_a_steps_result(tmp_path):
    (package := tmp_path / "supervisord_lite").mkdir()
    (package / "runtime").symlink_to(ROOT / "runtime")
    (tmp_path / "app.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "app.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout
