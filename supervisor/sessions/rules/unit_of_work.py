"""One transaction's working copy of the rows that it has locked, written back in bulk.

Rows come from the cache or the store, and there is one copy of each in `sessions` and `runs`. A
rule changes that copy and calls `touch`. `flush` writes all the changes, and `committed` updates
the cache once the commit has succeeded.
"""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from supervisord_lite.runtime.events import TERMINAL
from supervisord_lite.runtime.values import EMPTY_STATE

from ...core.clocks import NodeTime, StoreTime
from ...core.keys import worker_of
from ...core.records import Backlog, Batch, Checkpoint, Crashes, Notice, Part, Run, Session, Work
from ...store.failures import damaged
from ...store.port import Store
from .cache import Cache, Cached
from .policy import Policy

_PAGE = 2**22  # bytes
_ROW = 2**16  # bytes up to which a run's consecutive events share a row


class UnitOfWork:
    def __init__(
        self,
        store: Store,
        policy: Policy,
        cache: Cache,
        keys: Collection[str],
        run_ids: Mapping[str, str],
        new_keys: Collection[str],
    ) -> None:
        """Locks the sessions in `keys`, skipping any that another transaction has locked.

        `run_ids` maps each run to its session. The sessions in `new_keys` are known not to be
        stored yet.
        """
        self.store = store
        self.policy = policy
        self.sessions: dict[str, Session] = {}
        self.runs: dict[str, Run] = {}
        # What is to be written.
        self.changed: dict[str, Session] = {}
        self.batches: dict[str, list[Batch]] = defaultdict(list)
        self.checkpoints: dict[str, Checkpoint] = {}
        self.crashes: dict[str, Crashes] = {}
        self.parts: list[Part] = []
        self.notices: list[Notice] = []
        self.has_written = False  # a rule has written straight to the store
        # Sessions whose stored place in line may now be too high.
        self.demoted: set[str] = set()
        # What the node is told afterwards.
        self.ended: list[Run] = []
        # The change in each worker's open runs, which can be negative.
        self.more_runs: dict[str, Backlog] = defaultdict(Backlog)
        self.more_deliveries: dict[str, Backlog] = defaultdict(Backlog)
        self.next_timer = math.inf  # seconds until the earliest timer that this transaction sets
        self.erased = False  # whether rows of a deleted session were removed
        self._cache = cache
        self._cached: dict[str, Cached] = {}  # the cache entries that match the store
        self._stale: list[str] = []  # sessions that another node has changed since they were cached
        # Runs added or read, by session and id.
        self._work: dict[str, dict[str, Work]] = defaultdict(dict)
        self._states: dict[str, bytes] = {}
        self._states_read: dict[str, bytes] = {}
        self._need_full_save: dict[str, Session] = {}  # sessions changed by more than new events
        self._new_runs: dict[str, Work] = {}
        self._changed_runs: dict[str, Run] = {}
        self._parked_or_woken: dict[str, Session] = {}
        self._removed: list[Session] = []
        if not store.shared:  # a shared store needs a row to lock, even for a new session
            self.sessions |= {key: Session(key, worker_of(key)) for key in new_keys}
        self.lock(keys)
        self.look_up(run_ids)
        self._last_in_line = self.now = store.now()

    def claimable(self, worker: str, limit: int) -> list[Session]:
        return list(map(self._adopt, self.store.sessions.lock_claimable(worker, limit)))

    def touch(self, session: Session, run: Run | None = None) -> None:
        """Marks the session, and the run if one is given, as needing to be written."""
        self.changed[session.key] = self._need_full_save[session.key] = session
        if run is not None and run.id not in self._new_runs:
            self._changed_runs[run.id] = run

    def track(self, run: Run) -> Run:
        """Returns this transaction's copy of a run just read.

        If there is none, `run` becomes it.
        """
        return self.runs.setdefault(run.id, run)

    def open_run(self, run_id: str | None) -> Run | None:
        """Returns a run that has been looked up, or None if it is unknown or has ended."""
        run = self.runs.get(run_id or "")
        return run if run and run.last_id is None else None

    def go_to_back_of_line(self, session: Session) -> None:
        session.runnable_at = self._last_in_line = self._last_in_line + 1e-6

    def set_timer(self, when: StoreTime) -> None:
        """Has maintenance wake at `when`, for a deadline, timeout or timer that was just stored."""
        self.next_timer = min(self.next_timer, when - self.now)

    def count(self, session: Session, runs: int, size: int) -> None:
        """Adds to the open runs of the session and of its worker."""
        if session.waiting_for:
            self._count_for_worker(session, -1)
        session.pending += runs
        session.pending_bytes += size
        if session.waiting_for:
            self._count_for_worker(session, +1)
        else:
            self.more_runs[session.worker].add(runs, size)

    def set_waiting_for(self, session: Session, waiting_for: str | None) -> None:
        self._count_for_worker(session, -1)
        was_parked, session.waiting_for = session.is_parked, waiting_for
        if session.is_parked != was_parked:
            self._parked_or_woken[session.key] = session
        self._count_for_worker(session, +1)
        self.touch(session)

    def add_run(self, session: Session, work: Work) -> None:
        run = self.runs[work.run.id] = work.run
        self._new_runs[run.id] = self._work[run.key][run.id] = work
        if work.checkpoint:
            self.checkpoints[run.id] = work.checkpoint
        self.touch(session)

    def append_events(
        self,
        session: Session,
        run_id: str,
        name: str,
        count: int,
        data: bytes,
        at: NodeTime | None,
        step: str | None = None,
    ) -> None:
        """Appends events to the session's log.

        This is the only place where events get their ids.
        """
        first, session.next_id = session.next_id, session.next_id + count
        batches = self.batches[session.key]
        last = batches[-1] if batches and name not in TERMINAL else None
        is_alike = last and last.run == run_id and last.name == name and last.step == step
        if last and is_alike and len(last.data) + len(data) < _ROW:
            last.data += b"\n" + data
            last.last_id += count
        else:
            batches.append(
                Batch(session.key, first, first + count - 1, run_id, name, at, self.now, data, step)
            )
        self.changed[session.key] = session

    def log_of(self, session: Session, run_id: str, since: int) -> list[Batch]:
        """Returns the run's events from the id `since` on, including this transaction's."""
        found: list[Batch] = []
        while page := self.store.log.read(
            {session.key: found[-1].last_id + 1 if found else since}, _PAGE
        ):
            found += page
        found += self.batches.get(session.key, ())
        return [one.since(since) for one in found if one.run == run_id and one.last_id >= since]

    def set_state(self, session: Session, state: bytes | None) -> None:
        if state is not None:
            # The version starts at random, so that a recreated session never matches an old cache
            # entry.
            session.state_version = (session.state_version or random.getrandbits(46)) + 1
            self._states[session.key] = state
            self.touch(session)

    def open_runs(self, session: Session, limit: int) -> list[Run]:
        self.flush_runs()
        return list(map(self.track, self.store.runs.open([session], limit)))

    def next_work(self, sessions: Collection[Session]) -> list[Work]:
        """Returns each session's first open run, with its message and checkpoint."""
        found, unknown = [], []
        for session in sessions:
            if work := self._next_work_at_hand(session):
                found.append(work)
            else:
                unknown.append(session)
        if unknown:
            self.flush_runs()
            for work in self.store.runs.next_work(unknown):
                work.run = self.track(work.run)
                self._work[work.run.key][work.run.id] = work
                found.append(work)
        return found

    def states_of(self, sessions: Collection[Session]) -> dict[str, bytes]:
        found, missing = {}, []
        for session in sessions:
            state = self._states.get(session.key) if session.state_version else EMPTY_STATE
            cached = self._cache.get(session.key)
            if state is None and cached and cached.session.state_version == session.state_version:
                state = cached.state
            if state is None:
                missing.append(session.key)
            else:
                found[session.key] = state
        if missing:
            found |= self.store.sessions.states(missing)
            if lost := [key for key in missing if key not in found]:
                raise damaged(f"the state of {lost[0]} is missing")
        self._states_read |= found
        return found

    def flush_runs(self) -> None:
        """Writes the pending changes to runs. Call it before reading runs from the store."""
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
        if self.crashes:
            runs.save_crashes(self.crashes)
            self.crashes = {}

    def flush(self) -> None:
        store = self.store
        self.flush_runs()
        if self._parked_or_woken:
            store.runs.note_parked(self._parked_or_woken.values())
        for session in self.changed.values():
            session.version += 1
        saved, batches = self._need_full_save, self.batches
        if saved:
            store.sessions.save(list(saved.values()))
            store.log.append([batch for key in saved if key in batches for batch in batches[key]])
        if len(saved) < len(self.changed):
            store.log.extend([s for key, s in self.changed.items() if key not in saved], batches)
        if self._states:
            store.sessions.save_states(self._states)
        if self.parts:
            store.artifacts.add(self.parts)
        # On a shared store, locking a session creates its row, even if the session is then not
        # used.
        with_rows = self.sessions if store.shared else self._need_full_save
        self._removed = [s for s in with_rows.values() if not s.pending and _is_vacant(s)]
        if self._removed:
            store.sessions.remove(self._removed)
            self.erased |= any(s.key in self._need_full_save and not s.job for s in self._removed)

    def committed(self) -> None:
        """Brings the cache and the workers' totals up to date."""
        states = self._states_read | self._states
        self._cache.keep(self.changed, self._cached, states, self._work, self.runs.values())
        for session in self._removed:
            self._cache.forget(session.key)
        for key in self._stale:
            self._cache.doubt()
            if key not in self.changed:
                self._cache.forget(key)
        for worker, more in self.more_runs.items():
            self.policy.open_runs[worker].add(more.count, more.size)
        for worker, more in self.more_deliveries.items():
            self.policy.deliveries[worker].add(more.count, more.size)

    def lock(self, keys: Collection[str]) -> None:
        """Locks the sessions and adds them to `sessions`, except those locked by another."""
        store, cached_as = self.store, self._cache.get
        wanted = [key for key in keys if key not in self.sessions]
        known = {key: cached for key in wanted if (cached := cached_as(key))}
        if store.shared and not (len(known) == len(wanted) and self._assume(known.values())):
            known = {}
        self._cached |= known
        self.sessions |= {key: replace(cached.session) for key, cached in known.items()}
        if len(known) < len(wanted):
            for session in store.sessions.lock([key for key in wanted if key not in known]):
                self._adopt(session)

    def _assume(self, entries: Iterable[Cached]) -> bool:
        """Uses cached sessions unread, and has the store check at commit that they are unchanged.

        Returns False if they must be read instead.
        """
        sessions = [cached.session for cached in entries]
        return self._cache.is_trusted and self.store.sessions.assume(sessions)

    def _count_for_worker(self, session: Session, sign: int) -> None:
        """Adds the session's open runs to its worker's totals, or subtracts them.

        A parked run with no other run behind it is not counted.
        """
        if not (session.waiting_for and session.pending == 1):
            self.more_runs[session.worker].add(sign * session.pending, sign * session.pending_bytes)

    def _adopt(self, session: Session) -> Session:
        """Returns this transaction's copy of a session just locked, and checks its cache entry."""
        if cached := self._cache.get(session.key):
            if cached.session == session:
                self._cached[session.key] = cached
            elif session.key not in self.sessions:
                self._stale.append(session.key)
        return self.sessions.setdefault(session.key, session)

    def look_up(self, run_ids: Mapping[str, str]) -> None:
        """Loads the runs that exist into `runs`. `run_ids` maps each run to its session."""
        missing = []
        for run_id, key in run_ids.items():
            if run_id in self.runs:
                continue
            if (cached := self._cached.get(key)) and (work := cached.work.get(run_id)):
                self.runs[run_id] = replace(work.run)
            elif key in self.sessions:  # a run read without its session's lock could go stale
                missing.append(run_id)
        for run in self.store.runs.get(missing) if missing else ():
            self.runs[run.id] = run

    def _next_work_at_hand(self, session: Session) -> Work | None:
        """Returns the session's first open run from memory, or None if it must be read.

        A run that has been attempted is always read, as the store may have a newer checkpoint.
        """
        cached = self._cached.get(session.key)
        for at_hand in (cached.work if cached else {}, self._work[session.key]):
            for work in at_hand.values():
                if work.run.seq == session.open_seq:
                    run = self.runs.get(work.run.id) or self.track(replace(work.run))
                    is_untried = run.status == "waiting" and not run.attempts
                    # A delayed run gets a new `seq` when it is due.
                    is_first = run.seq == session.open_seq
                    is_next = is_untried and is_first
                    return Work(run, work.message, work.checkpoint) if is_next else None
        return None


def _is_vacant(session: Session) -> bool:
    """Whether nothing is left of the session but its row, which can then be removed."""
    is_needed = session.exists or session.timers or session.owner is not None
    return not is_needed and session.sweep_at is None
