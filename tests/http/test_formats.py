"""The SSE encoder, against an independent parser."""

import json
import re

import httpx
import httpx_sse
from hypothesis import given
from hypothesis import strategies as st

from supervisord_lite.runtime.values import Codec
from supervisord_lite.supervisor.core.errors import Error
from supervisord_lite.supervisor.core.records import Batch
from supervisord_lite.supervisor.http.formats import FORMATS

awkward = st.sampled_from(
    ["\r", "\n", "\u2028", "\x85", "\0", " ", "%", "data: ", "id: 9", '"', "\\"]
)
texts = st.lists(awkward | st.text(max_size=3), max_size=6).map("".join)
values = st.recursive(
    texts | st.integers() | st.none() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
names = st.sampled_from(["token", "100%d", "é: x"])


def render(format, name, items):
    data = b"\n".join(Codec().json(item, "event", 2**20) for item in items)
    return FORMATS[format].render(Batch("w/s", 7, 6 + len(items), "run", name, 1.0, 2.0, data))


def parse(body):
    response = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=body)
    return [(int(e.id), e.event, e.data) for e in httpx_sse.EventSource(response).iter_sse()]


@given(names, st.lists(values, min_size=1, max_size=5))
def test_json_arrives_unchanged(name, items):
    body = render("json", name, items)
    found = [(id, event, json.loads(data)) for id, event, data in parse(body)]
    assert found == [(7 + i, name, item) for i, item in enumerate(items)]
    assert len(body.decode().splitlines()) == 4 * len(items)


@given(names, st.lists(texts, min_size=1, max_size=5))
def test_bare_text_arrives_unchanged_but_for_the_carriage_returns_that_sse_lacks(name, items):
    expected = [(7 + i, name, re.sub("\r\n?", "\n", item)) for i, item in enumerate(items)]
    assert parse(render("text", name, items)) == expected


@given(names, st.lists(values, min_size=1, max_size=5))
def test_ndjson_is_one_line_for_a_batch(name, items):
    [line] = render("ndjson", name, items).decode().splitlines()
    times = {"occurred_at": 1.0, "recorded_at": 2.0}
    assert json.loads(line) == {"id": 7, "run": "run", "event": name, "data": items, **times}


def test_a_comment_is_no_event():
    sse, event = FORMATS["json"], render("json", "token", [1])
    body = sse.keep_alive + event + sse.keep_alive + sse.cut_short(Error("stopping", ""))
    assert parse(body) == [(7, "token", "1")]
