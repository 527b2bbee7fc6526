"""Turns what one attempt does into frames, holding it to the rules of replay and resume."""

import hashlib
import io
import os
from pathlib import Path
from typing import Any, Protocol

from . import wire
from .replay import Tail
from .signals import ARTIFACT, RESERVED, REWIND, TOKEN, Event, Violation
from .unsaved import StateWatch
from .values import Codec, decode_json, too_large, unpack_state

_PART = 2**18


class Link(Protocol):
    """The way up to the supervisor."""

    def event(self, use: wire.Use, data: bytes) -> None: ...

    def send(self, frame: wire.Report) -> None: ...


class Journal:
    def __init__(
        self,
        link: Link,
        codec: Codec,
        slot: int,
        state: bytes,
        progress: bytes | None,
        tail: list[wire.Logged],
    ) -> None:
        self.cancelled = False
        self.logged = 0  # events sent up
        self.saved_state = state
        self._link = link
        self._codec = codec
        self._slot = slot
        self._use = wire.Use(slot, TOKEN)
        self._state: dict[Any, Any] | None = None  # decoded on first use
        self._progress = progress
        self._sends: list[wire.Send] = []
        self._tail = Tail.of(tail)
        self._resumed: list[wire.Logged] | None = None  # what resume() skipped, once it is called
        self._streaming = False  # there has been a yield since resume()
        self._watch: StateWatch | None = None
        self._settled_sends = 0

    @property
    def state(self) -> dict[Any, Any]:
        if self._state is None:
            self._state = unpack_state(self.saved_state)
        return self._state

    def replace_state(self, state: object) -> None:
        if not isinstance(state, dict):
            raise Violation("unstorable", f"ctx.state must be a dict, not {type(state).__name__}")
        self._state = state

    @property
    def progress(self) -> Any:
        return None if self._progress is None else unpack_state(self._progress)

    def emit(self, item: Any) -> None:
        """Logs what the handler yielded."""
        name, progress = TOKEN, None
        if type(item) is Event:
            item, name, progress = item.data, item.name, item.checkpoint
        if name != self._use.name:
            self._use = wire.Use(self._slot, _checked_name(name))
        codec = self._codec
        data = codec.json(item, "event", codec.event)
        if self._tail:
            self._tail.match(name, data)
            if progress is not None:
                self.checkpoint(progress)
            return
        if progress is not None:
            self.checkpoint(progress, data)
        else:
            if self._resumed is not None:
                if self._state is not None or self._sends:
                    self._check_saved()
                self._streaming = True
            self._link.event(self._use, data)
        self.logged += 1

    def checkpoint(self, progress: Any, event: bytes | None = None) -> None:
        packed = self._codec.pack(progress, "progress")
        state, sends = self._take_changes()
        self._progress = packed
        self._link.send(
            wire.Checkpoint(
                self._slot, state, packed, sends, self._tail.first_id, self._use.name, event
            )
        )
        if self._resumed is not None:
            self._resumed, self._watch = [], None
            self._streaming |= event is not None

    def resume(self, name: str) -> list[Any]:
        if self._resumed is None or self._streaming:
            self._resumed = list(self._tail)
            self._tail.clear()
        if self._watch is not None:
            self._check_saved()
        self._streaming = False
        lines = (data for _, logged_name, data in self._resumed if logged_name == name)
        said: list[Any] = decode_json(b"[%b]" % b",".join(lines))
        return said

    def rewind(self, run: str) -> None:
        looked_at = self._resumed if self._resumed and not self._streaming else self._tail
        if looked_at:
            data = self._codec.json({"run": run, "from": looked_at[0][0]}, "event", 1000)
            self._link.event(wire.Use(self._slot, REWIND), data)
            self.logged += 1
            looked_at.clear()

    def send(self, worker: str, session: str, message: Any) -> None:
        self._codec.check_session_name(session)
        data = self._codec.json(message, "message", self._codec.message)
        self._sends.append((ascii(worker)[1:-1], session, data))

    def attach(self, source: str | os.PathLike[str] | bytes, name: str) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= 255 and name.isprintable()):
            raise Violation("unstorable", f"{name!r} is not a file name of 1 to 255 characters")
        is_path = isinstance(source, str | os.PathLike)
        with Path(source).open("rb") if is_path else io.BytesIO(source) as file:  # type: ignore[arg-type]
            size = file.seek(0, os.SEEK_END)
            if size > self._codec.artifact:
                raise too_large(f"artifact {name!r}", size, self._codec.artifact)
            file.seek(0)
            digest = hashlib.sha256()
            while part := file.read(_PART):
                digest.update(part)
                if not self._tail:
                    self._link.send(wire.Part(self._slot, part))
        if self._tail:
            facts = {"name": name, "bytes": size, "sha256": digest.hexdigest()}
            self._tail.match(ARTIFACT, self._codec.json(facts, "event", self._codec.event))
        else:
            self._link.send(wire.Artifact(self._slot, name, size, digest.hexdigest()))
            self.logged += 1

    def heartbeat(self) -> None:
        self._link.send(wire.Heartbeat(self._slot))

    def finish(self, result: Any) -> wire.Done:
        self._tail.check_spent()
        data = self._codec.json(result, "result", self._codec.event)
        return wire.Done(self._slot, data, *self._take_changes())

    def _take_changes(self) -> tuple[bytes | None, list[wire.Send]]:
        changed = None
        if self._state is not None:
            packed = self._codec.pack(self._state, "ctx.state")
            if packed != self.saved_state:
                self.saved_state = changed = packed
        sends, self._sends, self._settled_sends = self._sends, [], 0
        return changed, sends

    def _check_saved(self) -> None:
        """A resumed attempt skips the code between the logged events, and all that it changed."""
        if not self._streaming and self._watch is None:
            # The code before the first yield runs in every attempt.
            self._settled_sends = len(self._sends)
            if self._state is not None:
                self._watch = StateWatch(self._state, self._codec)
        elif len(self._sends) > self._settled_sends:
            raise _unsaved("sent a message")
        elif self._watch is not None:
            if self._watch.changed(self.state):
                raise _unsaved("changed ctx.state")
        elif self._state is not None:
            if self._codec.pack(self._state, "ctx.state") != self.saved_state:
                raise _unsaved("changed ctx.state")
            self._watch = StateWatch(self._state, self._codec)


def _unsaved(deed: str) -> Violation:
    return Violation(
        "unsaved_state",
        f"the handler called ctx.resume() and then {deed} between two yields, which a crash "
        "would lose. Do that after the last yield, or follow it with ctx.checkpoint().",
    )


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 100 and name.isprintable()):
        problem = "must be 1 to 100 printable characters"
    elif name != name.strip():
        problem = "can't begin or end with a space"
    elif name in RESERVED:
        problem = "is one that the supervisor keeps for itself"
    else:
        return name
    raise Violation("unstorable", f"the event name {name!r} {problem}")
