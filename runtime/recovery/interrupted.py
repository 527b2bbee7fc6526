"""The events of steps that did not finish, because of a crash or of an exception.

Clients have those events, and they stand until it is clear that they must go: when such a step logs
something new or finishes without having resumed. Then one rewind voids those of all interrupted
steps. A step that resumes after that logs its own again. The events of a step that has just raised
are voided before anything else is logged, as it may never be called again.
"""

from collections.abc import Collection

from .replay import standing_in

type Events = list[tuple[str, bytes]]  # each a name and its JSON


class Interrupted:
    def __init__(self, log: bytes | str, unfinished: Collection[str]) -> None:
        self.events: dict[str, Events] = {}  # by step
        self._standing: dict[str, int] = {}  # of those that clients have, the lowest possible id
        self._raised: set[str] = set()
        for first_id, name, lines, step in standing_in(log) if unfinished else ():
            if step in unfinished and step is not None:
                self.events.setdefault(step, []).extend((name, one) for one in lines.split(b"\n"))
                self._standing.setdefault(step, first_id)

    def add(self, step: str, events: Events, since: int) -> None:
        """Takes the events of a step that has raised in this pass."""
        self.events[step], self._standing[step] = events, since
        self._raised.add(step)

    def resume(self, step: str) -> tuple[Events, int | None]:
        """Hands the step's events back, with their lowest id unless they have been voided."""
        self._raised.discard(step)
        return self.events.pop(step, []), self._standing.pop(step, None)

    def to_void_before(self, step: str | None) -> dict[str, int]:
        """The steps whose events must go before this one goes on without resuming."""
        doomed: dict[str, int] = {}
        if self._raised or step in self._standing:
            doomed, self._standing, self._raised = self._standing, {}, set()
        self.events.pop(step or "", None)
        return doomed
