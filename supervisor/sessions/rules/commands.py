"""The changes that can be asked of the store. A command's outcome is what it "gives"."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from supervisord_lite.runtime import wire

from ...core.clocks import NodeTime, StoreTime
from ...core.records import Crashes, Part, Step, Tick
from ...core.run_logs import RunLog
from ...core.suspicion import Cohort
from .letters import Message, Sends

_LONG_RUN = 1.0  # seconds, beside which a short wait for the commit of its end does not matter


class Ending(Struct, frozen=True, gc=False):
    status: Literal["done", "failed", "cancelled"]
    reason: str = ""
    message: str = ""
    result: bytes = b""


CANCELLED = Ending("cancelled", "cancelled", "the run was cancelled")
CALLER_GONE = Ending("cancelled", "cancelled", "the run's caller lost its connection with its node")
DELETED = Ending("cancelled", "deleted", "the session was deleted")


class Crash(Struct, frozen=True, gc=False):
    """How an attempt broke off. With no `blame`, the run spends none of its budget."""

    blame: str | None = None  # what the run did, in words that its clients may see
    summary: str | None = None  # this and the traceback are for operators
    traceback: str | None = None
    raised: bool = False
    cohort: Cohort | None = None  # the run's new one, if it is now under suspicion


class Claim(NamedTuple):
    """An owner's right to write to a session."""

    key: str
    number: int

    def keys_with(self, sends: Sends | None) -> Sequence[str]:
        """The claimed session, and those that the sends go to."""
        return (self.key, *sends.keys) if sends else (self.key,)


class Command(Struct, gc=False):
    def keys(self) -> Sequence[str]:
        """The sessions that it must lock."""
        return ()

    def runs(self) -> Sequence[tuple[str, str]]:
        """The runs that it will look at, each with its session."""
        return ()

    def size(self) -> int:
        return 0

    def can_wait(self) -> bool:
        """Whether it may wait a few milliseconds to share a commit with other streams' events."""
        return False

    def when_store_is_full(self) -> Self | None:
        """If it can free space, or stop what fills it: how it goes ahead of commands that fail."""
        return None


class Accept(Command):
    """Puts messages in their mailboxes. Gives a Run or an Error for each that it tries."""

    messages: Sequence[Message]
    atomic: bool = False
    note_refusals: bool = True
    until_refused: bool = False  # those after the first that is refused are not tried

    def keys(self) -> Sequence[str]:
        return [message.key for message in self.messages]

    def runs(self) -> Sequence[tuple[str, str]]:
        return [(message.retry_of, message.key) for message in self.messages if message.retry_of]

    def size(self) -> int:
        return sum([len(message.body) for message in self.messages])


class SessionCommand(Command):
    key: str

    def keys(self) -> Sequence[str]:
        return (self.key,)


class RunCommand(SessionCommand):
    run: str | None

    def runs(self) -> Sequence[tuple[str, str]]:
        return ((self.run, self.key),) if self.run else ()


class Stop(RunCommand):
    """Ends that run or, with none named, the first `count` that are open. Gives those runs.

    If it is `gentle`, a run that is claimed is left for its owner to end, so `finally` can commit.
    """

    ending: Ending
    count: int = 1
    gentle: bool = False

    def when_store_is_full(self) -> Self:
        return replace(self, gentle=False)


class Delete(SessionCommand):
    """Stops the session's runs as `Stop` does, and forgets it if none is left. Gives a Deletion."""

    gentle: bool = False

    def when_store_is_full(self) -> Self:
        return replace(self, gentle=False)


class Deletion(NamedTuple):
    done: bool
    stopping: str | None = None  # a run that its owner has yet to end


class Expire(RunCommand):
    """Fails the run if it is past its deadline or its `run_timeout`."""

    def when_store_is_full(self) -> Self:
        return self


class Wake(SessionCommand):
    """Puts a parked run back in line, if its time has come."""


class Signal(RunCommand):
    """Stores a signal for that run or, with none named, the current one. Gives it, or an Error."""

    name: str
    value: bytes

    def size(self) -> int:
        return len(self.value)


class Fire(SessionCommand):
    """Turns the session's timers that are due into deliveries."""


class Notify(SessionCommand):
    """Applies the notices that are stored for the session."""


class Strike(Command):
    """Moves a schedule on from `seen` and sends its message. Gives False if another node has."""

    seen: Tick | None  # None: it is new
    tick: Tick | None  # None: it is to be forgotten
    message: Message | None = None

    def keys(self) -> Sequence[str]:
        return (self.message.key,) if self.message else ()

    def size(self) -> int:
        return len(self.message.body) if self.message else 0


class Deliver(SessionCommand):
    """Moves waiting deliveries into the mailbox. Gives True if it moved any."""

    orphaned: bool = False  # its worker has been removed, so they are moved in order to be failed


class Sweep(SessionCommand):
    """Removes a little of the session's runs that ended by then, or that were deleted."""

    before: StoreTime

    def when_store_is_full(self) -> Self:
        return self


class Retire(SessionCommand):
    """Deletes the session if it has been idle since then, and has nothing more to come."""

    since: StoreTime


