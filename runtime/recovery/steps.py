"""Decides which call gets which stored result, and detects a name that is used twice.

A pass is given the records that came after its checkpoint. A call with one of those names gets that
record, in whatever order the calls come, so steps can be concurrent, added or removed. Records from
before the checkpoint stay in the store, and are fetched by name. That keeps a long loop's passes
short.

A call with the name of a record from before the checkpoint is one of two things. It may be the same
call, made by code above the handler's loop, which runs in every pass. Or it may be a later
iteration of the loop that reuses the name by mistake, and must never get the old result.
`_is_the_same_call` tries to tell them apart. Where it can't, the call gets the result
provisionally. Before the pass stores anything new, it must then reach one of the records that it
was given, which confirms that an earlier pass took the same path.
"""

from collections import defaultdict

from .. import wire
from ..errors import Violation
from ..values import check_name
from ..wire import UNFINISHED, Kind, Step
from .rows import rows_in


class Steps:
    def __init__(self, start: wire.Start, most: int) -> None:
        #: Whether the handler has read `ctx.progress` and `ctx.state`. Either lets it skip ahead to
        #: its checkpoint, after which an old name may be a mistake.
        self.saw_progress = self.saw_state = False
        self.unfinished: set[str] = set()
        self.sends: list[Step] = []  # the records of sends that earlier passes have delivered
        self._most = most
        self._next_number = start.next_step
        self._has_earlier = start.has_earlier_steps
        self._ahead: dict[str, Step] = {}  # records that this pass has yet to reach
        self._inner: dict[str, list[str]] = defaultdict(list)  # each finished step's inner steps
        self._used: set[str] = set()
        self._open: set[str] = set()  # calls that have not returned
        self._raised: set[str] = set()  # calls that raised, whose names may be used again
        self._provisional: str | None = None
        if start.steps:
            self._load({row[0]: Step(*row) for row in rows_in(start.steps)})
        self._was_given_any = bool(self._ahead)

    def use(self, name: str) -> Step | None:
        """Marks the name as used, and returns its record if this pass was given one."""
        check_name(name, "step name", 200)
        if name in self._used:
            raise _duplicate(name)
        self._used.add(name)
        self._open.add(name)
        if record := self._ahead.pop(name, None):
            self._provisional = None
        return record

    def is_ahead(self, name: str) -> bool:
        """Whether the pass was given a finished record of that name, and has yet to use it."""
        return name in self._ahead and name not in self.unfinished

    def may_be_stored(self, name: str) -> bool:
        """Whether the store may have a record that this pass was not given."""
        return self._has_earlier or name in self._raised

    def check_earlier(self, record: Step, parent: str | None) -> None:
        """Raises `duplicate_step` unless the call may use this record, fetched from the store."""
        raised = record.kind == "step" and record.status != "done"
        if raised or record.name in self._raised or self._is_the_same_call(record, parent):
            return
        if not self._ahead:
            raise _duplicate(record.name)
        self._provisional = record.name

    def check_may_store(self) -> None:
        """Raises if a result was given provisionally, and nothing has confirmed it since."""
        if self._provisional:
            raise _duplicate(self._provisional)

    def check_kind(self, record: Step, kind: Kind) -> None:
        if record.kind != kind:
            raise _duplicate(record.name)

    def new_number(self) -> int:
        self.check_may_store()
        if self._next_number >= self._most:
            limit = f"{self._most:,} steps and waits (limits.steps)"
            advice = "let it go on in a new run, with ctx.send()"
            raise Violation("too_large", f"the run is past the limit of {limit}; {advice}")
        self._next_number += 1
        return self._next_number - 1

    def returned(self, name: str) -> None:
        """Marks a call as returned. Its name stays used, and so do those of its inner steps."""
        self._open.discard(name)
        for inner in self._inner.pop(name, ()):
            self._used.add(inner)
            self.returned(inner)

    def raised(self, names: list[str]) -> None:
        """Frees the name of a call that raised, and those of the steps that it called."""
        self._open.difference_update(names)
        self._used.difference_update(names)
        self._raised.update(names)

    def for_a_checkpoint(self) -> tuple[int, list[str]]:
        """Returns the records that a pass from here needs: a first number, and more by name."""
        self.check_may_store()
        ahead = [name for name, record in self._ahead.items() if record.status != "running"]
        return self._next_number, [*ahead, *self._open]

    def _load(self, records: dict[str, Step]) -> None:
        for name, record in records.items():
            parent = records.get(record.parent or "")
            if record.status in UNFINISHED:
                self.unfinished.add(name)
            if record.kind == "sends":
                self.sends.append(record)
            elif parent and parent.status == "done":
                self._inner[parent.name].append(name)
            elif record.status != "interrupted" and not (parent and parent.status == "failed"):
                self._ahead[name] = record

    def _is_the_same_call(self, record: Step, parent: str | None) -> bool:
        if parent is not None and parent == record.parent:
            return True  # the step that had called it is being called again
        if self.saw_progress:
            return False
        # A loop can keep its place in the state, but most handlers read that for other reasons.
        return not self.saw_state or not (self._was_given_any or record.kind == "signal")


def _duplicate(name: str) -> Violation:
    return Violation(
        "duplicate_step",
        f"the run has already used the name {name!r}. Each step and wait needs its own, such as "
        'f"turn-{i}" in a loop. One that every pass calls must come before ctx.progress or '
        "ctx.state is read.",
    )
