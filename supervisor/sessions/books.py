"""One transaction's working copy of the rows it has locked, written back in bulk."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec import json

from supervisord_lite.runtime.signals import TERMINAL
from supervisord_lite.runtime.values import EMPTY_STATE

from ..core.clocks import NodeTime
from ..core.lifecycles import RUN, step
from ..core.records import Backlog, Batch, Checkpoint, Part, Run, Session
from ..store.port import Store, Work
from .commands import Ending

_ROW = 2**16  # bytes up to which a run's consecutive events share a row

CachedStates = Mapping[str, tuple[int, bytes]]


class Books:
    def __init__(self, store: Store, keys: Collection[str], run_ids: Collection[str]) -> None:
        self.store = store
        self.sessions = {session.key: session for session in store.sessions.lock(keys)}
        self.runs = {run.id: run for run in store.runs.get(run_ids)}
        self.now = store.now()
        self.changed: dict[str, Session] = {}
        self.batches: dict[str, list[Batch]] = defaultdict(list)
        self.states: dict[str, bytes] = {}
        self.checkpoints: dict[str, Checkpoint] = {}
        self.parts: list[Part] = []
        self.growth: dict[str, Backlog] = defaultdict(Backlog)
        self._touched: dict[str, Session] = {}  # changed by more than events
        self._new_runs: dict[str, tuple[Run, bytes]] = {}
        self._changed_runs: dict[str, Run] = {}
        self._next_in_line = self.now

    def touch(self, session: Session, run: Run | None = None) -> None:
        self.changed[session.key] = self._touched[session.key] = session
        if run is not None and run.id not in self._new_runs:
            self._changed_runs[run.id] = run

    def know(self, run: Run) -> Run:
        """The one copy of a run that was read again."""
        return self.runs.setdefault(run.id, run)

    def join_line(self, session: Session) -> None:
        session.ready_at = self._next_in_line = self._next_in_line + 1e-6

    def add_run(self, session: Session, run: Run, message: bytes) -> None:
        if not session.pending:
            self.join_line(session)
        session.next_seq += 1
        self._count(session, 1, run.size)
        self.runs[run.id] = run
        self._new_runs[run.id] = run, message
        self.touch(session)

    def append(
        self, session: Session, run: str, name: str, count: int, data: bytes, at: NodeTime | None
    ) -> None:
        first, session.next_id = session.next_id, session.next_id + count
        batches = self.batches[session.key]
        last = batches[-1] if batches and name not in TERMINAL else None
        if last and last.run == run and last.name == name and len(last.data) + len(data) < _ROW:
            last.data += b"\n" + data
            last.last_id += count
        else:
            batches.append(
                Batch(session.key, first, first + count - 1, run, name, at, self.now, data)
            )
        self.changed[session.key] = session

    def set_state(self, session: Session, state: bytes | None) -> None:
        if state is not None:
            session.state_version += 1
            self.states[session.key] = state
            self.touch(session)

    def end(self, session: Session, run: Run, ending: Ending, at: NodeTime | None = None) -> None:
        """The one place where a run gets its terminal event."""
        data = ending.result or json.encode(
            {"run": run.id, "reason": ending.reason, "message": ending.message}
        )
        run.status = step(RUN, run.status, ending.status)
        run.last_id, run.finished, run.settled = session.next_id, at, self.now
        run.dead = ending.status == "failed"
        if run.first_id is None:
            run.first_id = run.last_id
        self.append(session, run.id, ending.status, 1, data, at)
        self._count(session, -1, -run.size)
        session.handled += 1
        if not session.pending:
            session.open_seq = session.next_seq
        elif session.open_seq == run.seq:
            session.open_seq += 1
        if session.cancelling == run.id:
            session.cancelling = None
        if session.sweep_at is None:
            session.sweep_at = self.now
        self.touch(session, run)

    def open_runs(self, session: Session, limit: int) -> list[Run]:
        self.flush_runs()
        return list(map(self.know, self.store.runs.open([session], limit)))

    def work_of(self, sessions: Collection[Session], limit: int) -> list[Work]:
        """The first open runs of each. Runs that this commit adds need not be read back."""
        added: dict[str, list[Work]] = defaultdict(list)
        for run, message in self._new_runs.values():
            if not run.ended:
                added[run.key].append(Work(run, message, self.checkpoints.get(run.id)))
        work, older = [], []
        for session in sessions:
            if len(added[session.key]) == session.pending:
                work += added[session.key][:limit]
            else:
                older.append(session)
        if older:
            self.flush_runs()
        return work + [w._replace(run=self.know(w.run)) for w in self.store.runs.work(older, limit)]

    def states_of(self, sessions: Collection[Session], cached: CachedStates) -> dict[str, bytes]:
        found, missing = {}, []
        for session in sessions:
            version, state = cached.get(session.key, (0, EMPTY_STATE))
            if session.key in self.states or version == session.state_version:
                found[session.key] = self.states.get(session.key, state)
            else:
                missing.append(session.key)
        return found | self.store.sessions.states(missing)

    def flush_runs(self) -> None:
        runs = self.store.runs
        runs.add(list(self._new_runs.values()))
        runs.save(list(self._changed_runs.values()))
        runs.save_checkpoints(list(self.checkpoints.values()))
        self._new_runs, self._changed_runs, self.checkpoints = {}, {}, {}

    def flush(self) -> None:
        self.flush_runs()
        for session in self.changed.values():
            session.version += 1
        self.store.sessions.save(list(self._touched.values()))
        self.store.sessions.advance(
            [s for s in self.changed.values() if s.key not in self._touched]
        )
        self.store.sessions.save_states(self.states)
        self.store.log.append([batch for batches in self.batches.values() for batch in batches])
        self.store.artifacts.add(self.parts)

    def _count(self, session: Session, runs: int, size: int) -> None:
        session.pending += runs
        session.pending_bytes += size
        growth = self.growth[session.worker]
        growth.runs += runs
        growth.size += size
