"""The events that clients may already have from after a run's last checkpoint."""

import io
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgpack
import msgspec

from ..errors import Violation
from ..events import ARTIFACT
from ..values import decode_json
from ..wire import Logged
from .rewind import standing_lines, voided_ids

_ADVICE = (
    "A handler that is not deterministic must call ctx.resume() to continue after the logged "
    "events, or ctx.rewind() to void them."
)


class Tail:
    """The logged events that the attempt has yet to repeat. It holds one batch at a time."""

    def __init__(self, source: bytes | str) -> None:
        self._batches = _standing(source)
        self._lines: deque[bytes] = deque()
        self._name = ""
        self.first_id = 0
        self._fill()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def match(self, name: str, data: bytes) -> None:
        """Drops the next event if this is its duplicate, and fails the run if not."""
        logged = self._lines[0]
        if name != self._name or (
            data != logged and _content(name, data) != _content(name, logged)
        ):
            raise Violation(
                "diverged",
                f"after a crash the handler gave {name} {_excerpt(data)} where event "
                f"{self.first_id} is {self._name} {_excerpt(logged)}. {_ADVICE}",
            )
        self._lines.popleft()
        self.first_id += 1
        self._fill()

    def rest(self) -> list[Logged]:
        return [(self.first_id, self._name, b"\n".join(self._lines)), *self._batches]

    def ended_early(self) -> Violation:
        problem = f"after a crash the handler ended before it repeated event {self.first_id}"
        return Violation("diverged", f"{problem}. {_ADVICE}")

    def _fill(self) -> None:
        if not self._lines and (batch := next(self._batches, None)):
            self.first_id, self._name, lines = batch
            self._lines.extend(lines.split(b"\n"))


def _standing(source: bytes | str) -> Iterator[Logged]:
    """The batches without the rewinds, and without what those voided."""
    voided = voided_ids(_read(source))
    for batch in _read(source):
        if lines := standing_lines(batch, voided):
            yield batch[0], batch[1], lines


def _read(source: bytes | str) -> Iterator[Logged]:
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        yield from msgpack.Unpacker(file, max_buffer_size=0, read_size=2**16)


def _content(name: str, data: bytes) -> bytes:
    """What must be equal: the order of keys is not content, nor is an artifact's address."""
    value = decode_json(data)
    if name == ARTIFACT:
        value.pop("url", None)
    return msgspec.json.encode(value, order="sorted")


def _excerpt(data: bytes) -> str:
    return data[:60].decode(errors="ignore") + ("..." if len(data) > 60 else "")
