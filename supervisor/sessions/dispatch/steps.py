"""Stores one attempt's steps, keeps watch on its waits, and gives it the answers.

A step that has begun is stored only if it logs events or lasts, so a quick one costs one commit.
The first after a checkpoint is stored at once, as it shows a later pass that it is on the same path
(runtime/recovery/steps.py).
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from supervisord_lite.runtime import wire

from ...core.records import Step
from ...ids import node_time
from ..rules import commands as do
from ..rules.letters import Sends
from .channel import Channel
from .recorder import Recorder

# Many steps log an event or two as they end. Within this many seconds, one commit does for all.
_STEP_MAY_END = 0.002


class StepRecorder:
    def __init__(
        self,
        claim: do.Claim,
        run: str,
        recorder: Recorder,
        channel: Channel,
        slot: int,
        on_idle: Callable[[], None],
    ) -> None:
        """`on_idle` is called when the attempt can be asked to park."""
        self._claim = claim
        self._run = run
        self._recorder = recorder
        self._channel = channel
        self._slot = slot
        self._on_idle = on_idle
        self._turns = itertools.count(claim.number << 32)  # they rise from each claim to the next
        self._running: dict[str, Step] = {}
        self._unstored: set[str] = set()  # of those
        self._streaming: set[str] = set()  # those that the store knows to have events
        self._has_saved = False
        self._follows_checkpoint = False
        self._waits: set[str] = set()
        self._to_look_at: set[str] = set()
        self._looks = 0  # commands about waits that are not yet answered
        self._is_polling = False
        self._was_nudged = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0
        self._idle_since: float | None = None
        self._asked_to_park = False

    @property
    def is_idle(self) -> bool:
        return self._idle_since is not None

    def next_turn(self) -> int:
        return next(self._turns)

    def take(self, frame: wire.StepReport) -> None:
        self._idle_since, self._asked_to_park = None, False
        if isinstance(frame, wire.Idle):
            self._idle_since = time.monotonic()
        elif isinstance(frame, wire.Recall):
            command = do.Recall(self._claim, self._run, frame.name)
            self._recorder.submit(command, partial(self._recalled, frame.name))
        elif isinstance(frame, wire.Record):
            self._record(wire.Step(*frame.step), frame.sends)
        else:
            self._wait(frame)

    def before_events(self, name: str) -> None:
        if name not in self._streaming and name in self._running:
            self._streaming.add(name)
            self._recorder.gather_events(_STEP_MAY_END)
            self._save([self._running[name]], streams=True)

    def checkpointed(self) -> None:
        self._follows_checkpoint = True

    def voided(self, names: Sequence[str]) -> None:
        self._streaming.difference_update(names)

    def flush(self) -> None:
        """Call it after each read of the pipe."""
        if self._follows_checkpoint:
            self.announce()
        if (self._to_look_at or (self._was_nudged and self._waits)) and not self._is_polling:
            is_nudge, names = not self._to_look_at, self._to_look_at or self._waits.copy()
            self._is_polling, self._to_look_at = True, set()
            self._was_nudged &= not is_nudge
            at, turn = node_time(), self.next_turn()
            self._look(do.Await(self._claim, self._run, names, at, turn, only_ending=is_nudge))

    def announce(self) -> None:
        """Stores the steps that are running."""
        if self._unstored:
            self._save([self._running[name] for name in self._unstored])

    def nudge(self) -> None:
        """Something has happened that may end a wait."""
        self._was_nudged = bool(self._waits)
        self.flush()

    def offer_to_park(self, idle_for: float) -> None:
        """Asks the attempt to give up its process, if it has been idle for that long."""
        since, is_settled = self._idle_since, not (self._looks or self._asked_to_park)
        if since is not None and is_settled and time.monotonic() - since >= idle_for:
            self._asked_to_park = True
            self._channel.control(wire.Park(self._slot))

    def close(self) -> None:
        self._waits.clear()
        self._to_look_at.clear()
        self._set_timer(None)

    def _record(self, record: wire.Step, sends: list[wire.Send]) -> None:
        name, now = record.name, node_time()
        step = Step(self._run, name, record.number, record.kind, record.status, record.parent)
        if record.status == "running":
            step.started, self._running[name] = now, step
            self._unstored.add(name)
            return
        began = self._running.pop(name, None)
        self._streaming.discard(name)
        step.started, step.finished = began.started if began else now, now
        step.result, step.turn = record.result, self.next_turn()
        is_finished = record.kind == "step" and record.status != "interrupted"
        self._recorder.has_finished_a_step |= is_finished
        self._save([step], sends, reply=partial(self._saved, step) if is_finished else None)

    def _save(
        self,
        steps: list[Step],
        sends: Sequence[wire.Send] = (),
        *,
        streams: bool = False,
        reply: Callable[[do.Records | None], None] | None = None,
    ) -> None:
        self._unstored.difference_update([step.name for step in steps])
        is_first, self._has_saved, self._follows_checkpoint = not self._has_saved, True, False
        sent = Sends(sends) if sends else None
        copies = list(map(replace, steps)) if streams else steps  # the rule writes to them
        command = do.SaveSteps(self._claim, self._run, copies, node_time(), is_first, sent, streams)
        self._recorder.submit(command, reply)

    def _wait(self, frame: wire.Wait) -> None:
        self._waits.add(frame.name)
        if frame.step is None:
            self._to_look_at.add(frame.name)
            return
        record, now = wire.Step(*frame.step), node_time()
        new = Step(self._run, record.name, record.number, record.kind, "waiting", started=now)
        asks = Sends(asks=frame.asks, traceparent=frame.traceparent) if frame.asks else None
        turn = self.next_turn()
        self._look(
            do.Await(self._claim, self._run, [new.name], now, turn, new, frame.seconds, asks)
        )

    def _look(self, command: do.Await) -> None:
        self._looks += 1
        self._recorder.submit(command, partial(self._looked, command))

    def _looked(self, command: do.Await, found: do.Records | None) -> None:
        self._looks -= 1
        self._is_polling &= command.new is not None
        # In the order in which a later pass replays them, so that a race keeps its winner.
        ended = sorted(found.steps, key=attrgetter("turn", "number")) if found else []
        over = {step.name: step.for_the_handler for step in ended}
        for name in [name for name in (over if found else command.names) if name in self._waits]:
            self._waits.remove(name)
            self._recorder.has_finished_a_step |= bool(found)
            self._reply(name, over.get(name), counts=bool(found))
        if found and found.next_due is not None and self._waits:
            self._set_timer(found.next_due)
        self.flush()
        if self.is_idle:
            self._on_idle()

    def _set_timer(self, seconds: float | None) -> None:
        """Keeps the one that is set if that is sooner. Only the store says that a wait is due."""
        due = time.monotonic() + (seconds or 0)
        if self._timer and (seconds is None or due < self._timer_due):
            self._timer.cancel()
            self._timer = None
        if self._timer is None and seconds is not None:
            # The loop's timers count in milliseconds, and may round down.
            self._timer = asyncio.get_running_loop().call_later(seconds + 0.001, self._time_is_up)
            self._timer_due = due

    def _time_is_up(self) -> None:
        self._timer = None
        self.nudge()

    def _recalled(self, name: str, found: do.Records | None) -> None:
        step = found.steps[0].for_the_handler if found and found.steps else None
        self._reply(name, step, counts=found is not None)

    def _saved(self, step: Step, found: do.Records | None) -> None:
        self._reply(step.name, step.for_the_handler._replace(result=None), counts=found is not None)

    def _reply(self, name: str, step: wire.Step | None, *, counts: bool) -> None:
        self._idle_since, self._asked_to_park = None, False
        self._channel.control(wire.Reply(self._slot, name, step, counts))
