"""Turns one pass's events, checkpoints and sends into frames for the supervisor.

After a crash, clients may already have the events since the last checkpoint, which are called the
*tail*. The journal matches each new event with the tail and drops the repeats, unless the handler
calls `resume` or `rewind`. The recovery package has those rules.

The methods that `ctx` calls here are for code outside steps. steps/execution.py has their
counterparts for code inside a step.
"""

import hashlib
import io
import os
import threading
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Protocol

from . import wire
from .errors import Violation
from .events import ARTIFACT, RESERVED, TOKEN, unpacked
from .outbox import Outbox, digest_of
from .recovery.interrupted import Interrupted
from .recovery.replay import Tail
from .recovery.resume import Resumption
from .recovery.steps import Steps
from .recovery.unwinding import fate_of_current_exception
from .values import Codec, check_name, too_large, unpack_state

_PART = 2**18

type Source = str | os.PathLike[str] | bytes


class Uplink(Protocol):
    """Where frames are written: the pipe to the supervisor, or a stand-in in tests."""

    forked: bool  # True in a process that the handler forked, which must not write frames

    def event(self, use: wire.Use, data: bytes) -> None: ...

    def send(self, frame: wire.Report) -> None: ...

    def abort(self, error: BaseException) -> NoReturn:
        """Ends the attempt as a crash, for when it is unknown which frames were written."""


