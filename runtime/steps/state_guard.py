"""Notices a step that changes `ctx.state`. A later pass skips the step, and would lose the change.

Code outside steps may change the state while a step runs concurrently, and that must not be blamed
on the step. So the guard is on only while no such code is known to run. It is turned on when a step
begins with no other call open, or when any step reads `ctx.state`. It is turned off when a call
returns to code outside steps, or when such code reads the state.
"""

from ..errors import Violation
from ..journal import Journal
from ..recovery.state_watch import StateWatch


class StateGuard:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._watch: StateWatch | None = None

    def turn_on(self) -> None:
        if self._watch is None and (state := self._journal.loaded_state) is not None:
            self._watch = StateWatch(state, self._journal.codec)

    def turn_off(self) -> None:
        self._watch = None

    def check(self, step: str) -> None:
        if self._watch is not None and self._watch.changed(self._journal.state):
            raise changed_state(step)


def changed_state(step: str) -> Violation:
    return Violation(
        "unsaved_state",
        f"the step {step!r} changed ctx.state, and a later attempt would skip the step and lose "
        "that. Return the value, and change the state outside the step.",
    )
