"""The frames between the supervisor and a worker process, as msgpack.

Runs go down a bounded queue. Cancels, credit and replies go down a pipe of their own, so that they
never wait behind work. Reports come up one pipe, where a bare binary is an event's JSON. What runs
log, and stacks, each have a pipe too (run_logs.py and stacks.py).
A slot numbers one attempt within one process.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple

import msgpack
from msgspec import Struct
from msgspec.structs import astuple

from .values import Codec

# An event's id, its name, the JSON of it and its successors, one to a line, and their step.
type Logged = tuple[int, str, bytes, str | None]
# A worker, a session, a message, a delay, a key and a traceparent. With no worker, it takes the
# key's send back.
type Send = tuple[str, str, bytes, float | None, str | None, str | None]
# A worker, a session or None for a job, and a message.
type Ask = tuple[str, str | None, bytes]

# "map_all" is a map that returns its exceptions. "sends" records sends that a wait has delivered.
Kind = Literal["step", "sleep", "signal", "ask", "map", "map_all", "sends"]
Status = Literal["running", "waiting", "interrupted", "done", "failed", "cancelled"]
UNFINISHED = frozenset({"running", "waiting", "interrupted"})


class Step(NamedTuple):
    """The record of a step or a wait. In a frame that was decoded it is a plain list."""

    name: str
    number: int  # in the order that they began
    kind: Kind
    status: Status
    parent: str | None = None  # the step that called it
    result: bytes | None = None  # or the error
    turn: int = 0  # in the order that they finished


class Stack(Struct):
    """Where a thread or a task is."""

    name: str
    frames: list[tuple[str, int, str]]  # a file, a line and a function; the innermost comes last
    session: str | None = None  # that it is serving
    run: str | None = None
    holds_up: bool = False  # other runs may be waiting for it: it has the event loop, or the GIL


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
    """What a process is told once, as it starts."""

    handler: str
    options: dict[str, Any]
    directory: str
    env: dict[str, str]
    concurrency: int | None
    codec: Codec
    umask: int | None = None
    source_notes: str | None = None  # a file for sources.py, under `run --reload`
    logs_as_json: bool = False
    preload: tuple[str, ...] | None = None  # None: the key is not set
    identity: dict[str, str] = {}  # the variables that differ between a worker's processes


class Start(Struct):
    """One attempt at a run."""

    slot: int
    session: str
    run: str
    attempt: int
    message: bytes
    state: bytes | None  # None: as this process's last attempt was given it, or left it with `done`
    progress: bytes | None  # of the last checkpoint
    credit: int | None
    # What earlier passes left. Each of the two is msgpack, or the name of a file of it.
    log: bytes | str = b""  # Logged, from the checkpoint or from an unfinished step's first event
    steps: bytes | str = b""  # the Steps that have not finished, or that came after the checkpoint
    tail_from: int = 0  # the id from which events came after the checkpoint
    next_id: int = 0  # no event of this pass gets a lower one
    next_step: int = 0
    has_earlier_steps: bool = False  # there may be more than those in `steps`
    lane: int = 0  # see serving.py
    traceparent: str | None = None
    # More runs may be lined up behind it. If it is cut short, the process waits for a Proceed.
    has_line: bool = False


class Proceed(Struct):
    """The runs that were lined up have been taken back, so the queue may be read again."""


class Quit(Struct):
    pass


class Cancel(Struct):
    slot: int


class Credit(Struct):
    """The attempt may log this many events in all."""

    slot: int
    events: int


class Reply(Struct):
    """Answers a Recall, a Record of a step that has finished, or a Wait that is over."""

    slot: int
    name: str
    step: Step | None  # a Record's comes without its result
    counts: bool = True  # False: the run is no longer this attempt's, and nothing was stored


class Park(Struct):
    """The attempt is to give up its process, if all its branches wait."""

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
    """Comes before the ending of an attempt that has logged, so that its lines commit first."""

    slot: int


class Imports(NamedTuple):
    """What a template could import for the next process. In a decoded frame it is a plain list."""

    modules: list[str]
    left_out: str | None  # why there are not more


class Ready(Struct):
    concurrency: int
    takes_turns: bool = False  # it reads the next run from its queue only when it has no other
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
    unmatched_id: int | None  # in mid-replay, that of the first event still to be repeated
    name: str
    event: bytes | None
    # A pass that starts here is given the steps from this number on, and those that are named.
    steps_from: int = 0
    steps_ahead: list[str] = []

    def tail_from(self, next_id: int) -> int:
        """The id from which the run's events come after it, given where the log ends with it."""
        return next_id if self.unmatched_id is None else self.unmatched_id


class Part(Struct):
    """The next bytes of an artifact."""

    slot: int
    data: bytes


class Artifact(Struct):
    """Closes the parts sent since the last one."""

    slot: int
    name: str
    size: int
    sha256: str
    step: str | None


class Void(Struct):
    """Logs a rewind that takes these events back, and logs again the others that it covers."""

    slot: int
    since: int  # none of them has a lower id
    steps: list[str]  # all the events of these
    outside_from: int | None  # and those outside steps, from this id on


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
    """Begins a wait or, with no `step`, goes on with one that an earlier pass began."""

    slot: int
    name: str
    step: Step | None = None
    seconds: float | None = None
    asks: list[Ask] = []
    traceparent: str | None = None  # for the asks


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
    seconds: float = 0  # that the pass took


class Failed(Struct):
    slot: int
    reason: str
    message: str


class Raised(Struct):
    slot: int
    summary: str
    traceback: str


class Stopped(Struct):
    """The attempt obeyed a Cancel."""

    slot: int


class Parked(Struct):
    """The run goes on when any of these waits is over."""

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
Order = Cancel | Credit | Reply | Park  # for one attempt
Control = Order | Ping | Look | Proceed
Frame = Start | Quit | Control | Ready | LoadFailed | Terminated | Use | Report | LogPiece

_KINDS: tuple[Any, ...] = Frame.__args__
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


class Encoder:
    """Not safe to share between threads."""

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
    """Takes a stream in pieces of any size. A frame that is cut short is never given out."""

    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(max_buffer_size=0, read_size=2**16)

    def feed(self, data: bytes) -> Iterator[Frame | list[bytes]]:
        """The frames that `data` completes, with consecutive events as one list."""
        self._unpacker.feed(data)
        try:
            for kind, items in groupby(self._unpacker, type):
                if kind is bytes:
                    yield list(items)
                else:
                    yield from map(_build, items)
        # Five stray bytes can announce a list of gigabytes, for which msgpack makes room at once.
        except (ValueError, TypeError, LookupError, MemoryError) as error:
            raise Garbled("the pipe has bytes that are not a frame") from error


def _build(fields: list[Any]) -> Frame:
    frame: Frame = _KINDS[fields[0]](*fields[1:])
    return frame
