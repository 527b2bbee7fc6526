"""Gathers what one attempt reports into as few commands as it can."""

import hashlib

from msgspec import json

from supervisord_lite.runtime import wire
from supervisord_lite.runtime.events import ARTIFACT

from ...core.records import Checkpoint, Part
from ...core.urls import UrlSigner
from ...ids import node_time
from ..commit.queue import Reply
from ..rules import commands as do
from ..rules.messages import Sends
from .channel import Backpressure
from .checkpoints import moved_on


class _Upload:
    """An artifact whose parts are still coming."""

    def __init__(self, name: str) -> None:
        self.name = name  # its name in the store, which is unique to this attempt
        self.digest = hashlib.sha256()
        self.size = self._parts = 0

    def add(self, data: bytes) -> int:
        """Adds a part to the size and digest, and returns the part's number."""
        self.digest.update(data)
        self.size += len(data)
        self._parts += 1
        return self._parts


class Recorder:
    """Records one attempt. `take` and `flush` return an Ending if it has broken a limit."""

    def __init__(
        self,
        claim: do.Claim,
        run: str,
        checkpoint: Checkpoint | None,
        tail_bytes: int,
        *,
        out: Backpressure,
        urls: UrlSigner,
        most_bytes: int,
    ) -> None:
        self.started = node_time()
        self.position = 0  # the number of events submitted so far
        self.muted = False
        self.has_finished_a_step = False  # a wait that has ended counts too
        self._claim = claim
        self._run = run
        self._out = out
        self._urls = urls
        self._most_bytes = most_bytes
        self._log_bytes = (checkpoint.logged if checkpoint else 0) + tail_bytes
        self._announced = False
        self._name = ""
        self._step: str | None = None
        self._lines: list[bytes] = []
        self._checkpoint: wire.Checkpoint | None = None  # a checkpoint that follows `_lines`
        self._first_value = self._last_value = checkpoint.progress if checkpoint else None
        self._value_changes = 0
        self._has_rewound = self._has_new_events = self._events_stand = False
        self._artifacts = 0
        self._upload: _Upload | None = None

    @property
    def got_further(self) -> bool:
        """Whether the next attempt would start further on, which ends a streak of crashes."""
        values = self._first_value, self._last_value
        is_further = self._events_stand or self.has_finished_a_step
        return is_further or moved_on(*values, self._value_changes)

    def announce(self) -> None:
        """Tells the store that the attempt has started, unless some report has done so by now."""
        if not self._announced and not self.muted:
            self._submit_progress()

    def submit(self, command: do.OwnerCommand, reply: Reply | None = None) -> None:
        """Submits the command after everything gathered so far.

        If the recorder is muted, the command is dropped and `reply` gets None.
        """
        if self.muted:
            if reply:
                reply(None)
            return
        if self._lines or self._checkpoint or not self._announced:
            self._submit_progress()
        self._out.submit(command, reply)

    def gather_events(self, seconds: float) -> None:
        self._out.gather_events(seconds)

    def add(self, name: str, lines: list[bytes], step: str | None) -> None:
        """Takes consecutive events of one name and step."""
        if self.muted:
            return
        if self._checkpoint or (self._lines and (name != self._name or step != self._step)):
            self._submit_progress()
        self._name, self._step = name, step
        self._lines += lines

    def take(self, frame: wire.Report) -> do.Ending | None:
        if self.muted:
            return None
        if type(frame) is wire.Checkpoint:
            self._add_checkpoint(frame)
        elif type(frame) is wire.Part:
            upload = self._begun_upload()
            self._store_part(upload, upload.add(frame.data), frame.data)
        elif type(frame) is wire.Artifact:
            return self._close_artifact(frame)
        elif type(frame) is wire.Void:
            self.submit(do.Rewind(self._claim, self._run, frame, node_time()))
            self._has_rewound, self._has_new_events = True, False
        return None

    def flush(self) -> do.Ending | None:
        if self.muted:
            return None
        if self._lines or self._checkpoint:
            self._submit_progress()
        if self._log_bytes > self._most_bytes:
            message = f"the run's events are past the limit of {self._most_bytes:,} bytes"
            return do.Ending("failed", "too_large", message)
        return None

    def _add_checkpoint(self, frame: wire.Checkpoint) -> None:
        # Of consecutive checkpoints, only the last is written. A checkpoint with sends gets a
        # command of its own, because its sends can be refused.
        is_alike = frame.name == self._name and self._step is None
        if (frame.sends or not is_alike) and (self._lines or self._checkpoint):
            self._submit_progress()
        if frame.event is not None:
            self._name, self._step = frame.name, None
            self._lines.append(frame.event)
        if frame.state is None and self._checkpoint:
            frame.state = self._checkpoint.state
        self._checkpoint = frame
        self._value_changes += frame.progress != self._last_value
        self._last_value = frame.progress
        if frame.sends:
            self._submit_progress()

    def _submit_progress(self) -> None:
        lines, checkpoint = self._lines, self._checkpoint
        self._lines, self._checkpoint = [], None
        data = b"\n".join(lines)
        self._log_bytes += len(data)
        self._out.submit(
            do.Progress(
                self._claim,
                self._run,
                self.position,
                self._name,
                len(lines),
                data,
                node_time(),
                None if self.position else self.started,
                checkpoint,
                Sends(checkpoint.sends) if checkpoint and checkpoint.sends else None,
                self._log_bytes,
                self._step,
            )
        )
        self.position += len(lines)
        self._announced = True
        self._has_new_events |= bool(lines)
        # A handler that has rewound will rewind again on its next attempt, so its events count as
        # progress only once a checkpoint follows them.
        self._events_stand |= self._has_new_events and (not self._has_rewound or bool(checkpoint))

    def _begun_upload(self) -> _Upload:
        if self._upload is None:
            self._artifacts += 1
            self._upload = _Upload(f"{self._claim.number}-{self._artifacts}")
        return self._upload

    def _store_part(self, upload: _Upload, number: int, data: bytes) -> None:
        part = Part(self._run, upload.name, number, data)
        self._out.submit(do.Attach(self._claim, self._run, part))

    def _close_artifact(self, frame: wire.Artifact) -> do.Ending | None:
        upload, self._upload = self._begun_upload(), None
        if (upload.size, upload.digest.hexdigest()) != (frame.size, frame.sha256):
            message = f"the artifact {frame.name!r} changed while it was being read"
            return do.Ending("failed", "bad_artifact", message)
        url = self._urls.artifact(self._claim.key, self._run, upload.name)
        facts = {"name": frame.name, "bytes": frame.size, "sha256": frame.sha256, "url": url}
        self._store_part(upload, 0, json.encode(facts))
        self.add(ARTIFACT, [json.encode(facts)], frame.step)
        return None
