"""Packs consecutive batches of one run, name and step into one row, and unpacks them unchanged.

The row looks like a single batch that has the times of the first. Its `pieces` column has an entry
for each batch: the number of its events, and the offsets of its two times from the row's times.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import DecodeError, msgpack
from msgspec.structs import astuple, replace

from ..core.records import Batch
from .failures import damaged

type Row = tuple[Any, ...]  # a batch's fields, and then `pieces`

_PIECES = msgpack.Decoder(list[tuple[int, float, float]])


def pack(batches: Sequence[Batch]) -> Row:
    """Returns one row for the batches. If there are several, each must have an `occurred_at`."""
    first = batches[0]
    if len(batches) == 1:
        return *astuple(first), None
    occurred, recorded = float(first.occurred_at or 0), first.recorded_at
    pieces = [
        (one.count, float(one.occurred_at or 0) - occurred, one.recorded_at - recorded)
        for one in batches
    ]
    data = b"\n".join([one.data for one in batches])
    return *astuple(replace(first, last_id=batches[-1].last_id, data=data)), msgpack.encode(pieces)


def unpack(rows: Iterable[Row]) -> Iterator[Batch]:
    for *fields, pieces in rows:
        if pieces is None:
            yield Batch(*fields)
        else:
            yield from _split(Batch(*fields), pieces)


def _split(whole: Batch, pieces: bytes) -> Iterator[Batch]:
    try:
        decoded = _PIECES.decode(pieces)
    except DecodeError:
        decoded = []
    if whole.occurred_at is None or sum(count for count, _, _ in decoded) != whole.count:
        raise damaged(f"the times of events in {whole.key} can't be decoded")
    lines, start = whole.data.split(b"\n"), 0
    for count, occurred, recorded in decoded:
        yield replace(
            whole,
            first_id=whole.first_id + start,
            last_id=whole.first_id + start + count - 1,
            occurred_at=whole.occurred_at + occurred,
            recorded_at=whole.recorded_at + recorded,
            data=b"\n".join(lines[start : start + count]),
        )
        start += count
