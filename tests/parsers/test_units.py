"""Durations, sizes and times: the right value or a refusal that says what to write."""

import contextlib
import itertools
import math
import re
from datetime import UTC, datetime, timedelta, timezone
from fractions import Fraction
from functools import partial

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from harness.damage import examples, no_hang, stretched
from supervisord_lite.runtime.durations import LONGEST, duration, seconds_in
from supervisord_lite.supervisor.config import parsers, timing
from supervisord_lite.supervisor.core.units import moment, moment_or_age, show_duration, size

SECONDS = {"": 1, "ms": Fraction(1, 1000), "s": 1, "m": 60, "h": 3600, "d": 86400}
BYTES = {"": 1, "B": 1, "kb": 10**3, "KiB": 2**10, "MB": 10**6, "mib": 2**20, "GB": 10**9}
NUMBERS = st.from_regex(r"[0-9]{1,15}(\.[0-9]{0,6})?|\.[0-9]{1,6}", fullmatch=True)
SPACES = st.sampled_from(["", "", " ", "\t", "\u00a0"])
NEAR_MISSES = st.text("0123456789.,-+e_ smhdMSkB:TZ\n\0٣²") | st.text()
ZONES = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
MOMENTS = st.datetimes(timezones=ZONES)
age = partial(moment_or_age, now=datetime(2030, 1, 1, tzinfo=UTC))

_sessions = itertools.count()


@given(SPACES, NUMBERS, SPACES, st.sampled_from(list(SECONDS)), SPACES)
def test_a_duration_is_its_number_times_its_unit(before, number, between, unit, after):
    found = duration(before + number + between + unit + after)
    assert found == pytest.approx(Fraction(number) * SECONDS[unit], rel=1e-15)


@given(st.floats(0, 10**14) | st.integers(0, 10**14))
@example(0.00001)
def test_a_number_in_a_file_is_that_many_seconds(number):
    assert duration(number) == number


@given(NUMBERS, SPACES, st.sampled_from(list(BYTES)))
@example("4.1", "", "MB")
def test_a_size_is_its_number_times_its_unit_to_the_byte(number, between, unit):
    if exact := math.floor(Fraction(number) * BYTES[unit]):
        assert size(number + between + unit) == exact
    else:
        with pytest.raises(ValueError, match="at least 1 byte"):
            size(number + between + unit)


@given(MOMENTS, st.sampled_from([str, str.lower]))
def test_a_time_is_read_as_it_was_written(time, case):
    assert moment(case(time.isoformat().replace("+00:00", "Z"))) == time


@given(st.floats(0.01, LONGEST))
def test_a_duration_that_is_shown_can_be_typed_back(seconds):
    assert duration(show_duration(seconds)) == pytest.approx(seconds, rel=0.051)


@pytest.mark.parametrize("parse", [duration, size, moment, age])
@given(text=NEAR_MISSES)
def test_any_text_is_read_or_refused_by_name(parse, text):
    try:
        found = parse(text)
    except ValueError as error:
        assert repr(text) in str(error) or "at least" in str(error)
    else:
        assert found.tzinfo if isinstance(found, datetime) else 0 <= found < math.inf


@given(st.integers() | st.floats() | st.timedeltas() | st.none() | st.binary() | NEAR_MISSES)
@example(10**400)
@example(-(10**400))
def test_any_value_from_a_handler_is_a_duration_within_the_limit_or_is_refused(value):
    try:
        assert 0 <= seconds_in(value) <= LONGEST
    except ValueError as error:
        assert "is not a duration" in str(error) or "100 years" in str(error)


@pytest.mark.parametrize(
    ("parse", "good"),
    [
        (duration, "1.5 s"),
        (size, "1.5MB"),
        (age, "2030-01-31T09:00:00Z"),
        (timing.cron, "*/5 1-3 * * MON"),
        (parsers.listen, "[::1]:80"),
        (parsers.handler, "app.chat:reply"),
    ],
)
@examples(0.3)
@given(data=st.data())
def test_no_long_text_makes_a_parser_hang(parse, good, data):
    text = data.draw(stretched(st.just(good)))
    with no_hang(), contextlib.suppress(ValueError):
        assert parse(text) is not None


@examples(0.5)
@given(
    name=st.sampled_from(["delay", "timeout", "block", "at", "deadline"]),
    value=NEAR_MISSES
    | st.builds("{}{}".format, NUMBERS, st.sampled_from(list(SECONDS)))
    | MOMENTS.map(datetime.isoformat),
)
@example(name="timeout", value="999999999999999d")
@example(name="deadline", value="9999-12-31T23:59:59-23:59")
@example(name="at", value="0001-01-01T00:00:00+23:59")
def test_any_time_in_a_request_makes_a_run_that_can_be_shown_or_is_refused(node, name, value):
    session = f"echo/units-{next(_sessions)}"
    response = node.post(session, "hello", **{name: value})
    if response.status_code == 202:
        assert node.get(f"{session}/runs/{response.json()['run']}")["message"] == "hello"
    else:
        assert response.status_code == 400
        assert re.search(f"^{name}: |100 years", response.json()["error"]["message"])
