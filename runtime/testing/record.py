"""What a supervisor would have stored of one run."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from msgspec import json

from .. import wire
from ..events import ARTIFACT, CANCELLED, REWIND, Event
from ..recovery.rewind import plan_rewind, standing, voided_ids
from ..values import decode_json, unpack_state

RUN = "test-run"


class HandlerRaised(Exception):
    """The handler raised an exception, after which a supervisor would retry the run."""


@dataclass
class Outcome:
    """What a supervisor would have committed."""

    status: str = CANCELLED  # done, failed, cancelled or parked
    events: list[Event] = field(default_factory=list)  # every event except the terminal one
    shown: list[Any] = field(default_factory=list)  # each event's data, less what rewinds voided
    state: dict[Any, Any] = field(default_factory=dict)
    result: Any = None
    steps: dict[str, Any] = field(default_factory=dict)  # each finished step's or wait's result
    sends: list[tuple[str, str, Any]] = field(default_factory=list)
    # The last item is the delay in seconds.
    delayed_sends: list[tuple[str, str, Any, float]] = field(default_factory=list)
    artifacts: dict[str, bytes] = field(default_factory=dict)
    reason: str | None = None  # why the run failed
    message: str | None = None
    waiting_for: list[str] = field(default_factory=list)  # the open waits, if the run is parked
    attempts: int = 0
    seconds: float = 0  # the simulated time that has passed

    @property
    def data(self) -> list[Any]:
        """The data of each event."""
        return [event.data for event in self.events]


class Record:
    def __init__(self, state: bytes) -> None:
        self.outcome = Outcome()
        self.state = state
        self.log: list[wire.Logged] = []  # one event in each batch
        self.steps: dict[str, wire.Step] = {}
        self._checkpoint: wire.Checkpoint | None = None
        self._tail_from = 0
        self._parts: list[bytes] = []
        self._timers: dict[object, tuple[str, str, Any, float]] = {}
        self._due: dict[str | None, float] = {}  # when the timer with each key fires
        self._turns = itertools.count(1)

    def start(self, message: bytes) -> wire.Start:
        """Builds the `Start` frame for the next pass."""
        saved, row = self._checkpoint, wire.Encoder().row
        first, ahead = (saved.steps_from, saved.steps_ahead) if saved else (0, [])
        with_events = {step for *_, step in standing(self.log, voided_ids(self.log))}
        steps = [
            step
            for step in self.steps.values()
            if step.number >= first
            or step.name in ahead
            or (step.status in wire.UNFINISHED and step.name in with_events)
        ]
        return wire.Start(
            1,
            "test",
            RUN,
            self.outcome.attempts,
            message,
            self.state,
            saved.progress if saved else None,
            None,
            log=b"".join(map(row, self.log)),
            steps=b"".join(map(row, steps)),
            tail_from=self._tail_from,
            next_id=len(self.log),
            next_step=max([first, *(step.number + 1 for step in steps)]),
            has_earlier_steps=first > 0,
        )

    def add_event(self, name: str, data: bytes, step: str | None = None) -> None:
        self.log.append((len(self.log), name, data, step))

    def save(self, step: wire.Step) -> wire.Step:
        self.steps[step.name] = step = step._replace(turn=next(self._turns))
        return step

    def take(self, frame: wire.Report) -> None:
        if isinstance(frame, wire.Checkpoint | wire.Done):
            self.state = frame.state or self.state
        if isinstance(frame, wire.Checkpoint | wire.Done | wire.Record):
            self._send(frame.sends)
        match frame:
            case wire.Checkpoint():
                if frame.event is not None:
                    self.add_event(frame.name, frame.event)
                self._checkpoint, self._tail_from = frame, frame.tail_from(len(self.log))
            case wire.Record() | wire.Wait() if frame.step:
                self.save(frame.step)
            case wire.Part():
                self._parts.append(frame.data)
            case wire.Artifact(_, name, size, sha256, step):
                self.outcome.artifacts[name], self._parts = b"".join(self._parts), []
                facts = {"name": name, "bytes": size, "sha256": sha256}
                self.add_event(ARTIFACT, json.encode(facts), step)
            case wire.Void():
                self._rewind(frame)

    def final_outcome(self) -> Outcome:
        outcome, steps = self.outcome, self.steps.values()
        if outcome.status != "parked":
            unfinished = [step.name for step in steps if step.status in wire.UNFINISHED]
            self._rewind(wire.Void(0, 0, unfinished, None))
        outcome.events = [Event(decode_json(data), name) for _, name, data, _ in self.log]
        outcome.shown = [decode_json(one[2]) for one in standing(self.log, voided_ids(self.log))]
        outcome.state = unpack_state(self.state)
        outcome.steps = {
            step.name: decode_json(step.result or b"null")
            for step in steps
            if step.status == "done" and step.kind != "sends"
        }
        outcome.delayed_sends = list(self._timers.values())
        return outcome

    def _send(self, sends: list[wire.Send]) -> None:
        for worker, session, body, delay, key, _ in sends:
            if (old := self._timers.pop(key, None)) and self._due[key] <= self.outcome.seconds:
                self._timers[object()] = old  # it has been delivered, so it can't be taken back
            if delay is not None:
                self._due[key] = self.outcome.seconds + delay
                self._timers[key or object()] = worker, session, decode_json(body), delay
            elif worker:
                self.outcome.sends.append((worker, session, decode_json(body)))

    def _rewind(self, void: wire.Void) -> None:
        first, again = plan_rewind(self.log, void, self._tail_from)
        if first is not None:
            self.add_event(REWIND, json.encode({"run": RUN, "from": first}))
        for _, name, data, step in again:
            self.add_event(name, data, step)
