"""The frames between the supervisor and a worker process, as msgpack.

Runs go down a bounded queue. Cancels and credit go down a control pipe, so that they never wait
behind work, and replies go down another (replies.py). Reports come up one pipe, where a bare binary
is an event's JSON. Logs and stacks each have a pipe too (run_logs.py and stacks.py). A *slot* is
the number of one attempt within one process.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

import msgpack
from msgspec import Struct
from msgspec.structs import astuple

from .values import Codec

# A batch of consecutive events: the first id, their name, their JSON (one a line) and their step.
type Logged = tuple[int, str, bytes, str | None]
# A worker, a session, a message, a delay, a key and a traceparent. An empty worker means `unsend`:
# it cancels the earlier send with that key.
type Send = tuple[str, str, bytes, float | None, str | None, str | None]
# A worker, a session or None for a job, and a message.
type Ask = tuple[str, str | None, bytes]

# "map_all" is a map with `return_exceptions`. "sends" records sends that were delivered early.
Kind = Literal["step", "sleep", "signal", "ask", "map", "map_all", "sends"]
Status = Literal["running", "waiting", "interrupted", "done", "failed", "cancelled"]
UNFINISHED = frozenset({"running", "waiting", "interrupted"})


class Step(NamedTuple):
    """The record of a step or a wait. In a decoded frame it is a plain list."""

    name: str
    number: int  # its position in the order in which the run's steps began
    kind: Kind
    status: Status
    parent: str | None = None  # the step that called it
    result: bytes | None = None  # the result or the error
    turn: int = 0  # its position in the order in which the run's steps finished


class Stack(Struct):
    """The stack of one thread or task."""

    name: str
    frames: list[tuple[str, int, str]]  # a file, a line and a function; the innermost comes last
    session: str | None = None  # the session and run that the thread or task is serving
    run: str | None = None
    holds_up: bool = False  # it has the event loop or the GIL, so it may be blocking other runs


class Answerer(Struct):
    """The thread that answers a Look."""

    native_id: int
    ident: int  # as faulthandler shows it


class JsonLogLine(Struct, forbid_unknown_fields=True):
    """A run's log record in the worker's output, with `logs.format = "json"`."""

    time: str
    level: str
    logger: str
    session: str
    run: str
    message: str


class Setup(Struct):
    """The settings that a worker process is given once, as it starts."""

    handler: str
    options: dict[str, Any]
    directory: str
    env: dict[str, str]
    concurrency: int | None
    codec: Codec
    umask: int | None = None
    source_notes: str | None = None  # a file for sources.py, under `run --reload`
    logs_as_json: bool = False
    preload: tuple[str, ...] | None = None  # None: `preload` is not in the configuration
    identity: dict[str, str] = {}  # the variables that differ between a worker's processes


class Start(Struct):
    """One attempt at a run."""

    slot: int
    session: str
    run: str
    attempt: int
    message: bytes
    state: bytes | None  # None: reuse the state of this process's previous attempt
    progress: bytes | None  # the progress of the last checkpoint
    credit: int | None
    # What earlier passes stored. `log` and `steps` are each msgpack, or the path of a file of it.
    log: bytes | str = b""  # `Logged` rows, from the checkpoint or an unfinished step's first event
    steps: bytes | str = b""  # `Step` rows that are unfinished, or that came after the checkpoint
    tail_from: int = 0  # events from this id on were logged after the checkpoint
    next_id: int = 0  # the lowest id that an event of this pass can get
    next_step: int = 0
    has_earlier_steps: bool = False  # the store may have records that are not in `steps`
    lane: int = 0  # see serving.py
    traceparent: str | None = None
    # More runs may be queued behind this one, so after a `CutShort` ending wait for `Proceed`.
    has_line: bool = False
    first_run: str | None = None  # if this retries a dead letter, the first run of its message


class Proceed(Struct):
    """The supervisor has taken back the queued runs, so the process may read its queue again."""


class Quit(Struct):
    pass


class Cancel(Struct):
    slot: int


class Credit(Struct):
    """The attempt may log this many events in all."""

    slot: int
    events: int


class Reply(Struct):
    """Answers a Recall, the Record of a finished step, or a Wait that has ended."""

    slot: int
    name: str
    step: Step | None  # the reply to a Record leaves out the result
    counts: bool = True  # False: this attempt no longer owns the run, and nothing was stored


class Park(Struct):
    """Asks the attempt to give up its process, if all its tasks and threads are waiting."""

    slot: int


class Ping(Struct):
    pass


class Look(Struct):
    """Asks for the stacks."""


class LogPiece(Struct):
    """A line that an attempt logged or printed, or as much of it as fits in one atomic write."""

    slot: int
    at: float
    level: str
    text: bytes
    has_more: bool


class HasLogged(Struct):
    """Sent before the ending of an attempt that has logged, so that its lines commit first."""

    slot: int


class Imports(NamedTuple):
    """What a template could import for the next process. In a decoded frame it is a plain list."""

    modules: list[str]
    left_out: str | None  # why later imports were left out of `modules`, if any were


class Ready(Struct):
    concurrency: int
    takes_turns: bool = False  # the process takes a run from its queue only when it has no other
    imports: Imports | None = None


class LoadFailed(Struct):
    summary: str
    traceback: str


class Terminated(Struct):
    """The process was sent TERM, and asks to be stopped once its runs have ended."""


class Use(Struct):
    """The bare events that follow belong to this attempt and step, and have this name."""

    slot: int
    name: str
    step: str | None = None


class Checkpoint(Struct):
    slot: int
    state: bytes | None  # None: unchanged
    progress: bytes
    sends: list[Send]
    unmatched_id: int | None  # during a replay, the id of the first event not yet repeated
    name: str
    event: bytes | None
    # A pass that starts at this checkpoint gets the steps from this number on, and the named ones.
    steps_from: int = 0
    steps_ahead: list[str] = []

    def tail_from(self, next_id: int) -> int:
        """Returns the id at which the tail begins. `next_id` is the log's next id after this."""
        return next_id if self.unmatched_id is None else self.unmatched_id


