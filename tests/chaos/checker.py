"""Holds a history to the promises. It has no I/O, and knows nothing of the product's insides.

Promise 7 has no rule of its own: the nodes' wall clocks are hours apart while the others are held.
The rules for plans are in step_rules.py and timer_rules.py.
"""

import math
from collections import Counter, defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

from . import step_rules, timer_rules  # noqa: F401 (importing them registers their rules)
from .history import MAILBOX, MAX_RESTARTS
from .inside.actors import fold
from .rules import RULES, TERMINAL, output_of, promise, reason_of, runs_in

POISON = ("exit", "raise")


class Violation(NamedTuple):
    promise: int | None
    rule: str
    detail: str

    def __str__(self):
        promise = f"promise {self.promise}, " if self.promise else ""
        return f"{promise}{self.rule.replace('_', ' ')}: {self.detail}"


def check(history):
    return [
        Violation(promise, rule.__name__, detail)
        for promise, rule in RULES
        for detail in rule(history)
    ]


@promise(1)
def attempts_never_overlap(history):
    current, displaced = {}, set()
    for pulse in (pulse for pulse in history.pulses if pulse.sign != "poisoned"):
        last = current.get(pulse.session, pulse)
        if pulse.attempt != last.attempt:
            if pulse.attempt in displaced:
                yield f"{pulse} came after {last}"
            displaced.add(last.attempt)
        current[pulse.session] = pulse


@promise(1)
def messages_are_queued_in_the_order_acknowledged(history):
    sends = {send.message["tag"]: send for send in history.sends}
    for name, session in history.sessions.items():
        latest = -math.inf
        for run in session.runs:
            if send := sends.get(run.message["tag"]):
                has_its_place = send.acknowledged is not None and "delay" not in send.message
                if has_its_place and send.acknowledged < latest:
                    yield f"{name}: {run.id} is behind a message sent after its acknowledgement"
                latest = max(latest, send.began)


@promise(1)
def runs_take_their_turns(history):
    for name, session in history.sessions.items():
        # A waiting run can be cancelled or time out while another streams.
        ran = [run for run in session.runs if run.status == "done" or len(run.events) > 1]
        for earlier, later in pairwise(run for run in ran if run.events):
            if earlier.events[-1].id > later.events[0].id:
                yield f"{name}: {later.id} logged an event before {earlier.id} had ended"


@promise(1)
def a_run_that_was_stopped_before_it_began_never_executes(history):
    executed = {pulse.run for pulse in history.pulses[_since_the_upgrade(history) :]}
    for name, run in runs_in(history):
        if not run.attempts and run.id in executed:
            yield f"{name}: {run.id} is {run.status} with no attempt, and yet it executed"


@promise(3)
def nothing_executes_twice_without_a_fault(history):
    """An attempt is followed by another only if its process ended or its node lost the store.

    Or else its handler was left by parking or by `Retry`, which it notes as "paused".

    Faults come many times a second, so that one came meanwhile would excuse nearly anything. The
    process must also have given no later sign of life.

    A node also kills its processes when its lease lapses. On a busy machine that can happen after a
    fault is over, and the node may say so only once another has taken the run over.
    """
    kinds = {run.id: run.message["kind"] for _, run in runs_in(history)}
    last_sign = {pulse.process: place for place, pulse in enumerate(history.pulses)}
    poisons = {
        p.process for p in history.pulses if kinds.get(p.run) == "exit" or p.sign == "poisoned"
    }
    paused = {pulse.attempt for pulse in history.pulses if pulse.sign == "paused"}
    upgraded, last_lapse = _since_the_upgrade(history), max(history.lapses, default=0)
    attempts = defaultdict(dict)  # of each run: the place and the process of each one's first pulse
    for place, pulse in enumerate(history.pulses):
        attempts[pulse.run].setdefault(pulse.attempt, (place, pulse.process))
    for run, starts in attempts.items():
        for (attempt, (began, process)), (_, (again, _)) in pairwise(starts.items()):
            if attempt in paused or began < upgraded:
                continue
            faults = {f.kind for f in history.faults if f.began <= again and f.ended >= began}
            had_cause = faults or process in poisons or last_lapse > began
            has_died = last_sign[process] < again and had_cause
            if not (has_died or kinds.get(run) == "raise" or any(map(_cuts_a_node_off, faults))):
                yield f"{run} executed again, and nothing had happened to its process {process[0]}"


