"""Ends the waits of a run under test: with the given signals, stand-ins, and skipped time."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from msgspec import json

from .. import wire
from ..errors import Violation
from ..events import DONE
from ..steps import outcomes
from ..values import Codec, decode_json
from .record import RUN, Outcome, Record


class Waits:
    def __init__(
        self,
        record: Record,
        signals: Mapping[str, Any],
        stand_ins: Mapping[str, Callable[..., Outcome]],
    ) -> None:
        self._record = record
        self._signals = signals
        self._stand_ins = stand_ins
        self._due: dict[str, float] = {}
        self._asks: dict[str, list[wire.Ask]] = {}
        # The state of each session that the run has asked.
        self._states: dict[tuple[str, str | None], dict[Any, Any]] = {}

    def begin(self, frame: wire.Wait) -> None:
        if frame.seconds is not None:
            self._due[frame.name] = self._record.outcome.seconds + frame.seconds
        if frame.step and frame.step.kind not in ("sleep", "signal"):
            self._asks[frame.name] = frame.asks

    def settle(self, names: Collection[str]) -> list[wire.Step]:
        """Ends the waits that can end now. If none can, skips time to the first that is due.

        Raises Violation if a worker that was asked has no stand-in.
        """
        waits, outcome = [self._record.steps[name] for name in names], self._record.outcome
        over = [ended for wait in waits if (ended := self._ended(wait))]
        if not over and (times := [self._due[name] for name in names if name in self._due]):
            outcome.seconds = max(outcome.seconds, min(times))
            over = [ended for wait in waits if (ended := self._ended(wait))]
        return over

    def _ended(self, wait: wire.Step) -> wire.Step | None:
        status: wire.Status
        if wait.status != "waiting":
            return wait
        if wait.kind == "signal" and wait.name in self._signals:
            codec = Codec()
            status, result = "done", codec.json(self._signals[wait.name], "signal", codec.message)
        elif (answers := self._answers(wait.name)) is not None:
            status, result = outcomes.answered(wait.kind, answers)
        elif self._due.get(wait.name, float("inf")) <= self._record.outcome.seconds:
            status, result = outcomes.out_of_time(wait.kind)
        else:
            return None
        return self._record.save(wait._replace(status=status, result=result))

    def _answers(self, name: str) -> list[tuple[str, bytes]] | None:
        """Runs the stand-ins that a wait asked, and returns their terminal events.

        Returns None if the wait asked nothing, or if a stand-in stays parked.
        """
        if name not in self._asks:
            return None
        ends = [self._ask(*ask) for ask in self._asks.pop(name)]
        return None if any(end.status == "parked" for end in ends) else list(map(_answer, ends))

    def _ask(self, worker: str, session: str | None, message: bytes) -> Outcome:
        if worker not in self._stand_ins:
            advice = f"give testing.run a stand-in, as workers={{{worker!r}: handler}}"
            raise Violation("unknown_worker", f"no worker is named {worker!r}; {advice}")
        end = self._stand_ins[worker](
            decode_json(message), state=self._states.get((worker, session))
        )
        if session is not None:
            self._states[worker, session] = end.state
        return end


def _answer(end: Outcome) -> tuple[str, bytes]:
    error = {"run": RUN, "reason": end.reason, "message": end.message}
    return end.status, json.encode(end.result if end.status == DONE else error)
