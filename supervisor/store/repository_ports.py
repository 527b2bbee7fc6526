"""The parts of the store's port, one for each kind of thing that is stored. See `port.py`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from ..core.clocks import StoreTime
from ..core.records import (
    Ask,
    Backlog,
    Batch,
    Checkpoint,
    Crashes,
    Delivery,
    Extent,
    Node,
    Notice,
    Outcome,
    Part,
    Refusal,
    Run,
    Session,
    Signal,
    Step,
    Tick,
    Timer,
    Work,
)
from ..core.run_logs import RunLog


class Sessions(Protocol):
    def get(self, keys: Collection[str]) -> list[Session]:
        """Returns the sessions that are stored. A removed one is empty, but keeps its counters."""

    def lock(self, keys: Collection[str]) -> list[Session]:
        """Locks and returns the sessions, creating new ones. Skips any that others have locked."""

    def assume(self, sessions: Collection[Session]) -> bool:
        """Locks the sessions without reading them, on the assumption that they are unchanged.

        If one has changed, a later call or the commit raises StoreConflict. Returns False, having
        done nothing, if the caller should use `lock` instead.
        """

    def lock_claimable(self, worker: str, limit: int) -> list[Session]:
        """Locks and returns claimable sessions, by highest priority and then longest wait."""

    def save(self, sessions: Sequence[Session]) -> None: ...

    def remove(self, sessions: Sequence[Session]) -> None:
        """Removes the sessions and their states. Each that is not a job leaves a tombstone."""

    def states(self, keys: Collection[str]) -> dict[str, bytes]: ...

    def save_states(self, states: Mapping[str, bytes]) -> None: ...

    def parked(self, before: StoreTime, limit: int) -> list[Session]:
        """Returns the sessions whose parked run is due to wake by `before`, soonest first."""

    def count_parked(self, worker: str, most: int | None = None) -> int:
        """Counts the worker's parked sessions, up to `most`. Those in a backoff are not counted."""

    def workers_with_parked(self) -> list[str]: ...

    def busy(self, worker: str, limit: int) -> list[Session]:
        """Returns up to `limit` of the worker's sessions that have open runs."""

    def abandoned(self, now: StoreTime, limit: int) -> list[Session]:
        """Returns up to `limit` sessions that are claimed by a node whose lease has expired."""

    def sweepable(self, worker: str, before: StoreTime, limit: int) -> list[str]: ...

    def backlogs(self) -> dict[str, Backlog]:
        """Totals each worker's open runs. A parked run with no message behind it is left out."""

    def workers(self) -> list[str]:
        """Returns the workers that have anything left for retention to remove."""


class Runs(Protocol):
    def add(self, runs: Sequence[tuple[Run, bytes]]) -> None:
        """Stores new runs, each with its message."""

    def get(self, ids: Collection[str]) -> list[Run]: ...

    def save(self, runs: Sequence[Run]) -> None: ...

    def with_idempotency(self, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Run]:
        """Returns the newest run for each pair of a session key and an idempotency key."""

    def open(self, sessions: Sequence[Session], limit: int) -> list[Run]:
        """Returns up to `limit` open runs of each session, in order, except delayed ones."""

    def next_work(self, sessions: Sequence[Session]) -> list[Work]:
        """Returns each session's first open run, with its message, checkpoint and crashes."""

    def top_priority(self, session: Session) -> tuple[int, int]:
        """Returns the highest priority among the session's open runs, and how many runs have it."""

    def outcomes(self, ids: Collection[str], longest: int) -> list[Outcome]:
        """Returns the status and result of each run, except the runs of deleted sessions.

        A result of more than `longest` bytes is given as None, and must be read from the log.
        """

    def delayed(self, key: str, limit: int) -> list[Run]: ...

    def note_parked(self, sessions: Collection[Session]) -> None:
        """Copies each session's `is_parked` to its first open run, so that lists can index it."""

    def take_out(self, run: str) -> bytes:
        """Removes only the run's own row, so that it can be added again. Returns its message."""

    def page(self, keys: Collection[str], from_seq: int, limit: int) -> list[Run]:
        """Returns up to `limit` runs of each session, in order, starting at `from_seq`."""

    def messages(self, ids: Collection[str]) -> dict[str, bytes]: ...

    def checkpoint(self, run: str) -> Checkpoint | None: ...

    def save_checkpoints(self, checkpoints: Sequence[Checkpoint]) -> None: ...

    def crashes(self, run: str) -> Crashes: ...

    def save_crashes(self, crashes: Mapping[str, Crashes]) -> None: ...

    def logs(self, ids: Collection[str]) -> dict[str, RunLog]:
        """Returns the logs by run id. Runs that have logged nothing are left out."""

    def save_logs(self, logs: Mapping[str, RunLog]) -> None: ...

    def due(self, before: StoreTime, limit: int) -> list[Run]:
        """Returns open runs whose deadline or `run_timeout` expires by `before`."""

    def without_caller(self, now: StoreTime, limit: int) -> list[Run]:
        """Returns up to `limit` open runs whose `caller` is a node that has lost its lease."""

    def remove(self, ids: Collection[str]) -> None:
        """Removes the runs, with their checkpoints, crashes, logs, steps, signals and asks."""