@promise(2)
def acknowledged_messages_are_kept(history):
    tags = {run.message["tag"] for _, run in runs_in(history)}
    for send in history.sends:
        if send.acknowledged is not None and send.message["tag"] not in tags:
            yield f"{send.session}: {send.message['tag']} was acknowledged and is gone"


@promise(2)
def acknowledged_cancels_hold(history):
    for name, run in runs_in(history):
        if run.id in history.cancels_acknowledged and reason_of(run) not in (
            "cancelled",
            "deadline",
        ):
            yield f"{name}: {run.id} was cancelled and yet ended as {reason_of(run)}"


@promise(2)
def what_was_shown_is_kept(history):
    logs = {name: {e.id: e for e in session.log} for name, session in history.sessions.items()}
    for reading in history.readings:
        log = logs.get(reading.session, {})
        for event in reading.events:
            if event != log.get(event.id):
                yield f"{reading.session}: a reader got {event}; the log has {log.get(event.id)}"
                break
    endings = {run.message["tag"]: run.events[-1].data for _, run in runs_in(history) if run.events}
    for send in history.sends:
        if send.result not in (None, kept := endings.get(send.message["tag"])):
            yield f"{send.session}: a caller got {send.result}; the log has {kept}"


@promise(3)
def readers_see_no_gap_and_no_repeat(history):
    runs = {run.id: run for _, run in runs_in(history)}
    for name, session in history.sessions.items():
        if [event.id for event in session.log] != list(range(len(session.log))):
            yield f"{name}: the log's ids don't count from 0"
    for reading in history.readings:
        got = [event.id for event in reading.events]
        if reading.run is None:
            due = list(range(reading.start, reading.start + len(got)))
        elif reading.run in runs:
            due = [event.id for event in runs[reading.run].events]
            due = due if reading.finished else due[: len(got)]
        else:
            continue
        if got != due:
            yield f"{reading.session}: a reader got ids {got} in place of {due}"


@promise(3)
def each_step_is_logged_once(history):
    for name, run in runs_in(history):
        if "plan" in run.message:
            continue
        got, steps = [token[:2] for token in output_of(run)], run.message.get("steps", 0)
        due = [[run.message["tag"], step] for step in range(steps)]
        if got != (due if run.status == "done" else due[: len(got)]):
            yield f"{name}: {run.id}, {run.message}, logged {got}"


@promise(3)
def state_changes_apply_once(history):
    for name, session in history.sessions.items():
        possible = {0}
        for run in session.runs:
            possible = {after for before in possible for after in _checksums(before, run)}
            if reason_of(run) == "done":
                if (result := run.events[-1].data) not in possible:
                    yield f"{name}: {run.id} returned {result}, not one of {possible}"
                    break
                possible = {result}
        else:
            if session.checksum not in possible:
                yield f"{name}: the state is {session.checksum}, not one of {possible}"


@promise(3)
def each_message_is_accepted_once(history):
    stored = defaultdict(list)
    for name, run in runs_in(history):
        if "of" not in run.message:  # a plan's letters and asks have their own rules
            stored[name, run.message["tag"]].append(run.id)
    for send in history.sends:
        runs = stored.pop((send.session, send.message["tag"]), [])
        if len(send.runs.union(runs)) > (0 if send.refused else 1):
            yield f"{send} is stored as {runs}"
    forwarded = Counter(letter for _, run in runs_in(history) for letter in _forwarded(run))
    for letter in stored.keys() | forwarded.keys():
        if (count := len(stored.get(letter, ()))) != forwarded[letter]:
            yield f"{letter} was committed {forwarded[letter]} times and accepted {count} times"


