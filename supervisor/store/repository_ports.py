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
        """One that was removed comes back empty, with the counters that it had."""

    def lock(self, keys: Collection[str]) -> list[Session]:
        """Locks them, making any that are new. Leaves out those that others have locked."""

    def assume(self, sessions: Collection[Session]) -> bool:
        """Locks them without reading them, in the belief that they are as given.

        If that is wrong, a later call or the commit raises StoreConflict. Returns False, having
        done nothing, if the store would rather have them read.
        """

    def lock_claimable(self, worker: str, limit: int) -> list[Session]:
        """Locks those with the highest priority and, among equals, the longest wait."""

    def save(self, sessions: Sequence[Session]) -> None: ...

    def remove(self, sessions: Sequence[Session]) -> None:
        """With their states. Unless it is a job, a session's counters stay, under a hash."""

    def states(self, keys: Collection[str]) -> dict[str, bytes]: ...

    def save_states(self, states: Mapping[str, bytes]) -> None: ...

    def parked(self, before: StoreTime, limit: int) -> list[Session]:
        """Those whose parked run is to be woken by then, soonest first."""

    def count_parked(self, worker: str, most: int | None = None) -> int:
        """Without those in a backoff."""

    def workers_with_parked(self) -> list[str]: ...

    def busy(self, worker: str, limit: int) -> list[Session]:
        """Some with runs that have not ended."""

    def abandoned(self, now: StoreTime, limit: int) -> list[Session]:
        """Some whose owner's lease has run out."""

    def sweepable(self, worker: str, before: StoreTime, limit: int) -> list[str]: ...

    def backlogs(self) -> dict[str, Backlog]:
        """Each worker's open runs, without those that are parked with none behind them."""

    def workers(self) -> list[str]:
        """Those with anything left for retention to remove."""


class Runs(Protocol):
    def add(self, runs: Sequence[tuple[Run, bytes]]) -> None:
        """Each with its message."""

    def get(self, ids: Collection[str]) -> list[Run]: ...

    def save(self, runs: Sequence[Run]) -> None: ...

    def with_idempotency(self, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Run]:
        """The newest run for each pair of a session and an idempotency key."""

    def open(self, sessions: Sequence[Session], limit: int) -> list[Run]:
        """The first runs of each that have neither ended nor are delayed, in order."""

    def next_work(self, sessions: Sequence[Session]) -> list[Work]:
        """The first run of each that has not ended."""

    def top_priority(self, session: Session) -> tuple[int, int]:
        """The highest among its open runs, and how many have it."""

    def outcomes(self, ids: Collection[str], longest: int) -> list[Outcome]:
        """Without deleted sessions' runs. Data of more than `longest` bytes is left in the log."""

    def delayed(self, key: str, limit: int) -> list[Run]: ...

    def note_parked(self, sessions: Collection[Session]) -> None:
        """Copies `is_parked` to the first open run of each, so that lists find it by an index."""

    def take_out(self, run: str) -> bytes:
        """Removes its row alone, to be added again, and gives its message."""

    def page(self, keys: Collection[str], from_seq: int, limit: int) -> list[Run]:
        """Up to `limit` runs of each session, in order."""

    def messages(self, ids: Collection[str]) -> dict[str, bytes]: ...

    def checkpoint(self, run: str) -> Checkpoint | None: ...

    def save_checkpoints(self, checkpoints: Sequence[Checkpoint]) -> None: ...

    def crashes(self, run: str) -> Crashes: ...

    def save_crashes(self, crashes: Mapping[str, Crashes]) -> None: ...

    def logs(self, ids: Collection[str]) -> dict[str, RunLog]:
        """Of those that have logged anything."""

    def save_logs(self, logs: Mapping[str, RunLog]) -> None: ...

    def due(self, before: StoreTime, limit: int) -> list[Run]:
        """Open runs whose deadline comes by then, and those whose `run_timeout` does."""

    def without_caller(self, now: StoreTime, limit: int) -> list[Run]:
        """Some open runs whose `caller` is a node that has lost its lease."""

    def remove(self, ids: Collection[str]) -> None:
        """With their checkpoints, crashes, logs, steps, signals and asks."""


