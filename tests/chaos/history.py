"""What was seen during a run: all that the checker has to go on."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAILBOX = 6
MAX_RESTARTS = 3


class Event(NamedTuple):
    id: int
    name: str
    data: Any


@dataclass(slots=True)
class Send:
    """One message, however often its request was repeated. Its times are the harness's own."""

    session: str
    message: dict
    began: float
    acknowledged: float | None = None
    runs: set[str] = field(default_factory=set)  # that the answers named
    refused: bool = False  # every request had a clear no
    result: Any = None  # from ?wait=1
    cancelled: float | None = None  # when a cancel of its delayed run was acknowledged


@dataclass(slots=True)
class Signal:
    value: int
    acknowledged: float | None = None


@dataclass(slots=True)
class Reading:
    """What one reader got, over all its connections."""

    session: str
    run: str | None = None  # None: the whole session
    start: int = 0
    events: list[Event] = field(default_factory=list)
    finished: bool = False  # it was told that there is no more


class Pulse(NamedTuple):
    """A handler's sign of life."""

    session: str
    run: str
    attempt: str  # unique, whatever the supervisor counts
    pid: int
    # "step", "lingering", "paused", "end", or "poisoned" if another run is about to end the process
    sign: str
    birth: int = 0  # tells processes apart in a run so long that pids are used again

    @property
    def process(self):
        return self.pid, self.birth


class Note(NamedTuple):
    """What a handler wrote down about a call of its plan, or about a message that it "began".

    A call is "called", and then "parked" or "returned". In between, a step's function may be
    "executing", and then have "produced" its result.
    """

    subject: str  # the call's name, or the message's tag
    what: str
    at: float
    value: Any = None
    run: str = ""


class Fault(NamedTuple):
    """Its span is the number of pulses before it began, and before it was over."""

    kind: str
    began: int
    ended: int


@dataclass(slots=True)
class Run:
    id: str
    message: dict
    status: str
    attempts: int = 1
    events: list[Event] = field(default_factory=list)
    steps: dict[str, Any] = field(default_factory=dict)  # the results of those that are done


@dataclass
class Session:
    """As the store has it when all is over."""

    runs: list[Run] = field(default_factory=list)  # in the order accepted
    log: list[Event] = field(default_factory=list)
    checksum: int = 0


@dataclass
class History:
    sends: list[Send] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    cancels_asked: set[str] = field(default_factory=set)  # runs
    cancels_acknowledged: set[str] = field(default_factory=set)
    depths: list[tuple[str, int]] = field(default_factory=list)  # of mailboxes
    pulses: list[Pulse] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    signals: dict[str, Signal] = field(default_factory=dict)  # by name
    faults: list[Fault] = field(default_factory=list)
    lapses: list[int] = field(default_factory=list)  # of leases: the number of pulses before each
    survivors: list[str] = field(default_factory=list)  # of a supervisor's end
    surprises: list[str] = field(default_factory=list)  # answers and exits that nothing explains
    sessions: dict[str, Session] = field(default_factory=dict)
