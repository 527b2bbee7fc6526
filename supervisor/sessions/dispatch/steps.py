"""Stores one attempt's steps, polls its waits, and sends the results to its process.

A step that has begun is stored only if it logs events or is still running at the scheduler's next
tick, so a quick step costs one commit. The first step after a checkpoint is stored at once, because
a later pass uses it to check that it is taking the same path (runtime/recovery/steps.py).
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
from ..rules.messages import Sends
from .channel import Channel
from .recorder import Recorder

# Many steps log an event or two just before they end. If a step ends within this many seconds, its
# start, events and result share one commit.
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
        self._turns = itertools.count(claim.number << 32)  # so turns increase across claims
        self._running: dict[str, Step] = {}
        self._unstored: set[str] = set()  # running steps that are not stored yet
        self._streaming: set[str] = set()  # running steps that are stored as having events
        self._has_saved = False
        self._follows_checkpoint = False
        self._waits: set[str] = set()
        self._to_poll: set[str] = set()
        self._unanswered = 0  # Await commands that are not yet answered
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
        """Stores new steps and polls the waits, if either is due. Call it after each pipe read."""
        if self._follows_checkpoint:
            self.announce()
        if (self._to_poll or (self._was_nudged and self._waits)) and not self._is_polling:
            is_nudge, names = not self._to_poll, self._to_poll or self._waits.copy()
            self._is_polling, self._to_poll = True, set()
            self._was_nudged &= not is_nudge
            at, turn = node_time(), self.next_turn()
            self._submit_await(
                do.Await(self._claim, self._run, names, at, turn, only_ending=is_nudge)
            )

    def announce(self) -> None:
        """Stores the running steps that are not stored yet."""
        if self._unstored:
            self._save([self._running[name] for name in self._unstored])

    def nudge(self) -> None:
        """Polls the waits, because a signal, an answer or a timeout may have ended one."""
        self._was_nudged = bool(self._waits)
        self.flush()

    def offer_to_park(self, idle_for: float) -> None:
        """Asks the attempt to give up its process, if it has been idle for that long."""
        since, is_settled = self._idle_since, not (self._unanswered or self._asked_to_park)
        if since is not None and is_settled and time.monotonic() - since >= idle_for:
            self._asked_to_park = True
            self._channel.control(wire.Park(self._slot))

    def close(self) -> None:
        self._waits.clear()
        self._to_poll.clear()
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
        copies = list(map(replace, steps)) if streams else steps  # the rule modifies them
        command = do.SaveSteps(self._claim, self._run, copies, node_time(), is_first, sent, streams)
        self._recorder.submit(command, reply)

    def _wait(self, frame: wire.Wait) -> None:
        self._waits.add(frame.name)
        if frame.step is None:
            self._to_poll.add(frame.name)
            return
        record, now = wire.Step(*frame.step), node_time()
        new = Step(self._run, record.name, record.number, record.kind, "waiting", started=now)
        asks = Sends(asks=frame.asks, traceparent=frame.traceparent) if frame.asks else None
        turn = self.next_turn()
        self._submit_await(
            do.Await(self._claim, self._run, [new.name], now, turn, new, frame.seconds, asks)
        )

    def _submit_await(self, command: do.Await) -> None:
        self._unanswered += 1
        self._recorder.submit(command, partial(self._awaited, command))

    def _awaited(self, command: do.Await, found: do.Records | None) -> None:
        self._unanswered -= 1
        self._is_polling &= command.new is not None
        # Reply in the order in which a later pass replays the waits, so that a race keeps its
        # winner.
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
        """Sets the timer for the next poll, unless it is set for sooner.

        None cancels it. The timer only starts a poll: the store's clock decides whether a wait is
        due.
        """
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
