"""What the store keeps. A session's key is "worker/name"."""

import sys

from msgspec import Struct
from msgspec.structs import replace

from supervisord_lite.runtime import wire

from .clocks import NodeTime, StoreTime
from .lifecycles import RunStatus
from .suspicion import Cohort

# What a parked run may be waiting for, besides its own waits. Only the time ends these two.
BACKOFF, RETRY = "backoff", "retry"


class Session(Struct, gc=False):
    key: str
    worker: str
    version: int = 0  # counts the writes, so that an older copy can be told from a newer
    # The log holds the ids in [first_id, next_id), and the runs are numbered likewise.
    first_id: int = 0
    next_id: int = 0
    first_seq: int = 0
    next_seq: int = 0
    open_seq: int = 0  # every run before this one has ended
    pending: int = 0  # runs that have not ended
    pending_bytes: int = 0
    handled: int = 0
    restarts: int = 0
    state_version: int = 0  # 0: no state
    # The node that may run the session, under a claim whose number is never given out again.
    owner: str | None = None
    claim: int = 0
    revoked: bool = False  # the owner may write no more, but its attempt may still be alive
    position: int = 0  # events logged under this claim
    cancelling: str | None = None  # the run that the owner must stop
    # Sessions of one priority are claimed in the order of `runnable_at`. While `waiting_for` is
    # set, the first open run is parked, and `runnable_at` is the latest time to wake it.
    runnable_at: StoreTime | None = None
    waiting_for: str | None = None
    sweep_at: StoreTime | None = None  # when the oldest run that is kept ended
    job: bool = False  # it was made for one message, and is removed with its events
    has_deliveries: bool = False  # the mailbox is full, and deliveries wait for room in it
    wakeups: int = 0  # counts the signals and answers that have come for its runs' waits
    timers: int = 0  # its delayed sends and runs that are not yet due
    timer_bytes: int = 0
    priority: int = 0  # the highest among its open runs
    outranked: int = 0  # its open runs that have a lower one
    used_at: StoreTime | None = None  # when one of its runs was last accepted or ended

    @property
    def name(self) -> str:
        return name_of(self.key)

    @property
    def is_parked(self) -> bool:
        """As users see it: a run that is backing off is shown as waiting."""
        return self.waiting_for not in (None, BACKOFF)

    @property
    def exists(self) -> bool:
        return self.next_seq > self.first_seq

    @property
    def claimable(self) -> bool:
        return self.pending > 0 and self.owner is None and self.waiting_for is None

    @property
    def waiting(self) -> int:
        """The messages in its mailbox. A run that is claimed or parked has left the mailbox."""
        has_left = self.waiting_for is not None or (self.owner is not None and not self.revoked)
        return max(self.pending - has_left, 0)

    def room(self, mailbox: int) -> int:
        """How many more messages fit in a mailbox of that size. Deliveries have the first pick."""
        return 0 if self.has_deliveries else mailbox - self.waiting

    def has(self, run: Run) -> bool:
        """A deleted session's runs stay in the store until retention reaches them."""
        return run.key == self.key and run.seq >= self.first_seq

    def has_events_of(self, run: Run) -> bool:
        """A failed run is kept for longer than its events. Its idempotency key goes with those."""
        return self.has(run) and (run.last_id is None or run.last_id >= self.first_id)


class Run(Struct, gc=False):
    id: str
    key: str
    seq: int
    size: int  # of the message
    idempotency: str | None = None
    digest: bytes | None = None  # of the message, if it has an idempotency key
    retry_of: str | None = None  # the dead letter that it was made from
    deadline: StoreTime | None = None  # the caller's
    accepted: NodeTime | None = None
    submitted: StoreTime | None = None
    due_at: StoreTime | None = None  # if it was sent with a delay
    asker: str | None = None  # the session whose run waits for its result
    caller: str | None = None  # the node of the one client that can read it, if there is only one
    priority: int = 0
    traceparent: str | None = None
    # The fields from here on change.
    status: RunStatus = "waiting"
    attempts: int = 0
    times_out_at: StoreTime | None = None  # by `run_timeout`, from its first attempt
    first_id: int | None = None
    last_id: int | None = None
    dead: bool = False  # listed as a dead letter
    error: bytes | None = None  # the data of its `failed` event, until `keep_failed` has passed
    retried_as: str | None = None
    started: NodeTime | None = None
    finished: NodeTime | None = None
    claimed: StoreTime | None = None
    settled: StoreTime | None = None
    has_steps: bool = False  # or waits, or signals
    waking: bool = False  # it was parked by a wait, so its next pass is not a new attempt

    @property
    def ended(self) -> bool:
        return self.last_id is not None


class Outcome(Struct, gc=False):
    """A run as the caller who waits for its result sees it."""

    run: str
    key: str
    status: RunStatus
    last_id: int | None  # None: it has not ended
    size: int | None  # of its terminal event's data, if that is kept
    data: bytes | None


class Checkpoint(Struct, gc=False):
    run: str
    progress: bytes
    tail_from: int  # the run's events from this id on came after it
    logged: int  # bytes of events before it
    steps_from: int = 0  # the run's steps from this number on came after it
    steps_ahead: bytes | None = None  # and so did those in this JSON list of names


class Step(Struct, gc=False):
    """A step or a wait of a run."""

    run: str
    name: str
    number: int
    kind: wire.Kind
    status: wire.Status
    parent: str | None = None
    turn: int = 0  # it rises in the order that a run's steps finish
    first_id: int | None = None  # none of its events has a lower one; None: it has none to void
    due_at: StoreTime | None = None
    answered: bool = False  # the signal or the results came while it waited
    started: NodeTime | None = None
    finished: NodeTime | None = None
    result: bytes | None = None  # or the error

    @property
    def for_the_handler(self) -> wire.Step:
        return wire.Step(
            self.name, self.number, self.kind, self.status, self.parent, self.result, self.turn
        )


