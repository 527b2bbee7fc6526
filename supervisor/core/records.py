"""What the store keeps. A session's key is "worker/name"."""

from msgspec import Struct

from .clocks import NodeTime, StoreTime
from .lifecycles import RunStatus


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
    # The node that may run the session, under a claim that is never given out again.
    owner: str | None = None
    claim: int = 0
    revoked: bool = False  # the owner may write no more, but its attempt may still be alive
    position: int = 0  # events logged under this claim
    cancelling: str | None = None  # the run that the owner must stop
    ready_at: StoreTime | None = None  # its place in the line for an owner
    sweep_at: StoreTime | None = None  # when the oldest run that is kept ended

    @property
    def name(self) -> str:
        return name_of(self.key)

    @property
    def exists(self) -> bool:
        return self.next_seq > self.first_seq

    @property
    def waiting(self) -> int:
        return max(self.pending - (self.owner is not None and not self.revoked), 0)

    def has(self, run: Run) -> bool:
        """A deleted session's runs stay in the store until retention reaches them."""
        return run.key == self.key and run.seq >= self.first_seq

    @property
    def claimable(self) -> bool:
        return self.pending > 0 and self.owner is None


class Run(Struct, gc=False):
    id: str
    key: str
    seq: int
    size: int  # of the message
    idempotency: str | None = None
    digest: bytes | None = None  # of the message, if it has an idempotency key
    deadline: StoreTime | None = None
    accepted: NodeTime | None = None
    submitted: StoreTime | None = None
    status: RunStatus = "waiting"
    attempts: int = 0
    streak: int = 0  # restarts charged to it in a row
    first_id: int | None = None
    last_id: int | None = None
    dead: bool = False  # listed as a dead letter
    started: NodeTime | None = None
    finished: NodeTime | None = None
    claimed: StoreTime | None = None
    settled: StoreTime | None = None

    @property
    def ended(self) -> bool:
        return self.last_id is not None


class Checkpoint(Struct, gc=False):
    run: str
    progress: bytes
    mark: int  # the run's events from this id on came after it
    logged: int  # bytes of events before it


class Batch(Struct, gc=False):
    """Consecutive events of one run, with one name."""

    key: str
    first_id: int
    last_id: int
    run: str
    name: str
    occurred_at: NodeTime | None
    recorded_at: StoreTime
    data: bytes  # JSON, one event to a line

    @property
    def logged(self) -> tuple[int, str, bytes]:
        """As the runtime takes it."""
        return self.first_id, self.name, self.data

    def since(self, cursor: int) -> Batch:
        if cursor <= self.first_id:
            return self
        data = self.data.split(b"\n", cursor - self.first_id)[-1]
        times = self.occurred_at, self.recorded_at
        return Batch(self.key, cursor, self.last_id, self.run, self.name, *times, data)


class Extent(Struct, gc=False):
    """A batch as retention sees it."""

    key: str
    last_id: int
    size: int  # of a run's last, with the run's message
    run: str
    name: str
    settled: StoreTime | None  # of its run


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


class Backlog(Struct):
    """A worker's runs that have not ended."""

    runs: int = 0
    size: int = 0


class Node(Struct):
    id: str  # new at each start
    name: str
    workers: str  # those it knows, separated by spaces
    serving: str  # those it can run
    skew: float
    expires_at: StoreTime


def key_of(worker: str, session: str) -> str:
    return f"{worker}/{session}"


def worker_of(key: str) -> str:
    return key.partition("/")[0]


def name_of(key: str) -> str:
    return key.partition("/")[2]
