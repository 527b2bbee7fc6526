"""Reads a run as one answer in text, which is all that the chat formats know of."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from msgspec import json, structs

from supervisord_lite.runtime.events import REWIND, TERMINAL, TOKEN
from supervisord_lite.runtime.recovery.rewind import standing_lines, voided_ids

from ..core.errors import Conflict, Error, RunFailed
from ..core.outcomes import raw_result_of
from ..core.records import Batch
from .formats import Format, lines_of, sse
from .responses import refusal

END = b"data: [DONE]\n\n"


class Answer(ABC):
    """Writes one run for one client. `voided` is what rewinds are known to have taken back."""

    def __init__(self, voided: Sequence[range] = ()) -> None:
        self._voided = voided
        self._last_shown = -1
        self._spoke = False

    @abstractmethod
    def text(self, strings: bytes) -> bytes:
        """Is given JSON strings, one to a line."""

    @abstractmethod
    def finish(self) -> bytes: ...

    @abstractmethod
    def fail(self, error: Error) -> bytes: ...

    def aside(self, batch: Batch) -> bytes:
        """Events of any other name."""
        return b""

    @property
    def format(self) -> Format:
        return sse(self.render, self.fail)

    def render(self, batch: Batch) -> bytes:
        """Raises Conflict if a rewind takes back something that was written."""
        if self._voided:
            if not (lines := standing_lines(batch.logged, self._voided)):
                return b""
            batch = structs.replace(batch, last_id=batch.first_id + lines.count(b"\n"), data=lines)
        if batch.name == REWIND:
            if any(void.start <= self._last_shown for void in voided_by([batch])):
                problem = "the worker crashed and began its answer again, so what was sent is void"
                raise Conflict("rewound", problem)
            return b""
        if batch.name in TERMINAL:
            return self._end(batch)
        self._spoke |= batch.name == TOKEN
        written = self.text(_strings(batch)) if batch.name == TOKEN else self.aside(batch)
        if written:
            self._last_shown = batch.last_id
        return written

    def _end(self, batch: Batch) -> bytes:
        try:
            result = raw_result_of(batch)
        except RunFailed as error:
            return self.fail(error)
        replied = not self._spoke and result != b"null"
        return (self.text(_strings(batch)) if replied else b"") + self.finish()


def voided_by(batches: Iterable[Batch]) -> list[range]:
    return voided_ids(batch.logged for batch in batches)


def each_line(lines: bytes, head: bytes, tail: bytes) -> bytes:
    return b"".join((head, lines.replace(b"\n", tail + head), tail))


def status_and_headers(error: Error) -> tuple[int, dict[str, str]]:
    """Those of the usual refusal, for a body in another shape."""
    usual = refusal(error)
    headers = {k: v for k, v in usual.headers.items() if not k.startswith("content-")}
    return usual.status_code, headers


def _strings(batch: Batch) -> bytes:
    """A value that is not a string is shown as its JSON."""
    lines = lines_of(batch)
    if lines.startswith(b'"') and lines.count(b'\n"') == batch.last_id - batch.first_id:
        return lines
    return b"\n".join(
        line if line.startswith(b'"') else json.encode(line.decode()) for line in lines.split(b"\n")
    )
