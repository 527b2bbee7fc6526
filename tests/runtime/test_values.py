import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisord_lite.runtime.errors import Violation
from supervisord_lite.runtime.values import Codec, decode_json

texts = st.text('[]{}"\\\n é😀', max_size=6)
values = st.recursive(
    texts | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=12,
)


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@given(values, st.integers(1, 4), st.sampled_from([None, 2]), st.booleans())
def test_a_message_is_one_line_with_the_same_value_unless_it_is_too_deep(
    value, limit, indent, ascii
):
    codec, text = (
        Codec(nesting=limit),
        json.dumps(value, indent=indent, ensure_ascii=ascii).encode(),
    )
    for encode in (lambda: codec.message_from(text), lambda: codec.json(value, "it", 2**20)):
        if depth(value) > limit:
            with pytest.raises(Violation, match=f"limit of {limit} levels"):
                encode()
        else:
            assert decode_json(encode()) == value
            assert b"\n" not in encode()
