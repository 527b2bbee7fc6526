"""The rules for accepting messages: room, idempotency and dead letters."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from ..config import Limits
from ..core.errors import Conflict, Error, MailboxFull, NotFound
from ..core.records import Backlog, Checkpoint, Refusal, Run, Session
from ..store.port import Work
from .books import Books
from .commands import OVERDUE, Accept, Letter


class Capacity(Struct):
    """What this node knows of how much there is room for."""

    limits: Limits
    mailboxes: Mapping[str, int]  # by worker
    backlogs: dict[str, Backlog]  # by worker, as of the last commit


class Mailboxes:
    def __init__(self, books: Books, capacity: Capacity, accepts: Iterable[Accept]) -> None:
        self._books = books
        self._capacity = capacity
        self._refusals: list[Refusal] = []
        keys = {
            (letter.key, letter.idempotency)
            for accept in accepts
            for letter in accept.letters
            if letter.idempotency is not None and letter.key in books.sessions
        }
        self._earlier = {
            (run.key, run.idempotency): books.know(run)
            for run in (books.store.runs.with_idempotency(keys) if keys else ())
        }

    def accept(self, command: Accept) -> list[Run | Error]:
        if command.atomic and (refusal := self.refusal_of_any(command.letters)):
            return [refusal] * len(command.letters)
        outcomes: list[Run | Error] = []
        for letter in command.letters:
            session = self._books.sessions[letter.key]
            outcome = (
                self._precedent(session, letter)
                or self._no_room(session, 1, 1, len(letter.message))
                or self.deliver(letter)
            )
            if command.note_refusals and isinstance(outcome, MailboxFull):
                refused = Refusal(session.worker, session.key, outcome.reason, self._books.now)
                self._refusals.append(refused)
            outcomes.append(outcome)
        return outcomes

    def refusal_of_any(self, letters: Sequence[Letter]) -> Error | None:
        """Why these can't all be accepted, if so."""
        to_session: Counter[str] = Counter()
        to_worker: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        keyed: dict[tuple[str, str], bytes] = {}
        for letter in letters:
            session = self._books.sessions[letter.key]
            if isinstance(precedent := self._precedent(session, letter), Error):
                return precedent
            if letter.idempotency is not None:
                if (twin := keyed.get((letter.key, letter.idempotency))) is not None:
                    if twin != letter.message:
                        return _key_reused()
                    continue
                keyed[letter.key, letter.idempotency] = letter.message
            if precedent is None:
                worker = session.worker
                to_session[letter.key] += 1
                to_worker[worker] += 1
                sizes[worker] += len(letter.message)
                wanted = to_session[letter.key], to_worker[worker], sizes[worker]
                if refusal := self._no_room(session, *wanted):
                    return refusal
        return None

    def deliver(self, letter: Letter) -> Run:
        books = self._books
        session = books.sessions[letter.key]
        run = Run(letter.run, letter.key, session.next_seq, len(letter.message))
        run.accepted, run.submitted = letter.accepted, books.now
        if letter.idempotency is not None:
            run.idempotency, run.digest = letter.idempotency, _digest(letter.message)
            self._earlier[letter.key, letter.idempotency] = run
        if letter.timeout is not None:
            run.deadline = books.now + letter.timeout
        if letter.deadline is not None:
            deadline = books.store.instant(letter.deadline)
            run.deadline = deadline if run.deadline is None else min(deadline, run.deadline)
        start = self._revive(session, books.runs[letter.revives], run) if letter.revives else None
        books.add_run(session, Work(run, letter.message, start))
        if run.deadline is not None:
            books.soonest_deadline = min(books.soonest_deadline, run.deadline - books.now)
            if run.deadline <= books.now:
                books.end(session, run, OVERDUE)
        return run

    def flush(self) -> bool:
        """Writes the refusals down, and says whether there were any."""
        if self._refusals:
            self._books.store.dead_letters.note(self._refusals, self._capacity.limits.dead_letters)
        return bool(self._refusals)

    def _precedent(self, session: Session, letter: Letter) -> Run | Error | None:
        """What an earlier request makes of this one."""
        if letter.revives:
            dead = self._books.runs.get(letter.revives)
            if not (dead and dead.dead):
                return NotFound("unknown_run", f"run {letter.revives} is not a dead letter")
        if letter.idempotency is None:
            return None
        earlier = self._earlier.get((letter.key, letter.idempotency))
        if earlier is None or not session.has(earlier):
            return None
        return earlier if earlier.digest == _digest(letter.message) else _key_reused()

    def _no_room(self, session: Session, here: int, in_worker: int, size: int) -> Error | None:
        capacity, worker = self._capacity, session.worker
        if (mailbox := capacity.mailboxes.get(worker)) is None:
            return unknown_worker(worker, capacity.mailboxes)
        limits, growth = capacity.limits, self._books.growth[worker]
        backlog = capacity.backlogs.get(worker) or Backlog()
        if session.waiting + here > mailbox:
            full = f"the mailbox of {session.key!r} is at its limit of {mailbox} waiting messages"
        elif backlog.runs + growth.runs + in_worker > limits.waiting_messages:
            full = f"{worker} is at its limit of {limits.waiting_messages:,} waiting messages"
        elif backlog.size + growth.size + size > limits.waiting_bytes:
            full = f"{worker} is at its limit of {limits.waiting_bytes:,} bytes of messages"
        else:
            return None
        return MailboxFull("mailbox_full", full)

    def _revive(self, session: Session, dead: Run, run: Run) -> Checkpoint | None:
        """Returns the checkpoint that `run` starts from."""
        dead.dead = False
        self._books.touch(session, dead)
        saved = self._books.store.runs.checkpoint(dead.id)
        return Checkpoint(run.id, saved.progress, 0, 0) if saved else None


def unknown_worker(name: str, known: Iterable[str]) -> NotFound:
    there_are = ", ".join(known) or "none"
    return NotFound("unknown_worker", f"no worker is named {name!r}; there are: {there_are}")


def _digest(message: bytes) -> bytes:
    return hashlib.sha256(message).digest()


def _key_reused() -> Conflict:
    return Conflict("idempotency_conflict", "that Idempotency-Key came with another message")