class Signal(Struct, gc=False):
    """One that its run has yet to take."""

    run: str
    name: str
    received_at: StoreTime
    value: bytes


class Ask(Struct, gc=False):
    """One message of an ask or a map, and in time its answer. It belongs to the run that asked."""

    run: str  # the one that the message becomes
    key: str
    asker: str  # the run
    asker_key: str
    name: str  # of the wait
    place: int
    status: str = "open"  # then the run's ending, or "abandoned"
    answer: bytes | None = None  # its terminal event's data


class Notice(Struct, gc=False):
    """For a session that its sender may not have locked: an answer to an ask, or else a cancel."""

    key: str
    run: str  # the one that was asked
    status: str | None = None
    size: int = 0
    answer: bytes | None = None
    number: int = 0  # given by the store


class Timer(Struct, gc=False):
    """A message that is not yet due. The body is read apart."""

    key: str  # the session that it belongs to
    name: str | None  # its key there
    target: str | None  # None: that session has been deleted
    run: str | None  # if it is a caller's message, which is stored as a delayed run
    due_at: StoreTime
    size: int
    traceparent: str | None = None
    number: int = 0  # given by the store


class Crashes(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a run remembers of its attempts that crashed. It is stored as JSON."""

    total: int = 0  # that were charged to it
    streak: int = 0  # of those, since it last made progress
    recent: tuple[float, ...] = ()  # their times by the store's clock, for `restart.within`
    raised: bool = False  # one of them was an exception
    cohort: Cohort | None = None  # if it is suspected of killing a shared process
    summary: str | None = None  # of the last that was charged, or of the timeout that ended it
    traceback: str | None = None


class Work(Struct, gc=False):
    """A run that has not ended, with all that it takes to attempt it."""

    run: Run
    message: bytes
    checkpoint: Checkpoint | None = None
    crashes: Crashes = Crashes()


class Delivery(Struct, gc=False):
    """A handler's or timer's message that has yet to enter its mailbox. The body is read apart."""

    key: str
    number: int  # given by the store, in the order of arrival
    size: int
    accepted: NodeTime | None
    run: str | None = None  # the id that its run must have
    asker: str | None = None
    job: bool = False
    delayed: bool = False  # its run is stored already, with the body
    priority: int = 0
    traceparent: str | None = None


class Tombstone(Struct, gc=False):
    """The counters of a deleted session, from which they go on if its name is used again."""

    digest: bytes  # of its key
    version: int
    next_id: int
    next_seq: int
    claim: int


class Batch(Struct, gc=False):
    """Consecutive events of one run and step, with one name."""

    key: str
    first_id: int
    last_id: int
    run: str
    name: str
    occurred_at: NodeTime | None
    recorded_at: StoreTime
    data: bytes  # JSON, one event to a line
    step: str | None = None

    @property
    def count(self) -> int:
        return self.last_id - self.first_id + 1

    @property
    def logged(self) -> wire.Logged:
        """As the runtime takes it."""
        return self.first_id, self.name, self.data, self.step

    def since(self, cursor: int) -> Batch:
        if cursor <= self.first_id:
            return self
        data = self.data.split(b"\n", cursor - self.first_id)[-1]
        times = self.occurred_at, self.recorded_at
        return Batch(self.key, cursor, self.last_id, self.run, self.name, *times, data, self.step)

    def before(self, end: int) -> Batch:
        if end > self.last_id:
            return self
        data = self.data.rsplit(b"\n", self.last_id + 1 - end)[0]
        return replace(self, last_id=end - 1, data=data)


class Extent(Struct, gc=False):
    """A batch as retention sees it."""

    key: str
    last_id: int
    size: int  # of a run's last, with the run's message
    run: str
    name: str
    settled: StoreTime | None  # of its run
    failed: bool  # its run is still kept for `keep_failed`


class Part(Struct, gc=False):
    """A piece of an artifact. Number 0, written last, is its description."""

    run: str
    artifact: str
    number: int
    data: bytes


class Refusal(Struct, gc=False):
    """A message that was turned away, without its body."""

    worker: str
    key: str
    reason: str
    refused_at: StoreTime


class Tick(Struct, gc=False):
    """Where a schedule stands."""

    schedule: str
    rule: str  # by which `next_at` was worked out
    next_at: float  # these three are seconds since 1970
    planned_at: float  # when `next_at` was worked out
    last_at: float | None = None
    last_run: str | None = None
    skipped: int = 0


class Backlog(Struct):
    """A number of messages that wait for a worker, and their bytes."""

    count: int = 0
    size: int = 0

    def add(self, count: int, size: int) -> None:
        self.count += count
        self.size += size


class Node(Struct):
    id: str  # new at each start
    name: str
    workers: str  # those it knows, separated by spaces
    serving: str  # those it can run
    skew: float
    expires_at: StoreTime
    schedules: str = ""  # of its workers: a line for each, with its name and its rule


def key_of(worker: str, session: str) -> str:
    return f"{worker}/{session}"


def worker_of(key: str) -> str:
    return key.partition("/")[0]


def name_of(key: str) -> str:
    return key.partition("/")[2]


def key_range(worker: str, prefix: str) -> tuple[str, str]:
    """The first key that a name with this prefix can have, and the first that is past them all."""
    first = key_of(worker, prefix)
    stem = first.rstrip(chr(sys.maxunicode))
    following = 0xE000 if stem[-1] == "\ud7ff" else ord(stem[-1]) + 1  # surrogates can't be stored
    return first, stem[:-1] + chr(following)


def key_after(key: str) -> str:
    """The lowest that is higher. No key holds a NUL."""
    return f"{key}\1"
