"""The records that the store keeps."""

from msgspec import Struct
from msgspec.structs import replace

from supervisord_lite.runtime import wire

from .clocks import NodeTime, StoreTime
from .keys import name_of
from .lifecycles import RunStatus
from .suspicion import Cohort

# The values of `Session.waiting_for` for a run that is parked by something other than one of its
# own waits. Both end only when their time comes; no signal or answer wakes the run.
BACKOFF, RETRY = "backoff", "retry"


class Session(Struct, gc=False):
    key: str
    worker: str
    version: int = 0  # counts the writes, so that an older copy can be told from a newer
    # The log holds the event ids in [first_id, next_id). Runs are numbered [first_seq, next_seq).
    first_id: int = 0
    next_id: int = 0
    first_seq: int = 0
    next_seq: int = 0
    open_seq: int = 0  # every run before this one has ended
    pending: int = 0  # runs that have not ended
    pending_bytes: int = 0
    handled: int = 0
    restarts: int = 0
    state_version: int = 0  # 0 if the session has no state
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
    sweep_at: StoreTime | None = None  # when the oldest retained run ended; retention goes by this
    job: bool = False  # the session was made for one message, and is removed when its events expire
    has_deliveries: bool = False  # the mailbox is full, and deliveries wait for room in it
    wakeups: int = 0  # counts the signals and answers that have come for its runs' waits
    timers: int = 0  # the number of its delayed sends and runs that are not yet due
    timer_bytes: int = 0
    priority: int = 0  # the highest priority among its open runs
    outranked: int = 0  # the number of its open runs with a priority below `priority`
    used_at: StoreTime | None = None  # when one of its runs was last accepted or ended

    @property
    def name(self) -> str:
        return name_of(self.key)

    @property
    def is_parked(self) -> bool:
        """Whether users see the session as parked. A run in backoff is shown as waiting instead."""
        return self.waiting_for not in (None, BACKOFF)

    def note_message(self, *, is_job: bool) -> None:
        """The first message decides whether it is a job's session, also after a deletion."""
        self.job = is_job or (self.job and self.exists)

    @property
    def exists(self) -> bool:
        return self.next_seq > self.first_seq

    @property
    def claimable(self) -> bool:
        return self.pending > 0 and self.owner is None and self.waiting_for is None

    @property
    def waiting(self) -> int:
        """The number of messages in the mailbox. A claimed or parked run is not counted."""
        has_left = self.waiting_for is not None or (self.owner is not None and not self.revoked)
        return max(self.pending - has_left, 0)

    def room(self, mailbox: int) -> int:
        """How many more messages fit in a mailbox of that size. Waiting deliveries go first."""
        return 0 if self.has_deliveries else mailbox - self.waiting

    def has(self, run: Run) -> bool:
        """Whether the run belongs to this session, and not to a deleted one of the same name.

        A deleted session's runs stay in the store until retention removes them.
        """
        return run.key == self.key and run.seq >= self.first_seq

    def has_events_of(self, run: Run) -> bool:
        """Whether the run belongs to this session, and its events have not expired.

        A failed run is kept for longer than its events. Its idempotency key expires with the
        events.
        """
        return self.has(run) and (run.last_id is None or run.last_id >= self.first_id)


class Run(Struct, gc=False):
    id: str
    key: str
    seq: int
    size: int  # the message's size in bytes
    idempotency: str | None = None
    digest: bytes | None = None  # the message's hash, if the run has an idempotency key
    retry_of: str | None = None  # the dead letter that this run retries
    first_run: str | None = None  # if it is a retry, the first run of its message
    deadline: StoreTime | None = None  # set by the caller
    accepted: NodeTime | None = None
    submitted: StoreTime | None = None
    due_at: StoreTime | None = None  # when the run may start, if it was sent with a delay
    asker: str | None = None  # the session whose run is waiting for this run's result
    # Set if only one client can read the run: the id of the node that this client is connected to.
    caller: str | None = None
    priority: int = 0
    traceparent: str | None = None
    # The fields above are fixed when the run is accepted. The fields below change.
    status: RunStatus = "waiting"
    attempts: int = 0
    times_out_at: StoreTime | None = None  # the first attempt's start plus `run_timeout`
    first_id: int | None = None
    last_id: int | None = None
    dead: bool = False  # listed as a dead letter
    error: bytes | None = None  # the data of its `failed` event, until `keep_failed` has passed
    retried_as: str | None = None
    started: NodeTime | None = None
    finished: NodeTime | None = None
    claimed: StoreTime | None = None
    settled: StoreTime | None = None
    has_steps: bool = False  # the run has stored steps, waits or signals
    waking: bool = False  # a wait parked the run, so its next pass is not a new attempt

    @property
    def ended(self) -> bool:
        return self.last_id is not None


