"""Applies a batch of commands inside one transaction, and hands out claims at its end.

Every promise about order and exactly-once is kept here, under the locks of the sessions' rows.
Event ids are given out here too, so any node can end a run that is waiting.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Final, NamedTuple

from msgspec import Struct

from supervisord_lite.runtime.values import EMPTY_STATE

from ..core.clocks import NodeTime, StoreTime
from ..core.lifecycles import RUN, step
from ..core.records import Checkpoint, Run, Session
from ..store.port import Hint, Store, Work
from . import commands as do
from .books import Books
from .cache import Cache
from .mailboxes import Capacity, Mailboxes
from .retention import sweep

DEFERRED: Final = object()  # the outcome of a command whose sessions were locked by another
_CHAIN_BYTES = 2**20  # of waiting messages, past which runs are handed out one at a time


class Want(NamedTuple):
    """How much of a worker's work this node would take now."""

    sessions: int
    runs: int  # of each


class Grant(Struct):
    """A claim on a session, and the runs to do under it."""

    session: Session
    state: bytes
    work: list[Work]


class Ledger:
    def __init__(
        self,
        store: Store,
        node: str,
        capacity: Capacity,
        commands: Sequence[do.Command],
        cache: Cache,
    ) -> None:
        """Applies the commands. Call `claim` next, if at all, and then `close`."""
        keys: set[str] = set()
        runs: dict[str, str] = {}
        for command in commands:
            keys.update(command.keys())
            runs.update(command.runs())
        self.books = Books(store, cache, keys, runs)
        self.grants: list[Grant] = []
        self.unclaimed: set[str] = set()  # workers that may have sessions left to claim
        self._node = node
        accepts = (command for command in commands if type(command) is do.Accept)
        self._mailboxes = Mailboxes(self.books, capacity, accepts)
        self._retries: dict[str, Session] = {}
        self._busy = keys - self.books.sessions.keys()
        self._cutoffs: dict[str, StoreTime] = {}
        self.outcomes = [self._apply(command) for command in commands]
        if self._cutoffs:
            sweep(self.books, self._cutoffs)

    def claim(self, wants: Mapping[str, Want], look: Collection[str]) -> None:
        """Takes the sessions that have waited longest. The workers in `look` may have others."""
        books = self.books
        lines: dict[str, dict[str, Session]] = defaultdict(dict)
        for worker in look:
            wanted = wants[worker].sessions if worker in wants else 0
            found = books.claimable(worker, wanted) if wanted else []
            lines[worker] = {session.key: session for session in found if session.claimable}
            if len(found) == wanted:
                self.unclaimed.add(worker)
        for session in books.changed.values():
            if session.claimable:
                lines[session.worker][session.key] = session
        if not lines and not self._retries:
            return
        by_depth: dict[int, list[Session]] = defaultdict(list, {1: [*self._retries.values()]})
        for worker, sessions in lines.items():
            line = sorted(sessions.values(), key=_place_in_line)
            count, depth = wants.get(worker, (0, 1))
            for session in line[:count]:
                by_depth[depth if session.pending_bytes < _CHAIN_BYTES else 1].append(session)
            if len(line) > count:
                self.unclaimed.add(worker)
        for depth, chosen in by_depth.items():
            if chosen:
                self._grant(chosen, depth)

    def close(self) -> bool:
        """Writes everything back, and says whether there was anything."""
        books = self.books
        books.flush()
        if books.changed and books.store.shared:
            workers = {session.worker for session in books.changed.values() if session.claimable}
            books.store.hint(self._node, Hint(list(books.changed), list(workers)))
        return self._mailboxes.flush() or bool(books.changed or books.parts)

    def _apply(self, command: do.Command) -> Any:
        if self._busy and not self._busy.isdisjoint(command.keys()):
            self._busy.update(command.keys())  # so that nothing overtakes it
            return DEFERRED
        books = self.books
        match command:
            case do.OwnerCommand():
                self._apply_owners(books.sessions[command.claim.key], command)
            case do.Accept():
                return self._mailboxes.accept(command)
            case do.Stop():
                return self._stop(books.sessions[command.key], command)
            case do.Forget():
                return self._forget(books.sessions[command.key])
            case do.Sweep():
                self._cutoffs[command.key] = command.before
        return None

    def _apply_owners(self, session: Session, command: do.OwnerCommand) -> None:
        if session.owner is None or session.claim != command.claim.number:
            return  # late
        if type(command) is do.Progress:
            if not session.revoked:
                self._progress(session, command)
        elif type(command) is do.Settle:
            if not session.revoked:
                self._settle(session, command)
            if command.release:
                self._release(session)
                self.books.join_line(session)
        elif type(command) is do.Attach:
            if not session.revoked and self._open(command.run):
                self.books.parts.append(command.part)
        elif type(command) is do.Retry:
            if run := self._open(command.run):
                run.streak = command.streak
                session.restarts += 1
                self.books.touch(session, run)
                self._retries[session.key] = session
            else:
                self._release(session)
        elif type(command) is do.Release:
            if (run := self._open(command.run)) and run.status == "running":
                run.status = step(RUN, run.status, "waiting")
                run.attempts -= command.unstarted
                self.books.touch(session, run)
            self._release(session)

    def _progress(self, session: Session, command: do.Progress) -> None:
        books, save = self.books, command.save
        if command.position != session.position:
            # A repeat, or something went missing. A new attempt sorts that out against the log.
            return self._revoke(session)
        if command.runs():
            if not (run := self._attempted(session, command.run, command.started)):
                return None
            if save and (refusal := self._refusal_of(save.sends)):
                books.end(session, run, self._overruling(session, run) or refusal, command.at)
                return self._revoke(session)
            if command.count and run.first_id is None:
                run.first_id = session.next_id
                books.touch(session, run)
        if command.count:
            session.position += command.count
            books.append(
                session, command.run, command.name, command.count, command.data, command.at
            )
        if save:
            mark = session.next_id if save.mark is None else save.mark
            books.checkpoints[command.run] = Checkpoint(
                command.run, save.progress, mark, save.logged
            )
            self._keep(session, save.state, save.sends)
        return None

    def _settle(self, session: Session, command: do.Settle) -> None:
        if not (run := self._attempted(session, command.run, command.started)):
            return
        ending = self._overruling(session, run) or self._refusal_of(command.sends) or command.ending
        if ending.status == "done":
            self._keep(session, command.state, command.sends)
        else:
            self._revoke(session)  # the runs that follow under this claim built on its state
        self.books.end(session, run, ending, command.at)

    def _stop(self, session: Session, command: do.Stop) -> list[Run]:
        if command.run is None:
            runs = self.books.open_runs(session, command.count)
        else:
            run = self._open(command.run)
            runs = [run] if run and run.key == session.key else []
        for run in runs:
            under_way = run.status == "running" and session.owner is not None
            if under_way and command.gentle and not session.revoked:
                session.cancelling = run.id
                self.books.touch(session)
            else:
                self.books.end(session, run, self._overruling(session, run) or command.ending)
                if under_way:
                    self._revoke(session)
        return runs

    def _forget(self, session: Session) -> bool:
        if session.pending:
            return False
        session.first_id, session.first_seq = session.next_id, session.next_seq
        session.handled = session.restarts = 0
        session.sweep_at = StoreTime(0)
        self.books.set_state(session, EMPTY_STATE)
        return True

    def _grant(self, sessions: list[Session], depth: int) -> None:
        books = self.books
        work: dict[str, list[Work]] = defaultdict(list)
        for one in books.work_of(sessions, depth):
            run = one.run
            if ending := self._overruling(books.sessions[run.key], run):
                books.end(books.sessions[run.key], run, ending)
            else:
                work[run.key].append(one)
        states = books.states_of(sessions)
        for session in sessions:
            if not work[session.key]:
                self._release(session)
                self.unclaimed.add(session.worker)
                continue
            session.owner, session.claim = self._node, session.claim + 1
            session.revoked, session.position = False, 0
            session.open_seq = work[session.key][0].run.seq
            self._begin(session, work[session.key][0].run)
            self.grants.append(Grant(session, states[session.key], work[session.key]))

    def _begin(self, session: Session, run: Run) -> None:
        run.status = step(RUN, run.status, "running")
        run.attempts += 1
        if run.claimed is None or run.attempts == 1:
            run.claimed = self.books.now
        self.books.touch(session, run)

    def _open(self, run_id: str) -> Run | None:
        run = self.books.runs.get(run_id)
        return run if run and not run.ended else None

    def _attempted(self, session: Session, run_id: str, started: NodeTime | None) -> Run | None:
        """The run that its owner reports on, unless something else has ended it."""
        if not (run := self._open(run_id)):
            self._revoke(session)
            return None
        if run.status == "waiting":
            self._begin(session, run)
        if started is not None and started != run.started:
            run.started = started
            self.books.touch(session, run)
        return run

    def _overruling(self, session: Session, run: Run) -> do.Ending | None:
        """How the run must end, whatever its attempt says."""
        if session.cancelling == run.id:
            return do.CANCELLED
        return do.OVERDUE if run.deadline is not None and run.deadline <= self.books.now else None

    def _refusal_of(self, sends: Sequence[do.Letter]) -> do.Ending | None:
        refusal = self._mailboxes.refusal_of_any(sends) if sends else None
        return do.Ending("failed", refusal.reason, refusal.message) if refusal else None

    def _keep(self, session: Session, state: bytes | None, sends: Sequence[do.Letter]) -> None:
        self.books.set_state(session, state)
        self.books.touch(session)
        for letter in sends:
            self._mailboxes.deliver(letter)

    def _revoke(self, session: Session) -> None:
        session.revoked = True
        self.books.touch(session)

    def _release(self, session: Session) -> None:
        session.owner, session.revoked = None, False
        self._retries.pop(session.key, None)
        self.books.touch(session)


def _place_in_line(session: Session) -> StoreTime:
    return session.ready_at or StoreTime(0)