class Steps(Protocol):
    def save(self, steps: Sequence[Step]) -> None:
        """Inserts or updates the steps. A `first_id` that is already stored is not overwritten."""

    def get(self, run: str, names: Collection[str]) -> list[Step]: ...

    def unfinished(self, run: str) -> list[Step]: ...

    def ending(self, run: str, now: StoreTime) -> list[Step]:
        """Returns the run's open waits that are answered or due, and the next one to be due."""

    def note_answered(self, run: str, names: Collection[str]) -> None: ...

    def page(
        self, run: str, from_number: int, limit: int, size: int
    ) -> tuple[list[Step], int | None]:
        """Returns up to `limit` steps in order, with about `size` bytes of results at most.

        The second value is the number of the next step, or None if there are no more.
        """

    def note_voided(self, run: str, names: Collection[str]) -> None:
        """Records that the steps' events have been voided, by clearing their `first_id`."""

    def interrupt(self, run: str) -> None:
        """Gives all of the run's unfinished steps the status "interrupted"."""

    def copy_done(self, run: str, new_run: str) -> None: ...

    def remove_some(self, runs: Collection[str], limit: int) -> set[str]:
        """Removes up to `limit` of the runs' steps. Returns the runs that still have steps."""


class Signals(Protocol):
    def add(self, signal: Signal) -> None: ...

    def get(self, run: str, names: Collection[str]) -> list[Signal]: ...

    def count(self, run: str) -> int: ...

    def remove(self, run: str, names: Collection[str]) -> None: ...

    def pass_on(self, run: str, new_run: str) -> None: ...


class Asks(Protocol):
    """Only a transaction that has locked the asking run's session may change its asks."""

    def add(self, asks: Sequence[Ask]) -> None: ...

    def save(self, asks: Sequence[Ask]) -> None: ...

    def get(self, runs: Collection[str]) -> list[Ask]: ...

    def open(self, keys: Collection[str]) -> list[Ask]:
        """Returns the unanswered asks that the runs of these sessions have made."""

    def still_open(self, key: str, names: Collection[str]) -> set[str]:
        """Returns the names of those of the session's waits that still have an unanswered ask."""

    def size(self, asker: str, name: str) -> int:
        """Returns the total size, in bytes, of the answers to one wait."""

    def of(self, asker: str, name: str) -> list[Ask]:
        """Returns the asks of one wait, in the order of their messages."""

    def remove(self, asker: str, name: str) -> None: ...

    def pass_on(self, asker: str, new_run: str) -> None:
        """Moves the asks that succeeded from a dead letter to the run that retries it."""


class Notices(Protocol):
    def add(self, notices: Sequence[Notice]) -> None: ...

    def first(self, key: str, limit: int) -> list[Notice]:
        """Returns the session's oldest notices, without their answers."""

    def take(self, notices: Sequence[Notice]) -> list[Notice]:
        """Removes the notices, and returns them with their answers."""

    def keys(self, limit: int) -> list[str]:
        """Returns the keys of up to `limit` sessions that have notices."""


class Timers(Protocol):
    def add(self, timers: Sequence[tuple[Timer, bytes]]) -> None: ...

    def named(self, key: str, names: Collection[str]) -> list[Timer]: ...

    def due(self, key: str, before: StoreTime, limit: int) -> list[Timer]:
        """Returns the session's timers that are due by `before`, soonest first."""

    def upcoming(self, before: StoreTime, limit: int) -> list[Timer]:
        """Returns the timers of all sessions that are due by `before`, soonest first."""

    def messages(self, timers: Sequence[Timer]) -> list[bytes]: ...

    def remove(self, timers: Sequence[Timer]) -> None: ...

    def empty_those_for(self, target: str) -> list[Timer]:
        """Erases the target and message of the timers that would send to a deleted session.

        Returns the erased timers that this session itself owns, for the caller to remove.
        """


class Ticks(Protocol):
    def add(self, tick: Tick) -> None:
        """Stores the tick, unless its schedule has one already."""

    def lock(self, schedule: str) -> Tick | None:
        """Locks and returns the schedule's tick. Returns None if it is missing or locked."""

    def save(self, tick: Tick) -> None: ...

    def remove(self, schedule: str) -> None: ...

    def all(self) -> list[Tick]: ...


