"""The rules for a handler that has called `resume`.

A retry that resumes skips the code between the logged yields. Any change to the state or any send
that this code made would be lost, so either one fails the run.
"""

from typing import Any

from ..errors import Violation
from ..values import Codec, decode_json
from ..wire import Logged
from .state_watch import StateWatch


class Resumption:
    def __init__(self, skipped: list[Logged], codec: Codec) -> None:
        self.skipped = skipped
        self.streaming = False  # there has been a yield since `logged_values` was called
        self._codec = codec
        self._asked: set[str] = set()
        self._watch: StateWatch | None = None
        self._early_sends = 0

    def logged_values(self, name: str) -> list[Any]:
        if self.streaming:
            if name in self._asked:
                raise Violation(
                    "bad_resume",
                    f"the handler called ctx.resume({name!r}) again after a yield, so after a "
                    "crash both calls would get all the events. Call it once, or put a checkpoint "
                    "between the calls.",
                )
            self.streaming = False
        self._asked.add(name)
        lines = b"\n".join(lines for _, named, lines, _ in self.skipped if named == name)
        values: list[Any] = decode_json(b"[%b]" % lines.replace(b"\n", b","))
        return values

    def checkpointed(self) -> None:
        self.skipped, self._asked, self._watch, self._early_sends = [], set(), None, 0

    def check(self, state: dict[Any, Any] | None, saved: bytes, sends: int) -> None:
        """Fails the run if the handler changed its state or sent a message between two yields.

        It is called at a yield, if the handler has read its state or has sends pending.
        """
        if not self.streaming and self._watch is None:
            self._early_sends = sends  # the code before the first yield runs in every attempt
        elif sends > self._early_sends:
            raise _unsaved("sent a message")
        elif state is not None and self._changed(state, saved):
            raise _unsaved("changed ctx.state")
        if state is not None and self._watch is None:
            self._watch = StateWatch(state, self._codec)

    def _changed(self, state: dict[Any, Any], saved: bytes) -> bool:
        if self._watch is None:
            return self._codec.pack(state, "ctx.state") != saved
        return self._watch.changed(state)


def _unsaved(action: str) -> Violation:
    return Violation(
        "unsaved_state",
        f"the handler called ctx.resume() and then {action} between two yields, which a crash "
        "would lose. Do that after the last yield, or commit it with the next event by yielding "
        "Event(data, checkpoint=progress).",
    )
