"""Reads the events and steps of earlier passes, from the `Start` frame or, if large, a file."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack


def rows_in(source: bytes | str) -> Iterator[Any]:
    """The rows in a `Start.log` or a `Start.steps`."""
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        yield from msgpack.Unpacker(file, max_buffer_size=0, read_size=2**16)