class Discard(RunCommand):
    """Stops keeping a failed run for longer than its events."""

    def when_store_is_full(self) -> Self:
        return self


class KeepLog(RunCommand):
    """Adds to what the run has logged."""

    log: RunLog

    def size(self) -> int:
        return self.log.size


class KeepStack(RunCommand):
    """Notes where the run was when its time ran out."""

    stack: str


class OwnerCommand(Command):
    """A report from the node that claimed a run. It changes nothing unless that claim stands."""

    claim: Claim
    run: str

    def keys(self) -> Sequence[str]:
        return (self.claim.key,)

    def runs(self) -> Sequence[tuple[str, str]]:
        return ((self.run, self.claim.key),)

    def gives_up_claim(self) -> bool:
        return False


class Progress(OwnerCommand):
    """Logs events. A checkpoint commits with them, and with those before, or not at all."""

    position: int  # events logged under the claim before these
    name: str
    count: int
    data: bytes
    at: NodeTime
    started: NodeTime | None = None  # given until the attempt has logged an event
    checkpoint: wire.Checkpoint | None = None
    sends: Sends | None = None  # the checkpoint's
    log_bytes: int = 0  # of the run's events, with these
    step: str | None = None  # that the events belong to

    def keys(self) -> Sequence[str]:
        return self.claim.keys_with(self.sends)

    def runs(self) -> Sequence[tuple[str, str]]:
        return ((self.run, self.claim.key),) if self.started is not None or self.checkpoint else ()

    def can_wait(self) -> bool:
        return self.sends is None

    def size(self) -> int:
        if not (checkpoint := self.checkpoint):
            return len(self.data)
        saved = len(checkpoint.state or b"") + len(checkpoint.progress)
        return len(self.data) + saved + (self.sends.size if self.sends else 0)


class Attach(OwnerCommand):
    part: Part

    def size(self) -> int:
        return len(self.part.data)


class Rewind(OwnerCommand):
    void: wire.Void
    at: NodeTime


class StepCommand(OwnerCommand):
    """Gives Records, or None if it changed nothing because the claim no longer stands."""


class Records(NamedTuple):
    steps: Sequence[Step]
    next_due: float | None = None  # seconds until the first of the waits that go on times out


class Recall(StepCommand):
    """Gives the step of that name, if there is one."""

    name: str

    def runs(self) -> Sequence[tuple[str, str]]:
        return ()


class SaveSteps(StepCommand):
    steps: Sequence[Step]
    at: NodeTime
    is_first: bool  # of the attempt
    sends: Sends | None = None
    streams: bool = False  # they are about to log events

    def keys(self) -> Sequence[str]:
        return self.claim.keys_with(self.sends)

    def runs(self) -> Sequence[tuple[str, str]]:
        return ((self.run, self.claim.key),) if self.is_first or self.sends else ()

    def can_wait(self) -> bool:
        return self.streams

    def size(self) -> int:
        results = sum([len(step.result or b"") for step in self.steps])
        return results + (self.sends.size if self.sends else 0)


class Await(StepCommand):
    """Begins a wait if there is a new one, and gives those of the named waits that are over."""

    names: Collection[str]
    at: NodeTime
    turn: int
    new: Step | None = None
    seconds: float | None = None
    asks: Sends | None = None
    only_ending: bool = False  # all were looked at before, so only the answered or due are read

    def keys(self) -> Sequence[str]:
        return self.claim.keys_with(self.asks)

    def size(self) -> int:
        return self.asks.size if self.asks else 0


class Park(OwnerCommand):
    """Gives the claim up until one of these waits is over or, with none, for that many seconds."""

    names: Sequence[str]
    seconds: float
    at: NodeTime
    turn: int
    crashes: Crashes | None = None  # its record, if that has changed

    def gives_up_claim(self) -> bool:
        return True


class Settle(OwnerCommand):
    """Ends the run. Its state and sends commit only with `done`."""

    ending: Ending
    at: NodeTime
    started: NodeTime | None  # None: the run never reached a process under this claim
    state: bytes | None = None
    sends: Sends | None = None
    release: bool = True  # False: the attempt is still alive, and a Release will follow

    def can_wait(self) -> bool:
        return self.started is not None and self.at - self.started > _LONG_RUN

    def keys(self) -> Sequence[str]:
        return self.claim.keys_with(self.sends)

    def size(self) -> int:
        sent = self.sends.size if self.sends else 0
        return len(self.ending.result) + len(self.state or b"") + sent

    def gives_up_claim(self) -> bool:
        return self.release

    def when_store_is_full(self) -> Self | None:
        return self if self.ending.status == "cancelled" else None


class Retry(OwnerCommand):
    """Gives the claim up after a crash. Gives the run's Ending, if it is not tried again."""

    crash: Crash
    earlier: Crashes  # as they were when it was claimed
    got_further: bool
    at: NodeTime

    def gives_up_claim(self) -> bool:
        return True


class Release(OwnerCommand):
    """Gives the claim up, and keeps the session's place in line. No attempt may be alive."""

    started: bool = True  # the run may have reached a process under this claim
    ending: Ending | None = None  # if the run can't go on, because of the store

    def gives_up_claim(self) -> bool:
        return True
