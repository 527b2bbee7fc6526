from hypothesis import given
from hypothesis import strategies as st

from supervisord_lite.runtime import wire

slots, blobs, texts = st.integers(0, 2**40), st.binary(max_size=300), st.text(max_size=20)
frames = st.lists(
    blobs
    | st.builds(wire.Use, slots, texts)
    | st.builds(wire.Part, slots, blobs)
    | st.builds(wire.Failed, slots, texts, texts)
    | st.builds(wire.Done, slots, blobs, st.none() | blobs, st.just([]))
    | st.builds(wire.Ping),
    max_size=20,
)


def encode(frame):
    return wire.Encoder().event(frame) if isinstance(frame, bytes) else wire.encode(frame)


def decode(pieces):
    decoder, found = wire.Decoder(), []
    for piece in pieces:
        for item in decoder.feed(piece):
            found += item if isinstance(item, list) else [item]
    return found


@given(frames, st.data())
def test_any_split_of_the_stream_gives_the_same_frames(sent, data):
    stream = b"".join(map(encode, sent))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    assert decode(stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == sent


@given(frames, st.data())
def test_any_truncation_gives_exactly_the_frames_that_are_whole(sent, data):
    stream = b"".join(map(encode, sent))
    end = data.draw(st.integers(0, len(stream)))
    whole = [f for i, f in enumerate(sent) if len(b"".join(map(encode, sent[: i + 1]))) <= end]
    assert decode([stream[:end]]) == whole
