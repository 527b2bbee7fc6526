"""Accepts or refuses callers' messages: idempotency keys, room, and retries of dead letters."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ...core.clocks import StoreTime
from ...core.errors import Conflict, Error, MailboxFull, NotFound
from ...core.records import Backlog, Checkpoint, Refusal, Run, Session, Work
from . import mailbox, runs, timers, waits
from .commands import CANCELLED, Accept, Stop
from .messages import Message
from .unit_of_work import UnitOfWork

type ByKey = dict[tuple[str, str], Run]  # by session and idempotency key


class Admission:
    def __init__(self, unit: UnitOfWork, messages: Sequence[Message]) -> None:
        """`messages` must include every message that this transaction will be asked to accept."""
        self._unit = unit
        self._refusals: list[Refusal] = []
        keys = {
            (message.key, message.idempotency)
            for message in messages
            if message.idempotency is not None and message.key in unit.sessions
        }
        retried = (unit.runs.get(message.retry_of) for message in messages if message.retry_of)
        keys.update((run.key, run.idempotency) for run in retried if run and run.idempotency)
        stored = unit.store.runs.with_idempotency(keys) if keys else {}
        self._by_key: ByKey = {key: unit.track(run) for key, run in stored.items()}

    def accept(self, command: Accept) -> list[Run | Error]:
        unit = self._unit
        outcomes, admitted = self._decide(command)
        errors = [outcome for outcome in outcomes if isinstance(outcome, Error)]
        if command.atomic and errors:
            return [errors[0]] * len(outcomes)
        for message, run in admitted:
            self._admit(message, run)
        if errors and command.note_refusals:
            self._refusals += [
                Refusal(unit.sessions[message.key].worker, message.key, outcome.reason, unit.now)
                for message, outcome in zip(command.messages, outcomes, strict=False)
                if isinstance(outcome, MailboxFull)
            ]
        return outcomes

    def flush(self) -> bool:
        """Stores the refusals as dead letters. Returns True if there were any."""
        if self._refusals:
            unit = self._unit
            unit.store.dead_letters.note(self._refusals, unit.policy.limits.dead_letters)
        return bool(self._refusals)

    def _decide(self, command: Accept) -> tuple[list[Run | Error], list[tuple[Message, Run]]]:
        """Returns each message's outcome, and the messages that make new runs. Changes nothing."""
        unit = self._unit
        outcomes: list[Run | Error] = []
        admitted: list[tuple[Message, Run]] = []
        new_keys: ByKey = {}
        retried: set[str | None] = set()
        delayed: dict[str, Backlog] = defaultdict(Backlog)
        for message in command.messages:
            session, size = unit.sessions[message.key], len(message.body)
            outcome = self._duplicate_or_conflict(session, message, new_keys, retried)
            due_at = self._due_at(message)
            if outcome is None and command.only_repeats:
                outcome = MailboxFull("mailbox_full", "other messages are waiting for room")
            elif outcome is None and due_at is not None and session.worker in unit.policy.workers:
                earlier = delayed[message.key]
                outcome = timers.refusal(unit, session, earlier.count + 1, earlier.size + size)
            elif outcome is None:
                outcome = mailbox.refusal(unit, session, size, message.if_busy)
            if outcome is None:
                outcome = Run(message.run, message.key, session.next_seq, size, due_at=due_at)
                admitted.append((message, outcome))
                retried.add(message.retry_of)
                if due_at is None:
                    unit.count(session, 1, size)  # reserves the room, until the loop ends
                else:
                    outcome.status = "delayed"
                    delayed[message.key].add(1, size)
                if message.idempotency is not None:
                    outcome.idempotency, outcome.digest = message.idempotency, _digest(message)
                    new_keys[message.key, message.idempotency] = outcome
            outcomes.append(outcome)
            if command.until_refused and isinstance(outcome, Error):
                break
        for _, run in admitted:
            if run.due_at is None:
                unit.count(unit.sessions[run.key], -1, -run.size)
        return outcomes, admitted

    def _due_at(self, message: Message) -> StoreTime | None:
        """Returns when a delayed message is due, or None if it is due now."""
        unit = self._unit
        if message.at is not None:
            due_at = unit.store.instant(message.at)
            return due_at if unit.now < due_at else None
        return unit.now + message.delay if message.delay else None

    def _duplicate_or_conflict(
        self, session: Session, message: Message, new_keys: ByKey, retried: Collection[str | None]
    ) -> Run | Error | None:
        """Checks the message against earlier requests.

        Returns the earlier run if the message is a duplicate, an Error if it conflicts with one,
        and None if it is new.
        """
        if message.retry_of:
            dead = self._unit.runs.get(message.retry_of)
            if dead and dead.dead and session.has(dead) and dead.id not in retried:
                return None
            return NotFound("unknown_run", f"run {message.retry_of} is not a dead letter")
        if session.job and session.exists and not message.job:
            return Conflict("job_session", f"{session.key!r} is a job's session; use another name")
        if message.job and session.exists and not session.job:
            return Conflict("job_session", f"{session.key!r} is in use, and not by a job")
        if message.idempotency is None:
            return None
        key = message.key, message.idempotency
        earlier = new_keys.get(key) or self._by_key.get(key)
        if earlier is None or not session.has_events_of(earlier):
            return None
        if earlier.digest != _digest(message):
            problem = "that Idempotency-Key was used for another message; use a new key"
            return Conflict("idempotency_conflict", problem)
        return earlier

    def _admit(self, message: Message, run: Run) -> None:
        unit, session = self._unit, self._unit.sessions[message.key]
        session.note_message(is_job=message.job)
        run.accepted, run.caller, run.priority = message.accepted, message.caller, message.priority
        run.traceparent = message.traceparent
        if message.if_busy == "cancel" and session.pending:
            runs.stop(
                unit, session, Stop(session.key, None, CANCELLED, session.pending, gentle=True)
            )
        if message.timeout is not None:
            run.deadline = (run.due_at or unit.now) + message.timeout
        if message.deadline is not None:
            deadline = unit.store.instant(message.deadline)
            run.deadline = deadline if run.deadline is None else min(deadline, run.deadline)
        work = Work(run, message.body)
        if message.retry_of:
            self._take_over(session, dead := unit.runs[message.retry_of], run)
            work.checkpoint = None if message.fresh else self._progress_of(dead, run)
        if run.idempotency is not None:
            self._by_key[run.key, run.idempotency] = run
        mailbox.enqueue(unit, session, work)

    def _take_over(self, session: Session, dead: Run, retry: Run) -> None:
        """Links a dead letter to its retry, which inherits its trace and its idempotency key.

        The key is not inherited if a later message has reused it.
        """
        dead.dead, dead.retried_as, retry.retry_of = False, retry.id, dead.id
        retry.first_run = dead.first_run or dead.id
        retry.traceparent = retry.traceparent or dead.traceparent
        if dead.idempotency and self._by_key[dead.key, dead.idempotency].id == dead.id:
            retry.idempotency, retry.digest = dead.idempotency, dead.digest
        self._unit.touch(session, dead)

    def _progress_of(self, dead: Run, retry: Run) -> Checkpoint | None:
        """Copies the dead letter's steps to the retry, and returns the checkpoint to start from."""
        saved = self._unit.store.runs.checkpoint(dead.id)
        waits.hand_over(self._unit, dead, retry)
        return saved and replace(saved, run=retry.id, tail_from=0, logged=0)


def _digest(message: Message) -> bytes:
    return hashlib.sha256(message.body).digest()
