"""Gathers the frames of one turn's attempts into as few commands as it can."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import json

from supervisord_lite.runtime import wire
from supervisord_lite.runtime.events import ARTIFACT

from ..core.records import Checkpoint, Part, Run, key_of
from . import commands as do

if TYPE_CHECKING:
    from .pool import Services
    from .runner import Runner


class _Upload:
    """An artifact whose parts are still coming."""

    def __init__(self, name: str) -> None:
        self.name = name  # in the store, where no other attempt shares it
        self.digest = hashlib.sha256()
        self.size = self._parts = 0

    def add(self, data: bytes) -> int:
        """Returns the part's number."""
        self.digest.update(data)
        self.size += len(data)
        self._parts += 1
        return self._parts


class Transcript:
    """Its methods return an Ending if the run must not go on."""

    def __init__(self, claim: do.Claim, state: bytes, runner: Runner, services: Services) -> None:
        self.position = 0  # events passed on
        self._claim = claim
        self._state = state
        self._runner = runner
        self._services = services
        self._name = ""
        self._lines: list[bytes] = []
        self._saved: wire.Checkpoint | None = None  # it comes after the lines

    def begin(self, run: Run, checkpoint: Checkpoint | None, tail_bytes: int) -> None:
        self._run = run
        self._started = do.node_time()
        self._announced = self._has_logged = False
        self._first_progress = self._progress = checkpoint.progress if checkpoint else None
        self._logged = (checkpoint.logged if checkpoint else 0) + tail_bytes
        self._artifacts = 0
        self._upload: _Upload | None = None

    @property
    def advanced(self) -> bool:
        """Whether the next attempt would start from somewhere else than this one did."""
        return self._progress != self._first_progress

    def announce(self) -> None:
        """Says that the attempt has started, unless something else has said so by now."""
        if not self._announced:
            self._pass_on()

    def add(self, name: str, lines: list[bytes]) -> None:
        if self._saved or (self._lines and name != self._name):
            self._pass_on()
        self._name = name
        self._lines += lines

    def take(self, frame: wire.Report) -> do.Ending | None:
        if type(frame) is wire.Checkpoint:
            self._checkpoint(frame)
        elif type(frame) is wire.Part:
            upload = self._begun_upload()
            self._store_part(upload, upload.add(frame.data), frame.data)
        elif type(frame) is wire.Artifact:
            return self._close_artifact(frame)
        return None

    def flush(self) -> do.Ending | None:
        if self._lines or self._saved:
            self._pass_on()
        if self._logged > (limit := self._services.limits.run_events):
            message = f"the run's events are past the limit of {limit:,} bytes"
            return do.Ending("failed", "too_large", message)
        return None

    def finish(self, frame: wire.Done) -> bytes:
        """Returns the state that the run leaves."""
        self._runner.submit(
            do.Settle(
                self._claim,
                self._run.id,
                do.Ending("done", result=frame.result),
                do.node_time(),
                self._started,
                frame.state,
                _letters(frame.sends) if frame.sends else (),
                release=not frame.more,
            )
        )
        self._state = frame.state or self._state
        return self._state

    def _checkpoint(self, frame: wire.Checkpoint) -> None:
        # Only the last of a row of checkpoints is written. One with sends stands alone, because
        # it can be refused.
        if (frame.sends or frame.name != self._name) and (self._lines or self._saved):
            self._pass_on()
        if frame.event is not None:
            self._name = frame.name
            self._lines.append(frame.event)
        if frame.state is None and self._saved:
            frame.state = self._saved.state
        self._saved = frame
        self._progress = frame.progress
        if frame.sends:
            self._pass_on()

    def _pass_on(self) -> None:
        lines, saved, save = self._lines, self._saved, None
        self._lines, self._saved = [], None
        data = b"\n".join(lines)
        self._logged += len(data)
        if saved:
            self._state = saved.state or self._state
            sends = _letters(saved.sends)
            save = do.Save(saved.state, saved.progress, sends, saved.mark, self._logged)
        self._runner.submit(
            do.Progress(
                self._claim,
                self._run.id,
                self.position,
                self._name,
                len(lines),
                data,
                do.node_time(),
                None if self._has_logged else self._started,
                save,
            )
        )
        self.position += len(lines)
        self._announced = True
        self._has_logged |= bool(lines)

    def _begun_upload(self) -> _Upload:
        if self._upload is None:
            self._artifacts += 1
            self._upload = _Upload(f"{self._claim.number}-{self._artifacts}")
        return self._upload

    def _store_part(self, upload: _Upload, number: int, data: bytes) -> None:
        part = Part(self._run.id, upload.name, number, data)
        self._runner.submit(do.Attach(self._claim, self._run.id, part))

    def _close_artifact(self, frame: wire.Artifact) -> do.Ending | None:
        upload, self._upload = self._begun_upload(), None
        if (upload.size, upload.digest.hexdigest()) != (frame.size, frame.sha256):
            message = f"the artifact {frame.name!r} changed while it was being read"
            return do.Ending("failed", "bad_artifact", message)
        url = self._services.links.artifact(self._claim.key, self._run.id, upload.name)
        facts = {"name": frame.name, "bytes": frame.size, "sha256": frame.sha256, "url": url}
        self._store_part(upload, 0, json.encode(facts))
        self.add(ARTIFACT, [json.encode(facts)])
        return None


def _letters(sends: Sequence[wire.Send]) -> list[do.Letter]:
    return [
        do.Letter(key_of(worker, session), do.new_id(), message, do.node_time())
        for worker, session, message in sends
    ]
