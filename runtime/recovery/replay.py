"""Matches a retry's events with those already logged after the run's last checkpoint."""

from collections import deque
from collections.abc import Iterator

import msgspec

from ..errors import Violation
from ..events import ARTIFACT
from ..values import decode_json
from ..wire import Logged
from .rewind import split_at, standing, voided_ids
from .rows import rows_in

_ADVICE = (
    "Code outside steps runs again, so whatever varies belongs in a ctx.step(). Or call "
    "ctx.resume() to continue after the logged events, or ctx.rewind() to void them."
)


class Tail:
    """The logged events outside steps that this pass has yet to repeat, read a batch at a time."""

    def __init__(self, log: bytes | str, tail_from: int) -> None:
        whole = (batch for batch in standing_in(log) if batch[3] is None)
        parts = (part for batch in whole for part in split_at(batch, tail_from))
        self._batches: Iterator[Logged] = (part for part in parts if part[0] >= tail_from)
        self._lines: deque[bytes] = deque()
        self._name = ""
        self.first_id = 0
        self._fill()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def match(self, name: str, data: bytes) -> None:
        """Consumes the next logged event if it equals this one, and otherwise fails the run."""
        logged = self._lines[0]
        if name != self._name or (
            data != logged and _content(name, data) != _content(name, logged)
        ):
            raise Violation(
                "diverged",
                f"when it ran again, the handler gave {name} {_excerpt(data)} where event "
                f"{self.first_id} is {self._name} {_excerpt(logged)}. {_ADVICE}",
            )
        self._lines.popleft()
        self.first_id += 1
        self._fill()

    def rest(self) -> list[Logged]:
        return [(self.first_id, self._name, b"\n".join(self._lines), None), *self._batches]

    def cut_at(self, event_id: int) -> None:
        """Drops the events from that id on."""
        parts = (part for batch in self.rest() for part in split_at(batch, event_id))
        self._batches = iter([part for part in parts if part[0] < event_id])
        self._lines.clear()
        self._fill()

    def ended_early(self) -> Violation:
        problem = f"when it ran again, the handler ended before it repeated event {self.first_id}"
        return Violation("diverged", f"{problem}. {_ADVICE}")

    def _fill(self) -> None:
        if not self._lines and (batch := next(self._batches, None)):
            self.first_id, self._name, lines, _ = batch
            self._lines.extend(lines.split(b"\n"))


def standing_in(log: bytes | str) -> Iterator[Logged]:
    return standing(rows_in(log), voided_ids(rows_in(log)))


def _content(name: str, data: bytes) -> bytes:
    """Normalises an event for comparison, ignoring the order of keys and an artifact's URL."""
    value = decode_json(data)
    if name == ARTIFACT:
        value.pop("url", None)
    return msgspec.json.encode(value, order="sorted")


def _excerpt(data: bytes) -> str:
    return data[:60].decode(errors="ignore") + ("..." if len(data) > 60 else "")
