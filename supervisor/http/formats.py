"""Writes batches of events in the formats that `?format=` names."""

import re
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from msgspec import Raw, json

from supervisord_lite.runtime.values import decode_json

from ..core.errors import Error
from ..core.records import Batch

_LINE_BREAK = re.compile(rb"\r\n|\r|\n")
# JSON allows these characters unescaped, but some clients split lines at them.
_UNICODE_BREAKS = {c.encode(): b"\\u%04x" % ord(c) for c in "\x85\u2028\u2029"}


class Format(NamedTuple):
    content_type: str
    render: Callable[[Batch], bytes]
    keep_alive: bytes
    cut_short: Callable[[Error], bytes]


def lines_of(batch: Batch) -> bytes:
    """The batch's JSON, with no line break of any kind but those between its events."""
    return _escape_unicode_breaks(batch.data)


def line_of(value: object) -> bytes:
    """Returns the value's JSON, with no line break of any kind."""
    return _escape_unicode_breaks(json.encode(value))


def _escape_unicode_breaks(data: bytes) -> bytes:
    if not data.isascii():
        for character, escape in _UNICODE_BREAKS.items():
            data = data.replace(character, escape)
    return data


def values_of(batch: Batch) -> list[object]:
    values: list[object] = decode_json(b"[%b]" % batch.data.replace(b"\n", b","))
    return values


def _sse(batch: Batch, fields: list[bytes]) -> bytes:
    event = b"id: %%d\nevent: %b\ndata: %%b\n\n" % batch.name.encode().replace(b"%", b"%%")
    if len(fields) == 1:
        return event % (batch.first_id, fields[0])
    ids = range(batch.first_id, batch.last_id + 1)
    return (event * len(fields)) % tuple(chain.from_iterable(zip(ids, fields, strict=True)))


def _sse_json(batch: Batch) -> bytes:
    return _sse(batch, lines_of(batch).split(b"\n"))


def _sse_text(batch: Batch) -> bytes:
    def bare(line: bytes) -> bytes:
        if not line.startswith(b'"'):
            return line
        return (
            _LINE_BREAK.sub(b"\ndata: ", decode_json(line).encode())
            if b"\\" in line
            else line[1:-1]
        )

    return _sse(batch, list(map(bare, lines_of(batch).split(b"\n"))))


def _ndjson(batch: Batch) -> bytes:
    record = {
        "id": batch.first_id,
        "run": batch.run,
        "event": batch.name,
        "occurred_at": batch.occurred_at,
        "recorded_at": batch.recorded_at,
        "data": Raw(b"[%b]" % lines_of(batch).replace(b"\n", b",")),
    }
    return json.encode(record) + b"\n"


def error_body(error: Error) -> bytes:
    return json.encode({"error": {"reason": error.reason, "message": error.message}})


def sse(
    render: Callable[[Batch], bytes], cut_short: Callable[[Error], bytes] | None = None
) -> Format:
    """Returns a server-sent events format that renders batches with `render`.

    No blank line follows its comments, since some clients would then make an event with no id.
    """
    return Format(
        "text/event-stream; charset=utf-8", render, b": keep-alive\n", cut_short or _comment
    )


def _comment(error: Error) -> bytes:
    return b": %b\n" % error.reason.encode()


FORMATS = {
    "json": sse(_sse_json),
    "text": sse(_sse_text),
    "ndjson": Format("application/x-ndjson", _ndjson, b"\n", lambda e: error_body(e) + b"\n"),
}