class Log(Protocol):
    def append(self, batches: Sequence[Batch]) -> None:
        """Stores batches of events. This transaction must already have saved their sessions."""

    def extend(self, sessions: Sequence[Session], batches: Mapping[str, Sequence[Batch]]) -> None:
        """Stores batches for existing sessions whose only change is that they have new events.

        It also updates the sessions' log counters, so they need not be saved.
        """

    def read(self, cursors: Mapping[str, int], size: int) -> list[Batch]:
        """Returns each session's batch that holds its cursor, and about `size` bytes after that."""

    def at(self, places: Collection[tuple[str, int]]) -> list[Batch]:
        """Returns the batch that ends at each (session key, id). Each id must be a run's last."""

    def rewinds(self, key: str, first_id: int, end_id: int) -> list[Batch]:
        """Returns the batches of `rewind` events that end in [first_id, end_id), in order."""

    def oldest(self, keys: Collection[str], limit: int) -> list[Extent]:
        """Describes up to `limit` of each session's oldest batches, in order."""

    def trim(self, through_ids: Mapping[str, int]) -> None: ...


class Artifacts(Protocol):
    def add(self, parts: Sequence[Part]) -> None: ...

    def read(self, run: str, artifact: str, from_number: int, limit: int) -> list[bytes]: ...

    def remove_some(self, runs: Collection[str], limit: int) -> set[str]:
        """Removes up to `limit` of the runs' parts. Returns the runs that still have parts."""


class Deliveries(Protocol):
    def add(self, messages: Sequence[tuple[Delivery, bytes]]) -> None: ...

    def of_runs(self, runs: Collection[str]) -> list[Delivery]: ...

    def first(self, limits: Mapping[str, int]) -> list[Delivery]:
        """Returns each session's oldest deliveries, in order, up to the limit for that session."""

    def messages(self, deliveries: Sequence[Delivery]) -> list[bytes]: ...

    def remove(self, deliveries: Sequence[Delivery]) -> None: ...

    def deliverable(self, worker: str, limit: int) -> list[str]:
        """Returns the keys of sessions that have deliveries and are not marked as full."""

    def backlogs(self) -> dict[str, Backlog]:
        """Returns the number and total size of the deliveries for each worker."""


class DeadLetters(Protocol):
    def note(self, refusals: Sequence[Refusal], keep: int) -> None:
        """Stores the refusals, and drops all but the newest `keep` refusals of each worker."""

    def refusals(self, worker: str, limit: int) -> list[Refusal]:
        """Returns the worker's refusals, newest first."""

    def forget_refusals(self, key: str) -> None: ...

    def purge_refusals(self, worker: str) -> None: ...

    def runs(self, worker: str, limit: int) -> list[Run]:
        """Returns the worker's dead letters, in the order that they failed."""

    def latest(self, worker: str, before: tuple[StoreTime, str], limit: int) -> list[Run]:
        """Returns dead letters, newest first. `before` is a cursor: a run's end time and its id."""

    def has_any(self, session: Session) -> bool: ...

    def failed_by(self, worker: str, before: StoreTime, limit: int) -> list[Run]:
        """Returns runs that failed by `before` and are still kept, even if they were retried."""

    def workers(self) -> list[str]:
        """Returns the workers that have failed runs that are still kept."""

    def count(self, worker: str, most: int | None = None) -> tuple[int, int, int]:
        """Counts dead letters (up to `most`), refusals that are kept, and dropped refusals."""


class Lists(Protocol):
    def sessions(self, first_key: str, end_key: str, limit: int) -> list[Session]:
        """Returns the sessions with keys in [first_key, end_key) in order, except deleted ones."""

    def runs(
        self,
        workers: Collection[str],
        statuses: Collection[str],
        since: StoreTime,
        before: tuple[StoreTime, str],
        limit: int,
    ) -> list[tuple[StoreTime, str]]:
        """Returns each run's submission time and id, newest first. "parked" is a status here."""

    def runs_of(self, session: Session, before: int, limit: int) -> list[Run]:
        """Returns the session's runs whose `seq` is below `before`, newest first."""

    def workers(self) -> list[str]:
        """Returns the workers that have any stored run."""


class Nodes(Protocol):
    def announce(
        self,
        node: str,
        name: str,
        workers: str,
        serving: str,
        skew: float,
        lease: float,
        schedules: str = "",
    ) -> None:
        """Makes the node's lease end `lease` seconds from now, and forgets long-gone nodes."""

    def all(self) -> list[Node]:
        """Returns the nodes, except an expired node whose name a later node has used."""

    def check_format(self) -> None:
        """Raises StartError if a newer node has upgraded the store since it was opened."""

    def probe(self) -> None:
        """Makes sure that a numbered transaction writes something, to test the store."""

    def number_commit(self, writer: str, number: int, after: int = 0) -> None:
        """Records `number` as the writer's latest commit, as a part of this transaction.

        The transaction fails if the store has a newer format, or has lost the writer's earlier
        commit `after`.
        """

    def has_lost(self, writer: str, number: int) -> bool:
        """Whether a commit that once succeeded is now missing, as it can be after a failover."""

    def has_committed(self, writer: str, number: int) -> bool:
        """Whether the writer's latest transaction, `number`, committed. If not, it never will."""