class Part(Struct):
    """The next bytes of an artifact."""

    slot: int
    data: bytes


class Artifact(Struct):
    """Completes an artifact, whose bytes are the Parts sent since the previous Artifact."""

    slot: int
    name: str
    size: int
    sha256: str
    step: str | None


class Void(Struct):
    """Logs a rewind that voids these events. Other events in its range are logged again."""

    slot: int
    since: int  # no event to void has a lower id
    steps: list[str]  # void all the events of these steps
    outside_from: int | None  # also void the events outside steps, from this id on


class Recall(Struct):
    """Asks for the record of that name, once all that was sent before is on disk."""

    slot: int
    name: str


class Record(Struct):
    """Stores a step's record, and delivers its sends."""

    slot: int
    step: Step
    sends: list[Send]


class Wait(Struct):
    """Begins a wait or, with no `step`, continues a wait that an earlier pass began."""

    slot: int
    name: str
    step: Step | None = None
    seconds: float | None = None
    asks: list[Ask] = []
    traceparent: str | None = None  # passed on with the messages in `asks`


class Idle(Struct):
    """The attempt waits, and none of its steps is executing."""

    slot: int


class Heartbeat(Struct):
    slot: int  # 0 answers a Ping


class Done(Struct):
    slot: int
    result: bytes
    state: bytes | None  # None: unchanged
    sends: list[Send]
    seconds: float = 0  # how long the pass took


class Failed(Struct):
    slot: int
    reason: str
    message: str


class Raised(Struct):
    slot: int
    summary: str
    traceback: str


class Stopped(Struct):
    """The attempt ended because of a Cancel."""

    slot: int


class Parked(Struct):
    """The pass was parked. The run wakes when any of the named waits ends."""

    slot: int
    names: list[str]


class Postponed(Struct):
    """The handler raised Retry."""

    slot: int
    seconds: float


Ending = Done | Failed | Raised | Stopped | Parked | Postponed
CutShort = Raised | Stopped  # endings after which the process may not be fit for another run
StepReport = Recall | Record | Wait | Idle
Report = Checkpoint | Part | Artifact | Void | Heartbeat | HasLogged | StepReport | Ending
Order = Cancel | Credit | Reply | Park  # frames that are addressed to one attempt
Control = Order | Ping | Look | Proceed
Frame = Start | Quit | Control | Ready | LoadFailed | Terminated | Use | Report | LogPiece

_KINDS: tuple[Any, ...] = Frame.__args__
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


class Encoder:
    """Encodes frames and events. It is not safe to share between threads."""

    def __init__(self) -> None:
        self.event = msgpack.Packer(buf_size=4096).pack

    def row(self, row: Logged | Step) -> bytes:
        data: bytes = self.event(row)
        return data

    def frame(self, frame: Frame) -> bytes:
        data: bytes = self.event((_NUMBERS[type(frame)], *astuple(frame)))
        return data


def encode(frame: Frame) -> bytes:
    return Encoder().frame(frame)


def decode(data: bytes) -> Frame:
    return _build(msgpack.unpackb(data))


class Garbled(ValueError):
    """Something other than an Encoder has written to the stream."""


class Decoder:
    """Decodes a byte stream that comes in pieces of any size, into complete frames only."""

    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(max_buffer_size=0, read_size=2**16)

    def feed(self, data: bytes) -> Iterator[Frame | list[bytes]]:
        """Yields the frames that `data` completes, with consecutive events as one list."""
        self._unpacker.feed(data)
        try:
            for kind, items in groupby(self._unpacker, type):
                if kind is bytes:
                    yield list(items)
                else:
                    yield from map(_build, items)
        # MemoryError: five stray bytes can declare a huge list, which msgpack allocates at once.
        except (ValueError, TypeError, LookupError, MemoryError) as error:
            raise Garbled("the pipe has bytes that are not a frame") from error


def _build(fields: list[Any]) -> Frame:
    frame: Frame = _KINDS[fields[0]](*fields[1:])
    return frame
