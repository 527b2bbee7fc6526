"""Limits the size of one batch of background work, so that it does not delay live streams."""

from collections.abc import Iterable

from ...core.records import Delivery, Notice, Run, Timer

BYTES_AT_ONCE = 2**21


def limit_by_size[T: (Run, Delivery, Notice, Timer)](records: Iterable[T]) -> list[T]:
    """Returns the leading records, up to the one that brings their size to `BYTES_AT_ONCE`."""
    taken, size = [], 0
    for record in records:
        if size >= BYTES_AT_ONCE:
            break
        taken.append(record)
        size += record.size
    return taken