@promise(3)
def sends_arrive_in_their_senders_order(history):
    # The place of each message among all that its session has sent.
    places = {
        letter: (name, place)
        for name, session in history.sessions.items()
        for place, letter in enumerate(one for run in session.runs for one in _forwarded(run))
    }
    for name, session in history.sessions.items():
        latest = {}
        for run in session.runs:
            sender, place = places.get((name, run.message["tag"]), (None, 0))
            if place < latest.get(sender, 0):
                yield f"{name}: {run.message['tag']} came after a later message of {sender}"
            latest[sender] = place


@promise(4)
def each_run_ends_once(history):
    for name, run in runs_in(history):
        names = [event.name for event in run.events]
        if not [n for n in names if n in TERMINAL] == names[-1:] == [run.status]:
            yield f"{name}: {run.id} is {run.status}, with events {names}"


@promise(4)
def each_ending_has_a_cause(history):
    unwanted = history.cancels_asked | step_rules.abandoned_runs(history)
    upgraded = max((fault.ended for fault in history.faults if fault.kind == "upgrade"), default=0)
    on_the_first_release = {pulse.run for pulse in history.pulses[:upgraded]}
    for name, run in runs_in(history):
        kind = run.message["kind"]
        explained = {
            None: True,  # for the rule above
            "done": kind not in (*POISON, "refuse"),
            "cancelled": run.id in unwanted,
            "deadline": "timeout" in run.message,
            "fail": kind == "refuse",
            "mailbox_full": "forward" in run.message and run.id in on_the_first_release,
            "max_restarts": True,  # for the rule below
        }
        if not explained.get(reason_of(run)):
            yield f"{name}: {run.id}, {run.message}, ended with {run.events[-1]}"


@promise(5)
def runs_pay_only_for_their_own_crashes(history):
    ended = {pulse.attempt for pulse in history.pulses if pulse.sign == "end"}
    poisoned = {pulse for pulse in history.pulses if pulse.sign == "poisoned"}
    victims = Counter(pulse.run for pulse in poisoned if pulse.attempt not in ended)
    for name, run in runs_in(history):
        if reason_of(run) == "max_restarts" and run.attempts - victims[run.id] <= MAX_RESTARTS:
            others = f"{victims[run.id]} of them ended by another's poison"
            yield f"{name}: {run.id} was given up after {run.attempts} attempts, {others}"


@promise(5)
def mailboxes_are_bounded(history):
    for name, depth in history.depths:
        if depth > MAILBOX + 1:  # a run that was interrupted waits again
            yield f"{name}: {depth} messages were waiting"


@promise(6)
def nothing_outlives_its_supervisor(history):
    yield from history.survivors


@promise(None)
def nothing_unexpected_happens(history):
    yield from history.surprises


def _cuts_a_node_off(fault):
    return "postgres" in fault or fault.startswith("freeze_supervisor_")


def _since_the_upgrade(history):
    """The place of the first pulse that is sure to be from today's code.

    In 0.1.0, a run that is cancelled while it waits can execute, and the next can execute twice.
    """
    return max((fault.ended for fault in history.faults if fault.kind == "upgrade"), default=0)


def _checksums(checksum, run):
    """The states that a run with these events can have left."""
    kind, output, before = run.message["kind"], output_of(run), checksum
    if kind == "plan":
        calls = run.message["plan"] if run.message["checkpoints"] else []
        states = list(accumulate((call["name"] for call in calls), fold, initial=checksum))
        return {fold(states[-1], [run.message["tag"]])} if run.status == "done" else set(states)
    if kind in ("pages", "checkpoints"):
        for token in output:
            before, checksum = checksum, fold(checksum, token)
        output = []
    if run.status == "done":
        return {fold(checksum, [run.message["tag"], *output])}
    return {before, checksum} if kind == "checkpoints" else {checksum}


def _forwarded(run):
    """The session and tag of each message that the run's commits sent."""
    steps = [token[1] for token in output_of(run)] if run.message["kind"] == "pages" else []
    if target := run.message.get("forward"):
        if run.status == "done":
            steps += [*(f"burst-{n}" for n in range(run.message.get("burst", 0))), "end"]
        for step in steps:
            yield target, f"{run.message['tag']}:{step}"