class Steps(Protocol):
    def save(self, steps: Sequence[Step]) -> None:
        """A `first_id` that is stored already stays."""

    def get(self, run: str, names: Collection[str]) -> list[Step]: ...

    def unfinished(self, run: str) -> list[Step]: ...

    def ending(self, run: str, now: StoreTime) -> list[Step]:
        """The open waits that are answered or due, and the one that will be due next."""

    def note_answered(self, run: str, names: Collection[str]) -> None: ...

    def page(
        self, run: str, from_number: int, limit: int, size: int
    ) -> tuple[list[Step], int | None]:
        """Up to `limit` and about `size` bytes of them in order, and the next one's number."""

    def note_voided(self, run: str, names: Collection[str]) -> None:
        """Clears their `first_id`."""

    def interrupt(self, run: str) -> None:
        """Marks all that are unfinished so."""

    def copy_done(self, run: str, heir: str) -> None: ...

    def remove_some(self, runs: Collection[str], limit: int) -> set[str]:
        """Removes up to `limit` of their steps, and says which of them have some left."""


class Signals(Protocol):
    def add(self, signal: Signal) -> None: ...

    def get(self, run: str, names: Collection[str]) -> list[Signal]: ...

    def count(self, run: str) -> int: ...

    def remove(self, run: str, names: Collection[str]) -> None: ...

    def pass_on(self, run: str, heir: str) -> None: ...


class Asks(Protocol):
    """Only a transaction that has locked the asker's session changes them."""

    def add(self, asks: Sequence[Ask]) -> None: ...

    def save(self, asks: Sequence[Ask]) -> None: ...

    def get(self, runs: Collection[str]) -> list[Ask]: ...

    def open(self, keys: Collection[str]) -> list[Ask]:
        """Those that these sessions' runs have made, and that have no answer yet."""

    def still_open(self, key: str, names: Collection[str]) -> set[str]:
        """Those of the session's waits that have any such ask."""

    def size(self, asker: str, name: str) -> int:
        """Of a wait's answers."""

    def of(self, asker: str, name: str) -> list[Ask]:
        """A wait's, in order."""

    def remove(self, asker: str, name: str) -> None: ...

    def pass_on(self, asker: str, heir: str) -> None:
        """Those whose runs ended as `done`."""


class Notices(Protocol):
    def add(self, notices: Sequence[Notice]) -> None: ...

    def first(self, key: str, limit: int) -> list[Notice]:
        """Without their answers."""

    def take(self, notices: Sequence[Notice]) -> list[Notice]:
        """Removes them, and gives them whole."""

    def keys(self, limit: int) -> list[str]:
        """Some sessions that have any."""


class Timers(Protocol):
    def add(self, timers: Sequence[tuple[Timer, bytes]]) -> None: ...

    def named(self, key: str, names: Collection[str]) -> list[Timer]: ...

    def due(self, key: str, before: StoreTime, limit: int) -> list[Timer]:
        """The session's that are due by then, soonest first."""

    def upcoming(self, before: StoreTime, limit: int) -> list[Timer]:
        """The same, of all sessions."""

    def messages(self, timers: Sequence[Timer]) -> list[bytes]: ...

    def remove(self, timers: Sequence[Timer]) -> None: ...

    def empty_those_for(self, target: str) -> list[Timer]:
        """Erases their target and their message. Gives the empty ones that belong to it."""


class Ticks(Protocol):
    def add(self, tick: Tick) -> None:
        """Unless the schedule has one."""

    def lock(self, schedule: str) -> Tick | None:
        """None if it has none, or another transaction has locked it."""

    def save(self, tick: Tick) -> None: ...

    def remove(self, schedule: str) -> None: ...

    def all(self) -> list[Tick]: ...


