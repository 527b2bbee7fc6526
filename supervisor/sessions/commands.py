"""The changes that can be asked of the store. The ledger decides what each comes to."""

import os
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from ..core.clocks import NodeTime, StoreTime
from ..core.records import Part


def node_time() -> NodeTime:
    return NodeTime(time.time())


def new_id() -> str:
    """Unique, and close to its neighbours in an index. Nothing depends on the order."""
    return f"{time.time_ns() >> 16:012x}{os.urandom(8).hex()}"


class Letter(Struct, gc=False):
    """A message on its way into a mailbox."""

    key: str
    run: str
    message: bytes
    accepted: NodeTime | None
    idempotency: str | None = None
    timeout: float | None = None
    deadline: float | None = None  # the caller's own absolute time
    revives: str | None = None  # the dead letter whose checkpoint it starts from


class Ending(Struct, frozen=True, gc=False):
    status: Literal["done", "failed", "cancelled"]
    reason: str = ""
    message: str = ""
    result: bytes = b""


CANCELLED = Ending("cancelled", "cancelled", "the run was cancelled")
DELETED = Ending("cancelled", "deleted", "the session was deleted")
OVERDUE = Ending("failed", "deadline", "the run's deadline has passed")


class Claim(NamedTuple):
    """An owner's right to write to a session."""

    key: str
    number: int


class Save(Struct, gc=False):
    """A checkpoint. It commits with the events before it, or not at all."""

    state: bytes | None
    progress: bytes
    sends: Sequence[Letter]
    mark: int | None  # None: the end of the log
    logged: int


class Command(Struct, gc=False):
    def keys(self) -> Sequence[str]:
        """The sessions it must lock."""
        return ()

    def runs(self) -> Sequence[tuple[str, str]]:
        """The runs it will look at, each with its session."""
        return ()

    def size(self) -> int:
        return 0

    @property
    def more_follows(self) -> bool:
        """Whether another is likely to come sooner than a commit would take."""
        return False


class Accept(Command):
    """Comes to a Run or an Error for each letter."""

    letters: Sequence[Letter]
    atomic: bool = False
    note_refusals: bool = True

    def keys(self) -> Sequence[str]:
        return [letter.key for letter in self.letters]

    def runs(self) -> Sequence[tuple[str, str]]:
        return [(letter.revives, letter.key) for letter in self.letters if letter.revives]

    def size(self) -> int:
        return _size(self.letters)


class SessionCommand(Command):
    key: str

    def keys(self) -> Sequence[str]:
        return (self.key,)


class Stop(SessionCommand):
    """Ends one run, or the first `count` that are open. Comes to those runs.

    One that is under way is left for its owner to end if the stop is `gentle`.
    """

    ending: Ending
    run: str | None = None
    count: int = 1
    gentle: bool = False

    def runs(self) -> Sequence[tuple[str, str]]:
        return ((self.run, self.key),) if self.run else ()


class Forget(SessionCommand):
    """Comes to whether it did: a session with open runs is left as it is."""


class Sweep(SessionCommand):
    """Removes a little of what has expired."""

    before: StoreTime


class OwnerCommand(Command):
    """It changes nothing unless its claim still stands."""

    claim: Claim
    run: str

    def keys(self) -> Sequence[str]:
        return (self.claim.key,)

    def runs(self) -> Sequence[tuple[str, str]]:
        return ((self.run, self.claim.key),)


class Progress(OwnerCommand):
    position: int  # events logged under the claim before these
    name: str
    count: int
    data: bytes
    at: NodeTime
    started: NodeTime | None = None  # given until the attempt has logged an event
    save: Save | None = None

    def keys(self) -> Sequence[str]:
        return _keys(self.claim, self.save.sends) if self.save else (self.claim.key,)

    def runs(self) -> Sequence[tuple[str, str]]:
        return ((self.run, self.claim.key),) if self.started is not None or self.save else ()

    def size(self) -> int:
        if not (save := self.save):
            return len(self.data)
        return len(self.data) + len(save.state or b"") + len(save.progress) + _size(save.sends)


class Attach(OwnerCommand):
    part: Part

    def size(self) -> int:
        return len(self.part.data)


class Settle(OwnerCommand):
    ending: Ending
    at: NodeTime
    started: NodeTime | None = None
    state: bytes | None = None
    sends: Sequence[Letter] = ()
    release: bool = True

    @property
    def more_follows(self) -> bool:
        return not self.release and self.ending.status == "done"

    def keys(self) -> Sequence[str]:
        return _keys(self.claim, self.sends)

    def size(self) -> int:
        return len(self.ending.result) + len(self.state or b"") + _size(self.sends)


class Retry(OwnerCommand):
    """Trades the claim for a new one, on what the store holds now."""

    streak: int


class Release(OwnerCommand):
    """Gives the session up, and keeps its place in line. No attempt may be alive."""

    unstarted: bool = False


def _keys(claim: Claim, sends: Sequence[Letter]) -> Sequence[str]:
    return (claim.key, *(letter.key for letter in sends)) if sends else (claim.key,)


def _size(letters: Sequence[Letter]) -> int:
    return sum(len(letter.message) for letter in letters) if letters else 0
