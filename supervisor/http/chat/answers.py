"""Translates a run's events into one chat answer: text, and the parts in `runtime.chat`.

`Answer` decodes the events, and a subclass for each format renders them. Most formats can't retract
what they have sent. So an answer is given the ranges of ids that earlier rewinds have voided, and
skips those events. A new rewind that voids something already sent ends the answer.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from msgspec import ValidationError, json
from starlette.types import Receive, Scope, Send

from supervisord_lite.runtime.chat import Usage
from supervisord_lite.runtime.chat.parts import BY_EVENT_NAME, Part
from supervisord_lite.runtime.events import REWIND, TERMINAL, TOKEN
from supervisord_lite.runtime.recovery.rewind import standing_lines, voided_ids

from ...core.errors import Conflict, Error, RunFailed, TooLarge
from ...core.outcomes import raw_result_of
from ...core.records import Batch
from ...sessions.service import Reader
from ..event_stream import EventStream
from ..formats import lines_of, sse

END = b"data: [DONE]\n\n"

_DECODERS = {name: json.Decoder(kind) for name, kind in BY_EVENT_NAME.items()}


class Answer(ABC):
    """Renders one run for one client. Each method returns the bytes to send."""

    def __init__(self, voided: Sequence[range] = ()) -> None:
        self.is_over = False
        self.was_rewound = False
        self._voided = voided
        self._last_shown = -1
        self._has_text = False
        self._usages: list[tuple[int, Usage]] = []  # each with its event's id

    @abstractmethod
    def text(self, strings: bytes) -> bytes | None:
        """Renders text, which is given as JSON strings, one to a line.

        This and `part` return None if the format leaves the content out.
        """

    @abstractmethod
    def part(self, part: Part) -> bytes | None: ...

    @abstractmethod
    def finish(self) -> bytes: ...

    @abstractmethod
    def fail(self, error: Error) -> bytes: ...

    def other_events(self, name: str, lines: bytes) -> bytes | None:
        """Renders events that are not chat parts, even malformed ones with a part's event name."""
        return None

    def on_rewind(self) -> bytes:
        """Called when a rewind has voided events that were already sent."""
        return self.fail(rewound())

    def on_read_error(self, error: Error) -> bytes:
        """Called when the rest of the run can't be read, although the run itself may continue."""
        return self.fail(error)

    @property
    def usage(self) -> Usage | None:
        """The total usage of the run's model requests, or None if it has reported none."""
        if not (usages := [usage for _, usage in self._usages]):
            return None
        return Usage(sum(u.input_tokens for u in usages), sum(u.output_tokens for u in usages))

    def render(self, batch: Batch) -> bytes:
        if self.is_over:
            return b""
        if self._voided:
            if not (lines := standing_lines(batch.logged, self._voided)):
                return b""
            batch = batch.before(batch.first_id + lines.count(b"\n") + 1)
        if batch.name == TOKEN:
            self._has_text = True
            return self._note_shown(batch.last_id, self.text(_strings(batch)))
        if batch.name == REWIND:
            return self._rewind(min(ids.start for ids in voided_by([batch])))
        if batch.name in TERMINAL:
            return self._end(batch)
        if batch.name not in _DECODERS:
            return self._note_shown(batch.last_id, self.other_events(batch.name, lines_of(batch)))
        numbered = enumerate(lines_of(batch).split(b"\n"), batch.first_id)
        return b"".join(
            [self._render_part(event_id, batch.name, line) for event_id, line in numbered]
        )

    def _render_part(self, event_id: int, name: str, line: bytes) -> bytes:
        try:
            part = _DECODERS[name].decode(line)
        except ValidationError:
            return self._note_shown(event_id, self.other_events(name, line))
        if isinstance(part, Usage):
            self._usages.append((event_id, part))
            return b""
        return self._note_shown(event_id, self.part(part))

    def _note_shown(self, event_id: int, written: bytes | None) -> bytes:
        if written is not None:
            self._last_shown = event_id
        return written or b""

    def _rewind(self, first_id: int) -> bytes:
        self._usages = [(at, usage) for at, usage in self._usages if at < first_id]
        if first_id > self._last_shown:
            return b""
        self.is_over = self.was_rewound = True
        return self.on_rewind()

    def _end(self, batch: Batch) -> bytes:
        self.is_over = True
        try:
            result = raw_result_of(batch)
        except RunFailed as error:
            return self.fail(error)
        is_the_reply = not self._has_text and result != b"null"
        return ((is_the_reply and self.text(_strings(batch))) or b"") + self.finish()


class AnswerStream[A: Answer](EventStream):
    def __init__(
        self, reader: Reader, answer: A, headers: Mapping[str, str], opening: bytes
    ) -> None:
        format = sse(
            lambda batch: self.answer.render(batch), lambda error: self.answer.on_read_error(error)
        )
        super().__init__(reader, format, None, headers, opening)
        self.answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._reader.keep_open()  # only now, since a route may still fail after making its stream
        await super().__call__(scope, receive, send)

    def _is_over(self) -> bool:
        return self.answer.is_over or self._reader.finished


def rewound() -> Conflict:
    problem = "the worker crashed and began its answer again, so discard what was sent"
    return Conflict("rewound", problem)


def voided_by(batches: Iterable[Batch]) -> list[range]:
    return voided_ids(batch.logged for batch in batches)


async def to_the_end(reader: Reader) -> AsyncIterator[Batch]:
    while (page := await reader.next()) is not None:
        for batch in page:
            yield batch


async def read_all(events: AsyncIterator[Batch], limit: int) -> list[Batch]:
    """Reads all the events, for an answer that is not streamed. Raises TooLarge past `limit`."""
    batches: list[Batch] = []
    size = 0
    async for batch in events:
        batches.append(batch)
        if (size := size + len(batch.data)) > limit:
            raise too_long(limit)
    return batches


def too_long(limit: int) -> TooLarge:
    problem = f"the answer is past the limit of {limit:,} bytes (limits.event)"
    return TooLarge("too_large", f"{problem} for one that is not streamed")


def each_line(lines: bytes, head: bytes, tail: bytes) -> bytes:
    return b"".join((head, lines.replace(b"\n", tail + head), tail))


def joined(strings: bytes) -> str:
    """Decodes the JSON strings that `Answer.text` is given, and joins them."""
    return json.decode(strings.replace(b'"\n"', b""), type=str)


def _strings(batch: Batch) -> bytes:
    """Returns the batch's values as JSON strings. Any other value becomes its JSON text."""
    lines = lines_of(batch)
    if lines.startswith(b'"') and lines.count(b'\n"') == batch.last_id - batch.first_id:
        return lines
    return b"\n".join(
        line if line.startswith(b'"') else json.encode(line.decode()) for line in lines.split(b"\n")
    )
