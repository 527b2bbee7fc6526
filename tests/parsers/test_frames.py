"""The wire: each kind of frame arrives as it was sent, and stray bytes are refused."""

import typing

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from harness.damage import examples, no_hang
from supervisord_lite.runtime import wire

_PLAIN = {
    int: st.integers(-(2**63), 2**64 - 1),
    float: st.floats(allow_nan=False),
    bytes: st.binary(max_size=40),
    str: st.text(max_size=10),
    bool: st.booleans(),
    type(None): st.none(),
}


def values_of(kind):
    """By its annotation, so that a new frame or field is covered with no change here."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, typing.TypeAliasType):
        return values_of(kind.__value__)
    if origin is typing.Union:
        return st.one_of(*map(values_of, parts))
    if origin is typing.Literal:
        return st.sampled_from(parts)
    if origin is list:
        return st.lists(values_of(*parts), max_size=2)
    if origin is tuple:
        return st.tuples(*map(values_of, parts))
    if kind in _PLAIN:
        return _PLAIN[kind]
    return st.builds(kind, *map(values_of, typing.get_type_hints(kind).values()))


FRAMES = values_of(wire.Frame)


def as_data(frame):
    """A tuple arrives as a list."""
    return type(frame), msgspec.msgpack.encode(frame)


@examples(3)
@given(FRAMES)
def test_every_kind_of_frame_arrives_as_it_was_sent(frame):
    data, decoder = wire.encode(frame), wire.Decoder()
    [byte_by_byte] = (one for byte in data for one in decoder.feed(bytes([byte])))
    assert as_data(byte_by_byte) == as_data(wire.decode(data)) == as_data(frame)


@examples(3)
@given(st.lists(FRAMES, max_size=2), st.binary(min_size=1), st.lists(FRAMES, max_size=2))
@example([], b"\xdd\x7f\xff\xff\xff" * 1000, [])  # lists in lists, each of two billion items
@example([], b"\xdf\x7f\xff\xff\xff", [])
@example([], b"\x91" * 5000, [])
def test_stray_bytes_are_refused_and_never_spoil_the_frames_before_them(before, stray, after):
    stream = b"".join([*map(wire.encode, before), stray, *map(wire.encode, after)])
    found = []
    with no_hang():
        try:
            for frame in wire.Decoder().feed(stream):
                found.append(frame)
        except wire.Garbled as error:
            assert "not a frame" in str(error)
    assert list(map(as_data, found[: len(before)])) == list(map(as_data, before))
    assert all(isinstance(one, wire.Frame | list) for one in found)


@given(st.text(st.characters(codec="ascii"), min_size=1))
def test_text_that_was_printed_to_the_pipe_is_refused(text):
    with pytest.raises(wire.Garbled):
        list(wire.Decoder().feed(text.encode()))