class Outcome(Struct, gc=False):
    """A run as the caller who waits for its result sees it."""

    run: str
    key: str
    status: RunStatus
    last_id: int | None  # None if the run has not ended
    size: int | None  # the size of the terminal event's data, if that event is still stored
    data: bytes | None


class Checkpoint(Struct, gc=False):
    run: str
    progress: bytes
    tail_from: int  # the run's events from this id on came after the checkpoint
    logged: int  # bytes of events that the run logged before the checkpoint
    steps_from: int = 0  # the run's steps from this number on came after the checkpoint
    # A JSON list of the names of further steps that a pass from this checkpoint is given.
    steps_ahead: bytes | None = None


class Step(Struct, gc=False):
    """A step or a wait of a run."""

    run: str
    name: str
    number: int
    kind: wire.Kind
    status: wire.Status
    parent: str | None = None
    turn: int = 0  # increases in the order in which the run's steps finish
    # A lower bound on the ids of the step's events, or None if it has no events to void.
    first_id: int | None = None
    due_at: StoreTime | None = None
    answered: bool = False  # the wait's signal or results arrived while it was waiting
    started: NodeTime | None = None
    finished: NodeTime | None = None
    result: bytes | None = None  # the step's result, or its error if it failed

    @property
    def for_the_handler(self) -> wire.Step:
        return wire.Step(
            self.name, self.number, self.kind, self.status, self.parent, self.result, self.turn
        )


class Signal(Struct, gc=False):
    """A signal that has arrived, and that no wait of its run has consumed yet."""

    run: str
    name: str
    received_at: StoreTime
    value: bytes


class Ask(Struct, gc=False):
    """One message of an ask or a map, and later its answer. It belongs to the asking run."""

    run: str  # the id of the run that the message becomes
    key: str
    asker: str  # the id of the asking run
    asker_key: str
    name: str  # the name of the asking run's wait
    place: int  # the message's index among the messages of that wait
    status: str = "open"  # later the asked run's final status, or "abandoned"
    answer: bytes | None = None  # the data of the asked run's terminal event


class Notice(Struct, gc=False):
    """A note for a session that the sending transaction may not have locked.

    With a `status` it carries the answer to an ask. Without one, it cancels the asked run.
    """

    key: str
    run: str  # the run that was asked
    status: str | None = None
    size: int = 0
    answer: bytes | None = None
    number: int = 0  # given by the store


class Timer(Struct, gc=False):
    """A message that is not yet due. Its body is read separately."""

    key: str  # the session that owns the timer
    name: str | None  # the timer's key within that session, if it has one
    target: str | None  # the session to send to, or None if that has been deleted
    run: str | None  # set for a caller's message, which is stored as a delayed run
    due_at: StoreTime
    size: int
    traceparent: str | None = None
    number: int = 0  # given by the store


class Crashes(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a run remembers of its attempts that crashed. It is stored as JSON."""

    total: int = 0  # crashes that were charged to the run
    streak: int = 0  # charged crashes since the run last made progress
    recent: tuple[float, ...] = ()  # their times by the store's clock, for `restart.within`
    raised: bool = False  # at least one crash was an exception
    cohort: Cohort | None = None  # set if the run is suspected of killing a shared process
    suspected_at: float = 0  # when it was first due to run in that cohort, by the store's clock
    # Describes the last charged crash, or the timeout that ended the run.
    summary: str | None = None
    traceback: str | None = None


class Work(Struct, gc=False):
    """A run that has not ended, with everything that is needed to attempt it."""

    run: Run
    message: bytes
    checkpoint: Checkpoint | None = None
    crashes: Crashes = Crashes()


class Delivery(Struct, gc=False):
    """A message from a handler or a timer that has not yet entered its mailbox.

    Its body is read separately.
    """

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
    """The counters of a deleted session. They continue from here if its name is used again."""

    digest: bytes  # a hash of the session's key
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
        """The batch as the tuple that the runtime uses."""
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
    """The facts about a batch that retention needs, without the batch's data."""

    key: str
    last_id: int
    size: int  # bytes; a run's last batch also counts the run's message
    run: str
    name: str
    settled: StoreTime | None  # when the batch's run ended
    failed: bool  # the batch's run failed, and is still kept for `keep_failed`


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
    """The stored state of a schedule: when it last fired, and when it fires next."""

    schedule: str
    rule: str  # the rule from which `next_at` was computed
    next_at: float  # this and the next two fields are seconds since 1970
    planned_at: float  # when `next_at` was computed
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
    workers: str  # the workers that the node knows, separated by spaces
    serving: str  # the workers that the node can run
    skew: float
    expires_at: StoreTime
    schedules: str = ""  # its workers' schedules: a line for each, with the name and the rule