class Log(Protocol):
    def append(self, batches: Sequence[Batch]) -> None:
        """For sessions that this transaction has saved."""

    def extend(self, sessions: Sequence[Session], batches: Mapping[str, Sequence[Batch]]) -> None:
        """Saves stored sessions to which nothing has happened but events, with those events."""

    def read(self, cursors: Mapping[str, int], size: int) -> list[Batch]:
        """For each session, the batch that holds that id and about `size` bytes after it."""

    def at(self, places: Collection[tuple[str, int]]) -> list[Batch]:
        """The batches that end with these ids, each of which is the last of a run."""

    def rewinds(self, key: str, first_id: int, end_id: int) -> list[Batch]:
        """The batches of `rewind` events that end between these ids, in order."""

    def oldest(self, keys: Collection[str], limit: int) -> list[Extent]:
        """Up to `limit` of each session, in order."""

    def trim(self, through_ids: Mapping[str, int]) -> None: ...


class Artifacts(Protocol):
    def add(self, parts: Sequence[Part]) -> None: ...

    def read(self, run: str, artifact: str, from_number: int, limit: int) -> list[bytes]: ...

    def remove_some(self, runs: Collection[str], limit: int) -> set[str]:
        """Removes up to `limit` of their parts, and says which of them have some left."""


class Deliveries(Protocol):
    def add(self, messages: Sequence[tuple[Delivery, bytes]]) -> None: ...

    def of_runs(self, runs: Collection[str]) -> list[Delivery]: ...

    def first(self, limits: Mapping[str, int]) -> list[Delivery]:
        """Up to that many of each session, in the order added."""

    def messages(self, deliveries: Sequence[Delivery]) -> list[bytes]: ...

    def remove(self, deliveries: Sequence[Delivery]) -> None: ...

    def deliverable(self, worker: str, limit: int) -> list[str]:
        """Some sessions that have any, and whose mailbox is not known to be full."""

    def backlogs(self) -> dict[str, Backlog]:
        """How many wait for each worker."""


class DeadLetters(Protocol):
    def note(self, refusals: Sequence[Refusal], keep: int) -> None:
        """Adds them, and drops all but each worker's last `keep`."""

    def refusals(self, worker: str, limit: int) -> list[Refusal]:
        """Newest first."""

    def forget_refusals(self, key: str) -> None: ...

    def purge_refusals(self, worker: str) -> None: ...

    def runs(self, worker: str, limit: int) -> list[Run]:
        """Those that are listed as dead letters, in the order that they failed."""

    def latest(self, worker: str, before: tuple[StoreTime, str], limit: int) -> list[Run]:
        """The same, newest first. `before` is when one ended, and its id."""

    def has_any(self, session: Session) -> bool: ...

    def failed_by(self, worker: str, before: StoreTime, limit: int) -> list[Run]:
        """Runs that failed by then and are still kept for that, retried or not."""

    def workers(self) -> list[str]:
        """Those with any such run."""

    def count(self, worker: str, most: int | None = None) -> tuple[int, int, int]:
        """Failed runs up to `most`, refusals that are kept, and refusals that were dropped."""


class Lists(Protocol):
    def sessions(self, first_key: str, end_key: str, limit: int) -> list[Session]:
        """In the order of their keys, up to and without the end. None of them is deleted."""

    def runs(
        self,
        workers: Collection[str],
        statuses: Collection[str],
        since: StoreTime,
        before: tuple[StoreTime, str],
        limit: int,
    ) -> list[tuple[StoreTime, str]]:
        """When each was submitted, and its id, newest first. Here "parked" is a status too."""

    def runs_of(self, session: Session, before: int, limit: int) -> list[Run]:
        """Those with a lower number in the session, newest first."""

    def workers(self) -> list[str]:
        """Those with any run."""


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
        """Without those whose lease has run out and whose name another has taken since."""

    def check_format(self) -> None:
        """Raises StartError if a newer node has upgraded the store since it was opened."""

    def probe(self) -> None:
        """Makes sure that a numbered transaction writes, and so shows whether the store works."""

    def number_commit(self, writer: str, number: int, after: int = 0) -> None:
        """Numbers the transaction. It is refused if the format is newer, or `after` was lost."""

    def has_lost(self, writer: str, number: int) -> bool:
        """Whether that commit, which had happened, is no longer in the store."""

    def has_committed(self, writer: str, number: int) -> bool:
        """Whether the writer's latest transaction did. If it did not, it never will."""
