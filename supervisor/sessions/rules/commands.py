"""The commands: every change that can be asked of the store.

A command is plain data, and transaction.py passes each to its rule. Where a docstring here says
"Returns", it describes the command's outcome, which its sender gets after the commit.
"""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from supervisord_lite.runtime import wire

from ...core.clocks import NodeTime, StoreTime
from ...core.records import Crashes, Part, Step, Tick
from ...core.run_logs import RunLog
from ...core.suspicion import Cohort
from .messages import Message, Sends

_LONG_RUN = 1.0  # seconds; the end of a longer run may wait briefly to share a commit


class Ending(Struct, frozen=True, gc=False):
    status: Literal["done", "failed", "cancelled"]
    reason: str = ""
    message: str = ""
    result: bytes = b""


CANCELLED = Ending("cancelled", "cancelled", "the run was cancelled")
CALLER_GONE = Ending("cancelled", "cancelled", "the run's caller lost its connection with its node")
DELETED = Ending("cancelled", "deleted", "the session was deleted")


class Crash(Struct, frozen=True, gc=False):
    """How an attempt crashed. If `blame` is None, the run's restart budget is not charged."""

    blame: str | None = None  # what the run did, in words that its clients may see
    summary: str | None = None  # this and the traceback are for operators
    traceback: str | None = None
    raised: bool = False
    cohort: Cohort | None = None  # the run's new cohort, if it is now suspected of a crash


class Claim(NamedTuple):
    """An owner's right to write to a session."""

    key: str
    number: int

    def keys_with(self, sends: Sends | None) -> Sequence[str]:
        """The claimed session, and those that the sends go to."""
        return (self.key, *sends.keys) if sends else (self.key,)


class Command(Struct, gc=False):
    def keys(self) -> Sequence[str]:
        """The sessions that the command must lock."""
        return ()

    def runs(self) -> Sequence[tuple[str, str]]:
        """The runs that the command reads, as pairs of a run's id and its session's key."""
        return ()

    def size(self) -> int:
        return 0

    def can_wait(self) -> bool:
        """Whether the command may wait a few milliseconds to share a commit with other events."""
        return False

    def when_store_is_full(self) -> Self | None:
        """If the command can free a full disk or stop what fills it, the form to commit first."""
        return None


class Accept(Command):
    """Puts messages in their mailboxes. Returns a Run or an Error for each message tried."""

    messages: Sequence[Message]
    atomic: bool = False
    note_refusals: bool = True
    until_refused: bool = False  # stop at the first message that is refused
    only_repeats: bool = False  # refuse as MailboxFull each message that repeats no earlier one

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
    """Ends that run or, with none named, the first `count` open runs. Returns those runs.

    With `gentle`, a claimed run is only marked, and its owner ends it. That lets the handler's
    `finally` blocks commit their work.
    """

    ending: Ending
    count: int = 1
    gentle: bool = False

    def when_store_is_full(self) -> Self:
        return replace(self, gentle=False)


class Delete(SessionCommand):
    """Stops runs as `Stop` does, and deletes the session once none is open. Returns a Deletion."""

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
    """Makes a parked run claimable again, if its wake-up time has come."""


class Signal(RunCommand):
    """Stores a signal for that run, or else for the current one. Returns the run, or an Error."""

    name: str
    value: bytes

    def size(self) -> int:
        return len(self.value)


class FireTimers(SessionCommand):
    """Turns the session's timers that are due into deliveries."""


class Notify(SessionCommand):
    """Applies the notices that are stored for the session."""


class FireTick(Command):
    """Advances a schedule to `tick` and sends its message. Returns False if another node has."""

    seen: Tick | None  # None if the schedule is new
    tick: Tick | None  # None if the schedule is to be removed
    message: Message | None = None

    def keys(self) -> Sequence[str]:
        return (self.message.key,) if self.message else ()

    def size(self) -> int:
        return len(self.message.body) if self.message else 0


class Deliver(SessionCommand):
    """Moves waiting deliveries into the mailbox. Returns True if it moved any."""

    orphaned: bool = False  # the worker was removed, so move them only to fail them


class Sweep(SessionCommand):
    """Removes a few of the session's runs that ended by `before`, or that were deleted."""

    before: StoreTime

    def when_store_is_full(self) -> Self:
        return self


class Retire(SessionCommand):
    """Deletes the session if it has been idle since `since`, and has no timer or dead letter."""

    since: StoreTime


class Discard(RunCommand):
    """Discards a dead letter, so that the failed run is removed when its events expire."""

    def when_store_is_full(self) -> Self:
        return self


class KeepLog(RunCommand):
    """Appends lines to the run's stored log output."""

    log: RunLog

    def size(self) -> int:
        return self.log.size


class KeepStack(RunCommand):
    """Stores the stack that the run had when it timed out."""

    stack: str


class OwnerCommand(Command):
    """A report from the node that claimed a run.

    It is ignored unless the claim is still current.
    """

    claim: Claim
    run: str

    def keys(self) -> Sequence[str]:
        return (self.claim.key,)

    def runs(self) -> Sequence[tuple[str, str]]:
        return ((self.run, self.claim.key),)

    def gives_up_claim(self) -> bool:
        return False


class Progress(OwnerCommand):
    """Logs events. A checkpoint commits only if these and all earlier events do."""

    position: int  # events logged under the claim before these
    name: str
    count: int
    data: bytes
    at: NodeTime
    started: NodeTime | None = None  # the attempt's start, sent until it has logged an event
    checkpoint: wire.Checkpoint | None = None
    sends: Sends | None = None  # the sends that commit with the checkpoint
    log_bytes: int = 0  # the total size of the run's events, including these
    step: str | None = None  # the step that the events belong to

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
    """A report about steps or waits. Returns Records, or None if the claim has been lost."""


class Records(NamedTuple):
    steps: Sequence[Step]
    next_due: float | None = None  # seconds until the first unfinished wait is due


class Recall(StepCommand):
    """Returns the step of that name, if there is one."""

    name: str

    def runs(self) -> Sequence[tuple[str, str]]:
        return ()


class SaveSteps(StepCommand):
    steps: Sequence[Step]
    at: NodeTime
    is_first: bool  # whether this is the attempt's first SaveSteps
    sends: Sends | None = None
    streams: bool = False  # whether the steps are about to log events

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
    """Begins the wait `new`, if given, and returns those of the named waits that have ended."""

    names: Collection[str]
    at: NodeTime
    turn: int
    new: Step | None = None
    seconds: float | None = None
    asks: Sends | None = None
    only_ending: bool = False  # all were polled before, so read only the answered or due waits

    def keys(self) -> Sequence[str]:
        return self.claim.keys_with(self.asks)

    def size(self) -> int:
        return self.asks.size if self.asks else 0


class Park(OwnerCommand):
    """Releases the claim and parks the run: until a named wait ends, or else for `seconds`."""

    names: Sequence[str]
    seconds: float
    at: NodeTime
    turn: int
    crashes: Crashes | None = None  # the run's crash record, if it has changed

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
    """Releases the claim after a crash. Returns the run's Ending, if it is not to be retried."""

    crash: Crash
    earlier: Crashes  # the run's crash record when it was claimed
    got_further: bool
    at: NodeTime

    def gives_up_claim(self) -> bool:
        return True


class Release(OwnerCommand):
    """Releases the claim and keeps the session's place in line. The attempt must have ended."""

    started: bool = True  # the run may have reached a process under this claim
    ending: Ending | None = None  # set if the run must fail because of a store error

    def gives_up_claim(self) -> bool:
        return True
