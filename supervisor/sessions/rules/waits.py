"""A run's waits: for a timer, for a signal, or for the runs that it has asked.

A signal or an answer is stored separately from its wait, and only *nudges* the session: it wakes a
parked run, or tells the owner to poll. The wait itself is ended by `settle`, which the run's owner
asks for: when the wait begins, after each nudge, when its time is up, and last as the run is
parked. All of that happens under the session's lock, so a signal or answer is either seen as the
run parks, or arrives later and wakes the run.

A run may have thousands of waits at once. So a nudge marks the wait that it is for as `answered`,
and the owner then reads only the waits that are marked or due.
"""

from collections.abc import Collection, Sequence

from msgspec import json

from supervisord_lite.runtime.steps import outcomes
from supervisord_lite.runtime.values import decode_json, too_large

from ...core.clocks import NodeTime
from ...core.errors import Conflict, Error, MailboxFull
from ...core.records import Ask, Run, Session, Signal, Step
from . import commands as do
from . import runs
from .deliveries import Deliveries
from .unit_of_work import UnitOfWork


class RunMustFail(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.ending = do.Ending("failed", reason, message)


def begin(unit: UnitOfWork, deliveries: Deliveries, run: Run, command: do.Await) -> None:
    assert command.new
    wait, store = command.new, unit.store
    wait.due_at = None if command.seconds is None else unit.now + command.seconds
    store.steps.save([wait])
    unit.has_written = True
    if command.asks:
        # The retry of a dead letter keeps the answers that the failed run got, so those asks are
        # not sent again.
        answered = {ask.place for ask in store.asks.of(run.id, wait.name)} if run.retry_of else ()
        unanswered = {n: one for n, one in enumerate(command.asks.immediate) if n not in answered}
        store.asks.add(
            [
                Ask(one.run or "", one.key, run.id, run.key, wait.name, n)
                for n, one in unanswered.items()
            ]
        )
        deliveries.add(unanswered.values(), command.at, asker=run)


def poll(unit: UnitOfWork, run: Run, command: do.Await) -> list[Step]:
    """Ends those of the named waits that can end, and returns all the waits that it read.

    Raises RunMustFail.
    """
    if command.only_ending:
        found = unit.store.steps.ending(run.id, unit.now)
    else:
        found = unit.store.steps.get(run.id, command.names)
    named = [wait for wait in found if wait.name in command.names]
    settle(unit, run, named, command.at, command.turn)
    return found


def settle(unit: UnitOfWork, run: Run, waits: Sequence[Step], at: NodeTime, turn: int) -> None:
    """Ends those of these waits that can end. Raises RunMustFail."""
    store = unit.store
    waiting = [wait for wait in waits if wait.status == "waiting"]
    for_signals = [wait.name for wait in waiting if wait.kind == "signal"]
    for_runs = [wait.name for wait in waiting if wait.kind not in ("signal", "sleep")]
    signals = {signal.name: signal for signal in store.signals.get(run.id, for_signals)}
    answered = set(for_runs) - store.asks.still_open(run.key, for_runs)
    for name in answered:  # first, so that nothing is removed if the run must fail
        _check_size(unit, run, name)
    for wait in waiting:
        signal, due_at = signals.get(wait.name), wait.due_at
        if wait.name in answered:
            _take_answers(unit, wait)
        elif signal and (due_at is None or signal.received_at <= due_at):
            wait.status, wait.result = "done", signal.value
            store.signals.remove(run.id, [wait.name])
        elif due_at is not None and due_at <= unit.now:
            wait.status, wait.result = outcomes.out_of_time(wait.kind)
    if over := [wait for wait in waiting if wait.status != "waiting"]:
        for wait in over:
            wait.finished, wait.turn = at, turn
        store.steps.save(over)
        unit.has_written = True


def park(unit: UnitOfWork, session: Session, run: Run, command: do.Park) -> None:
    """Parks the run on its waits, unless one has ended, in which case the run stays claimable.

    Raises RunMustFail.
    """
    run.waking = True
    waits = unit.store.steps.get(run.id, command.names)
    settle(unit, run, waits, command.at, command.turn)
    if not waits or any(wait.status != "waiting" for wait in waits):
        unit.go_to_back_of_line(session)
        return
    if any(wait.kind == "ask" for wait in waits):
        _check_no_cycle(unit, session, set(command.names))
    first = min(waits, key=lambda wait: wait.number)
    due_at = min((wait.due_at for wait in waits if wait.due_at is not None), default=None)
    runs.park(unit, session, f"{first.kind.removesuffix('_all')}:{first.name}", due_at)


def signal(unit: UnitOfWork, session: Session, command: do.Signal) -> Run | Error:
    store, name = unit.store, command.name
    if command.run is None:
        run, which = next(iter(unit.open_runs(session, 1)), None), "it has no open run"
    else:
        run, which = unit.open_run(command.run), f"run {command.run!r} is not open"
    if run is None or not session.has(run):
        return Conflict("no_open_run", f"{session.key!r} can't take a signal, as {which}")
    waits = [wait for wait in store.steps.get(run.id, [name]) if wait.kind == "signal"]
    taken = [wait.result for wait in waits if wait.status == "done" and wait.result]
    for earlier in taken or [one.value for one in store.signals.get(run.id, [name])]:
        if _content(earlier) == _content(command.value):
            return run
        return Conflict("signal_conflict", f"the signal {name!r} already has another value")
    is_awaited, most = any(wait.status == "waiting" for wait in waits), unit.policy.limits.signals
    if not is_awaited and store.signals.count(run.id) >= most:
        limit = f"{most:,} signals that it has yet to wait for (limits.signals)"
        return MailboxFull("too_many_signals", f"run {run.id} is at its limit of {limit}")
    store.signals.add(Signal(run.id, name, unit.now, command.value))
    unit.has_written = True
    if is_awaited:
        runs.nudge(unit, session, run.id, [name])
    return run


def hand_over(unit: UnitOfWork, dead: Run, retry: Run) -> None:
    """Gives a dead letter's finished steps, signals and answers to the run that retries it."""
    retry.has_steps = dead.has_steps
    unit.store.steps.copy_done(dead.id, retry.id)
    unit.store.signals.pass_on(dead.id, retry.id)
    unit.store.asks.pass_on(dead.id, retry.id)


def _check_size(unit: UnitOfWork, run: Run, name: str) -> None:
    size, most = unit.store.asks.size(run.id, name), unit.policy.limits.step_result
    if size > most:
        error = too_large(f"the result of {name!r}", size, most, "step_result")
        raise RunMustFail(error.reason, str(error))


def _take_answers(unit: UnitOfWork, wait: Step) -> None:
    """Ends the wait with the answers to its asks.

    If the wait fails, the answers stay stored, so that a retry of the dead letter can use them.
    """
    asks = unit.store.asks.of(wait.run, wait.name)
    answers = [(ask.status, ask.answer or b"null") for ask in asks]
    wait.status, wait.result = outcomes.answered(wait.kind, answers)
    if wait.status == "done":
        unit.store.asks.remove(wait.run, wait.name)


def _check_no_cycle(unit: UnitOfWork, session: Session, names: Collection[str]) -> None:
    """Raises RunMustFail if parking on these asks would cause a deadlock.

    An ask waits for the asked session's current run, and so for whatever that run has asked in
    turn. The last run of a cycle to be parked sees the whole cycle.
    """
    asked_by: dict[str, str] = {}
    asks = [ask for ask in unit.store.asks.open([session.key]) if ask.name in names]
    while reached := {ask.key: ask.asker_key for ask in asks if ask.key not in asked_by}:
        asked_by |= reached
        if session.key in reached:
            cycle = [session.key, asked_by[session.key]]
            while cycle[-1] != session.key:
                cycle.append(asked_by[cycle[-1]])
            problem = f"these sessions wait for one another: {' asks '.join(reversed(cycle))}"
            raise RunMustFail("deadlock", problem)
        asks = unit.store.asks.open(reached)


def _content(value: bytes) -> bytes:
    return json.encode(decode_json(value), order="sorted")
