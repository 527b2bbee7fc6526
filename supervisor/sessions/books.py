"""One transaction's working copy of the rows it has locked, written back in bulk."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import attrgetter

from msgspec import json
from msgspec.structs import replace

from supervisord_lite.runtime.events import TERMINAL
from supervisord_lite.runtime.values import EMPTY_STATE

from ..core.clocks import NodeTime
from ..core.lifecycles import RUN, step
from ..core.records import Backlog, Batch, Checkpoint, Part, Run, Session
from ..store.port import Store, Work
from .cache import Cache, Cached
from .commands import Ending

_ROW = 2**16  # bytes up to which a run's consecutive events share a row


class Books:
    def __init__(
        self, store: Store, cache: Cache, keys: Collection[str], run_ids: Mapping[str, str]
    ) -> None:
        """`run_ids` gives each one's session."""
        self.store = store
        self.sessions: dict[str, Session] = {}
        self.runs: dict[str, Run] = {}
        self.changed: dict[str, Session] = {}
        self.batches: dict[str, list[Batch]] = defaultdict(list)
        self.states: dict[str, bytes] = {}
        self.checkpoints: dict[str, Checkpoint] = {}
        self.parts: list[Part] = []
        self.growth: dict[str, Backlog] = defaultdict(Backlog)
        self.soonest_deadline = math.inf  # seconds from now, among the new runs
        self._cache = cache
        self._cached: dict[str, Cached] = {}  # those that match the store
        self._work: dict[str, dict[str, Work]] = defaultdict(dict)  # added or read, by session
        self._states_read: dict[str, bytes] = {}
        self._touched: dict[str, Session] = {}  # changed by more than events
        self._new_runs: dict[str, Work] = {}
        self._changed_runs: dict[str, Run] = {}
        self._lock(keys)
        self._look_up(run_ids)
        self._next_in_line = self.now = store.now()

    def claimable(self, worker: str, limit: int) -> list[Session]:
        return list(map(self._adopt, self.store.sessions.lock_claimable(worker, limit)))

    def touch(self, session: Session, run: Run | None = None) -> None:
        self.changed[session.key] = self._touched[session.key] = session
        if run is not None and run.id not in self._new_runs:
            self._changed_runs[run.id] = run

    def know(self, run: Run) -> Run:
        """The one copy of a run that was read again."""
        return self.runs.setdefault(run.id, run)

    def join_line(self, session: Session) -> None:
        session.ready_at = self._next_in_line = self._next_in_line + 1e-6

    def add_run(self, session: Session, work: Work) -> None:
        run = work.run
        if not session.pending:
            self.join_line(session)
        session.next_seq += 1
        self._count(session, 1, run.size)
        self.runs[run.id] = run
        self._new_runs[run.id] = self._work[run.key][run.id] = work
        if work.checkpoint:
            self.checkpoints[run.id] = work.checkpoint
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
        """The first open runs of each."""
        work, unknown = [], []
        for session in sessions:
            if (known := self._untried_work(session)) is None:
                unknown.append(session)
            else:
                work += known[:limit]
        if unknown:
            self.flush_runs()
            for one in self.store.runs.work(unknown, limit):
                one.run = self.know(one.run)
                self._work[one.run.key][one.run.id] = one
                work.append(one)
        return work

    def states_of(self, sessions: Collection[Session]) -> dict[str, bytes]:
        found, missing = {}, []
        for session in sessions:
            state = self.states.get(session.key) if session.state_version else EMPTY_STATE
            cached = self._cache.get(session.key)
            if state is None and cached and cached.session.state_version == session.state_version:
                state = cached.state
            if state is None:
                missing.append(session.key)
            else:
                found[session.key] = state
        if missing:
            found |= self.store.sessions.states(missing)
        self._states_read |= found
        return found

    def flush_runs(self) -> None:
        runs = self.store.runs
        if self._new_runs:
            runs.add([(one.run, one.message) for one in self._new_runs.values()])
            self._new_runs = {}
        if self._changed_runs:
            runs.save(list(self._changed_runs.values()))
            self._changed_runs = {}
        if self.checkpoints:
            runs.save_checkpoints(list(self.checkpoints.values()))
            self.checkpoints = {}

    def flush(self) -> None:
        store = self.store
        self.flush_runs()
        for session in self.changed.values():
            session.version += 1
        if self._touched:
            store.sessions.save(list(self._touched.values()))
        if len(self._touched) < len(self.changed):
            store.sessions.advance([s for s in self.changed.values() if s.key not in self._touched])
        if self.states:
            store.sessions.save_states(self.states)
        if self.batches:
            store.log.append([batch for batches in self.batches.values() for batch in batches])
        if self.parts:
            store.artifacts.add(self.parts)

    def committed(self) -> None:
        """Brings the cache up to date."""
        work = (one for of_session in self._work.values() for one in of_session.values())
        states = self._states_read | self.states
        self._cache.keep(self.changed, self._cached, states, work, self.runs.values())

    def _lock(self, keys: Collection[str]) -> None:
        missing = []
        for key in keys:
            # A store that is not shared has no writer but this one.
            if not self.store.shared and (cached := self._cache.get(key)):
                self._cached[key], self.sessions[key] = cached, replace(cached.session)
            else:
                missing.append(key)
        for session in self.store.sessions.lock(missing) if missing else ():
            self._adopt(session)

    def _adopt(self, session: Session) -> Session:
        """The one copy of a session that was locked just now."""
        if (cached := self._cache.get(session.key)) and cached.session == session:
            self._cached[session.key] = cached
        return self.sessions.setdefault(session.key, session)

    def _look_up(self, run_ids: Mapping[str, str]) -> None:
        missing = []
        for run_id, key in run_ids.items():
            if (cached := self._cached.get(key)) and (work := cached.work.get(run_id)):
                self.runs[run_id] = replace(work.run)
            elif key in self.sessions:  # or it could change before a claim gets the lock
                missing.append(run_id)
        for run in self.store.runs.get(missing) if missing else ():
            self.runs[run.id] = run

    def _untried_work(self, session: Session) -> list[Work] | None:
        """All its open runs, if they are at hand. One that was tried may have a new checkpoint."""
        cached, work = self._cached.get(session.key), []
        for one in (cached.work if cached else {}).values():
            run = self.runs.get(one.run.id) or self.know(replace(one.run))
            if run.last_id is None:
                work.append(Work(run, one.message, one.checkpoint))
        work += [one for one in self._work[session.key].values() if one.run.last_id is None]
        if len(work) != session.pending or any(one.run.attempts for one in work):
            return None
        return sorted(work, key=attrgetter("run.seq"))

    def _count(self, session: Session, runs: int, size: int) -> None:
        session.pending += runs
        session.pending_bytes += size
        growth = self.growth[session.worker]
        growth.runs += runs
        growth.size += size