class Journal:
    def __init__(self, link: Uplink, codec: Codec, start: wire.Start, state: bytes) -> None:
        self.codec = codec
        self.slot = start.slot
        self.lock = threading.RLock()  # a handler's threads may use `ctx` at once
        self.logged = 0  # the number of events that this pass has sent to the supervisor
        self.saved_state = state
        self.loaded_state: dict[Any, Any] | None = None  # decoded on first use
        self.is_open = True
        # Once the pass is parked, its events, checkpoints and sends are dropped.
        self.is_parked = False
        self.steps = Steps(start, codec.steps)
        self.interrupted = Interrupted(start.log, self.steps.unfinished)
        self._link = link
        self._first_id = start.next_id
        self._use = wire.Use(start.slot, TOKEN)
        self._progress = start.progress
        self._outbox = Outbox(codec, self.steps.sends)
        self._tail = (Tail(start.log, start.tail_from) or None) if start.log else None
        self._resumption: Resumption | None = None
        # -1 means that earlier attempts logged events after the last checkpoint.
        self._logged_at_checkpoint = -1 if self._tail else 0
        self._held: wire.Checkpoint | None = None  # held back by `_checkpoint`

    @property
    def state(self) -> dict[Any, Any]:
        if self.loaded_state is None:
            self.loaded_state = unpack_state(self.saved_state)
        return self.loaded_state

    def replace_state(self, state: object) -> None:
        if not isinstance(state, dict):
            raise Violation("unstorable", f"ctx.state must be a dict, not {type(state).__name__}")
        self.loaded_state = state

    @property
    def progress(self) -> Any:
        return None if self._progress is None else unpack_state(self._progress)

    @property
    def lowest_next_id(self) -> int:
        return self._first_id + self.logged

    def emit(self, item: Any) -> None:
        """Logs what the handler yielded."""
        name, progress = TOKEN, None
        if type(item) is not str:
            name, item, progress = unpacked(item)
        data = self.codec.json(item, "event", self.codec.event)
        with self.lock:
            if self.is_parked:
                return
            if name != self._use.name:
                self._use = wire.Use(self.slot, checked_event_name(name))
            if self.interrupted.events:
                self.void_before(None)
            if self._tail is not None:
                self._match(self._tail, name, data)
                if progress is not None:
                    self.report(self._save(progress))
                return
            resumption, sends = self._resumption, self._outbox.sends
            if progress is not None:
                self.report(self._save(progress, data))
                self._logged_at_checkpoint = self.logged = self.logged + 1
            else:
                if resumption is not None and (self.loaded_state is not None or sends):
                    resumption.check(self.loaded_state, self.saved_state, len(sends))
                self.log(self._use, data)
            if resumption is not None:
                resumption.streaming = True

    def checkpoint(self, progress: Any) -> None:
        self.check_open()
        try:
            with self.lock:
                self._checkpoint(progress)
        except Violation:
            raise
        except BaseException as error:
            # A signal handler raised this. If the run's handler caught it and went on, changes that
            # were never sent could be treated as saved, so end the attempt.
            if self.is_open:
                self._link.abort(error)
            raise

    def commit_item(self, key: str, value: Any) -> None:
        """Commits one key of the state and no other change, so that the key survives a cancel.

        A later pass still begins at the start of the run, and finds the key already set. Once the
        run has a real checkpoint it can't go back to its start, so this method then does nothing.
        """
        with self.lock:
            if self.progress is None and self.is_open and not self.is_parked:
                state = self.codec.pack(unpack_state(self.saved_state) | {key: value}, "ctx.state")
                self.saved_state, no_progress = state, self.codec.pack(None, "progress")
                self.report(wire.Checkpoint(self.slot, state, no_progress, [], 0, TOKEN, None))

    def resume(self, name: str) -> list[Any]:
        with self.lock:
            if self._resumption is None:
                self._resumption = Resumption(self._tail.rest() if self._tail else [], self.codec)
                self._tail = None
            return self._resumption.logged_values(name)

    def rewind(self) -> None:
        with self.lock:
            resumption = self._resumption
            if self._tail:
                first, self._tail = self._tail.first_id, None
            elif resumption and resumption.skipped and not resumption.streaming:
                first, resumption.skipped = resumption.skipped[0][0], []
            else:
                return
            self.report(wire.Void(self.slot, first, [], first))

    def send(self, send: wire.Send) -> None:
        with self.lock:
            self.check_open()
            if not self.is_parked:
                self._outbox.add(send)

    def attach(self, source: Source, name: str) -> None:
        with self.lock:
            if self.is_parked:
                return
            self.void_before(None)
            facts = self.upload(source, name, None, only_describe=bool(self._tail))
            if self._tail:
                self._match(self._tail, ARTIFACT, facts)

    def heartbeat(self) -> None:
        if self.is_open:
            self._link.send(wire.Heartbeat(self.slot))

    def finish(self, result: Any) -> wire.Done:
        if self._tail:
            raise self._tail.ended_early()
        self._outbox.check_all_matched()
        self.steps.check_may_store()
        data = self.codec.json(result, "result", self.codec.event)
        return wire.Done(self.slot, data, self._changed_state(), self._outbox.take())

    def close(self, ending: wire.Ending) -> None:
        """Sends the last frame. `ctx` raises an error from now on."""
        with self.lock:
            if isinstance(ending, wire.Raised | wire.Postponed):
                self._held = None
            self.is_parked = False
            self.report(ending)
            self.is_open = False

    def check_open(self) -> None:
        if not self.is_open:
            raise RuntimeError("this ctx belongs to a run that has ended, so it can't be used")

    # The public methods below are for steps and waits, which call them with the lock held.

    def log(self, use: wire.Use, data: bytes) -> None:
        if self._held is not None or not self.is_open:
            self.report(None)
        self._link.event(use, data)
        self.logged += 1

    def report(self, frame: wire.Report | None) -> None:
        """Sends the checkpoint that was held back, if any, and then the frame."""
        self.check_open()
        if self.is_parked:
            return
        held, self._held = self._held, None
        if held is not None:
            self._link.send(held)
        if frame is not None:
            self._link.send(frame)

    def void_before(self, step: str | None) -> None:
        """Voids the events of interrupted steps, if that is needed before `step` continues.

        `step` is None for code outside steps.
        """
        if to_void := self.interrupted.to_void_before(step):
            self.void(to_void)

    def void(self, steps: dict[str, int]) -> None:
        """Voids the events of these steps, given as each step's name and its lowest event id.

        Events of the tail that come after them, and are not yet matched, are voided too.
        """
        since, outside_from = min(steps.values()), None
        if self._tail:
            outside_from = max(since, self._tail.first_id)
            self._tail.cut_at(outside_from)
            self._tail = self._tail or None
        self.report(wire.Void(self.slot, since, list(steps), outside_from))

    def deliver_sends(self, ahead_of: list[wire.Send] | None = None) -> None:
        """Delivers the pending sends now, and records their digests for later passes.

        With `ahead_of`, it does so only if a pending send has to arrive before those sends: it has
        the same recipient as one of them, or it has a key.
        """
        pending = self._outbox.sends
        if ahead_of is not None:
            targets = {send[:2] for send in ahead_of}
            pending = [send for send in pending if send[:2] in targets or send[4] is not None]
        if pending:
            number, sends = self.steps.new_number(), self._outbox.take()
            digests = b"".join(map(digest_of, sends))
            record = wire.Step(f"\t{number}", number, "sends", "done", None, digests)
            self.report(wire.Record(self.slot, record, sends))

    def upload(
        self, source: Source, name: str, step: str | None, *, only_describe: bool = False
    ) -> bytes:
        """Stores an artifact and logs its event. Returns that event's data, without the URL."""
        check_name(name, "file name", 255)
        with _opened(source) as file:
            size = file.seek(0, os.SEEK_END)
            if size > self.codec.artifact:
                raise too_large(f"artifact {name!r}", size, self.codec.artifact)
            file.seek(0)
            digest = hashlib.sha256()
            while part := file.read(_PART):
                digest.update(part)
                if not only_describe:
                    self.report(wire.Part(self.slot, part))
        if not only_describe:
            self.report(wire.Artifact(self.slot, name, size, digest.hexdigest(), step))
            self.logged += 1
        facts = {"name": name, "bytes": size, "sha256": digest.hexdigest()}
        return self.codec.json(facts, "event", self.codec.event)

    def _checkpoint(self, progress: Any) -> None:
        if self.is_parked:
            return
        self.void_before(None)
        before, sent = self._progress, self._outbox.totals
        frame = self._save(progress)
        has_new_progress = progress is not True and frame.progress != before
        if (
            not has_new_progress
            and self.logged > self._logged_at_checkpoint
            and _is_clean_up(frame)
        ):
            # This checkpoint is clean-up during an exception, and records no new progress. If it
            # committed, the retry after a crash would log the events before it again. So hold it
            # back until the run continues or is cancelled, and drop it if the exception ends the
            # attempt.
            if earlier := self._held:
                frame.state, frame.sends = frame.state or earlier.state, earlier.sends + frame.sends
            self._held = frame
            # The next checkpoint may share this one's commit, so these sends still count.
            self._outbox.totals = sent
        else:
            self.report(frame)
            self._logged_at_checkpoint = self.logged

    def _match(self, tail: Tail, name: str, data: bytes) -> None:
        tail.match(name, data)
        self._tail = tail or None

    def _save(self, progress: Any, event: bytes | None = None) -> wire.Checkpoint:
        packed, state = self.codec.pack(progress, "progress"), self._changed_state()
        self._progress = packed
        if self._resumption is not None:
            self._resumption.checkpointed()
        steps_from, ahead = self.steps.for_a_checkpoint()
        return wire.Checkpoint(
            self.slot,
            state,
            packed,
            self._outbox.take(),
            self._tail.first_id if self._tail else None,
            self._use.name,
            event,
            steps_from,
            [*ahead, *self._outbox.records_ahead()],
        )

    def _changed_state(self) -> bytes | None:
        if self.loaded_state is not None:
            packed = self.codec.pack(self.loaded_state, "ctx.state")
            if packed != self.saved_state:
                self.saved_state = packed
                return packed
        return None


def checked_event_name(name: str) -> str:
    check_name(name, "event name", 100)
    if name != name.strip():
        problem = "can't begin or end with a space"
    elif name in RESERVED:
        problem = "is reserved for the supervisor; choose another"
    else:
        return name
    raise Violation("unstorable", f"the event name {name!r} {problem}")


def _is_clean_up(checkpoint: wire.Checkpoint) -> bool:
    """Whether the checkpoint was made while an exception is propagating out of the handler.

    A checkpoint with sends in an `except` block does not count, since those must not be held back.
    """
    fate = fate_of_current_exception()
    return fate == "passing through" or (fate == "raised again" and not checkpoint.sends)


def _opened(source: Source) -> BinaryIO:
    return Path(source).open("rb") if isinstance(source, str | os.PathLike) else io.BytesIO(source)
