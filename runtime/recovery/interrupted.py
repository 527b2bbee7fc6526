"""The events of steps that did not finish, because of a crash or of an exception.

Clients already have those events, so they are voided only when that becomes necessary: when such a
step runs again, and logs something new or finishes without having called `resume`. Then one rewind
voids the events of all interrupted steps. A step that resumes after that rewind logs its events
again. If a step has raised in this pass, its events are voided before anything else is logged,
since it may never be called again.
"""

from collections.abc import Collection

from .replay import standing_in

type Events = list[tuple[str, bytes]]  # each a name and its JSON


class Interrupted:
    def __init__(self, log: bytes | str, unfinished: Collection[str]) -> None:
        self.events: dict[str, Events] = {}  # keyed by the step's name
        # For each step whose events are not yet voided, a lower bound on their ids.
        self._standing: dict[str, int] = {}
        self._raised: set[str] = set()
        for first_id, name, lines, step in standing_in(log) if unfinished else ():
            if step in unfinished and step is not None:
                self.events.setdefault(step, []).extend((name, one) for one in lines.split(b"\n"))
                self._standing.setdefault(step, first_id)

    def add(self, step: str, events: Events, since: int) -> None:
        """Records the events of a step that has raised in this pass.

        None has an id below `since`.
        """
        self.events[step], self._standing[step] = events, since
        self._raised.add(step)

    def resume(self, step: str) -> tuple[Events, int | None]:
        """Removes and returns the step's events, with their lowest id, or None if voided."""
        self._raised.discard(step)
        return self.events.pop(step, []), self._standing.pop(step, None)

    def to_void_before(self, step: str | None) -> dict[str, int]:
        """Returns the steps whose events must be voided before `step` continues without resuming.

        Each comes with its lowest event id. The caller must void them, as they are forgotten here.
        """
        to_void: dict[str, int] = {}
        if self._raised or step in self._standing:
            to_void, self._standing, self._raised = self._standing, {}, set()
        self.events.pop(step or "", None)
        return to_void
