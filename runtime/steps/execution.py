"""A step while its function runs, with the events and sends that belong to it."""

import asyncio
from collections.abc import Callable
from typing import Any

from .. import wire
from ..errors import Violation
from ..events import ARTIFACT, TOKEN, unpacked
from ..journal import Journal, Source, checked_event_name
from ..outbox import Outbox
from ..recovery.interrupted import Events
from ..values import decode_json


class Execution:
    """Inside a step, `ctx` calls these methods in place of those of `Journal`."""

    def __init__(
        self, journal: Journal, record: wire.Step, parent: Execution | None, names: list[str]
    ) -> None:
        self.record = record
        self.name = record.name
        self.parent = parent
        self.names = names  # the names of this step and of the steps called inside it
        self.outbox = Outbox(journal.codec)
        # The step was cancelled or has raised, though a thread may still be running it.
        self.is_interrupted = False
        self.abandon: Callable[[], object] = lambda: None  # cancels the step's task, if it has one
        self._yielded: list[bytes] = []
        self._has_resumed = False
        self._journal = journal
        self._use = wire.Use(journal.slot, TOKEN, record.name)
        self._events: Events = []
        self._since = journal.lowest_next_id  # no event of this step has a lower id

    @property
    def items(self) -> list[bytes]:
        """The JSON of each item that the step has yielded.

        The log does not say which events were yielded and which emitted. So in a step that resumes
        they all count, and its result is the same with or without a crash.
        """
        if self._has_resumed:
            return [data for name, data in self._events if name != ARTIFACT]
        return self._yielded

    def take_item(self, item: Any) -> None:
        self._yielded.append(self.emit(item))

    def emit(self, item: Any) -> bytes:
        journal, (name, item, progress) = self._journal, unpacked(item)
        if progress is not None:
            raise inside_step("a checkpoint", self)
        data = journal.codec.json(item, "event", journal.codec.event)
        with journal.lock:
            self._prepare_to_log()
            self._log(name, data)
        return data

    def resume(self, name: str) -> list[Any]:
        with self._journal.lock:
            self.check_running()
            earlier, since = self._journal.interrupted.resume(self.name)
            if since is not None:
                self._events, self._since = earlier, since
            else:  # another step's rewind has voided these events, so log them again
                for named, data in earlier:
                    if named != ARTIFACT:
                        self._log(named, data)
            self._has_resumed = True
            return [decode_json(data) for named, data in self._events if named == name]

    def rewind(self) -> None:
        with self._journal.lock:
            self._prepare_to_log()
            if self._events:
                self._journal.void({self.name: self._since})
                self._events, self._yielded = [], []

    def send(self, send: wire.Send) -> None:
        with self._journal.lock:
            self.check_running()
            self.outbox.add(send)

    def attach(self, source: Source, name: str) -> None:
        with self._journal.lock:
            self._prepare_to_log()
            self._events.append((ARTIFACT, self._journal.upload(source, name, self.name)))

    def finish(self) -> list[wire.Send]:
        """Returns the sends to commit with the step's record. Call it with the journal's lock."""
        self._journal.void_before(self.name)
        if sends := self.outbox.take():
            self._journal.deliver_sends(ahead_of=sends)
        return sends

    def interrupt(self) -> None:
        """Records that the step's function has raised, or that its caller has stopped waiting."""
        journal, self.is_interrupted = self._journal, True
        with journal.lock:
            if self._events:
                journal.interrupted.add(self.name, self._events, self._since)
            if journal.is_open:
                record = self.record._replace(status="interrupted")
                journal.report(wire.Record(journal.slot, record, []))

    def _log(self, name: str, data: bytes) -> None:
        if name != self._use.name:
            self._use = wire.Use(self._journal.slot, checked_event_name(name), self.name)
        self._journal.log(self._use, data)
        self._events.append((name, data))

    def _prepare_to_log(self) -> None:
        self.check_running()
        if self._journal.interrupted.events:
            self._journal.void_before(self.name)

    def check_running(self) -> None:
        if self.is_interrupted:
            raise asyncio.CancelledError


def inside_step(what: str, step: Execution) -> Violation:
    return Violation(
        "inside_step",
        f"{what} was made inside the step {step.name!r}, which must finish in one go; move it out "
        "of the step, or call that function without ctx.step()",
    )
