"""What the session logic needs of a database.

All methods block, and may be called from any thread. A call runs inside the current context's
transaction if there is one, and otherwise in a transaction of its own. Most methods take many
records at once, so the number of statements grows with the number of commits and not with the
number of sessions. Inside a transaction, a write that returns nothing may raise its error from a
later call.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ..core.clocks import StoreTime
from . import repository_ports as ports

SECOND_WRITER = "+"  # appended to a node's id, to name that node's writer of large commits


class StoreError(Exception):
    """The database failed. If that was during a commit, the commit may yet have happened."""

    was_rolled_back = False  # True if the database confirmed that nothing was committed


class StoreFull(StoreError):
    """The database's disk is full, or gave an error that may mean that it is full."""


class StoreConflict(StoreError):
    """A session that was given to `Sessions.assume` has changed since. Nothing was committed."""


class StoreRefused(StoreError):
    """The database rejected the request, and would reject it again. Nothing was committed."""


class StoreDamaged(StoreRefused):
    """Stored data is unreadable or missing. Create this error with `failures.damaged`."""


class Hint(NamedTuple):
    """Tells other nodes what a commit changed, so that they can read it at once. It can be lost."""

    keys: Collection[str] | None  # the sessions that changed, or None if any may have
    workers: Collection[str]  # the workers that have sessions to claim


class Store(Protocol):
    @property
    def sessions(self) -> ports.Sessions: ...
    @property
    def runs(self) -> ports.Runs: ...
    @property
    def steps(self) -> ports.Steps: ...
    @property
    def signals(self) -> ports.Signals: ...
    @property
    def asks(self) -> ports.Asks: ...
    @property
    def notices(self) -> ports.Notices: ...
    @property
    def timers(self) -> ports.Timers: ...
    @property
    def ticks(self) -> ports.Ticks: ...
    @property
    def log(self) -> ports.Log: ...
    @property
    def artifacts(self) -> ports.Artifacts: ...
    @property
    def deliveries(self) -> ports.Deliveries: ...
    @property
    def dead_letters(self) -> ports.DeadLetters: ...
    @property
    def lists(self) -> ports.Lists: ...
    @property
    def nodes(self) -> ports.Nodes: ...
    @property
    def shared(self) -> bool:
        """Whether other nodes may use this store at the same time."""

    def transaction(self, connection: Any = None) -> AbstractContextManager[None]:
        """Opens a transaction, which commits on success and rolls back on any exception.

        A nested transaction is a savepoint. If `connection` is a value that `adopt` returned, this
        is a savepoint in the application's own transaction.
        """

    def adopt(self, connection: object) -> Any:
        """Wraps an application's connection for `transaction`. Call it on the connection's loop."""

    def now(self) -> StoreTime:
        """Returns the store's time, which may stay the same throughout a transaction."""

    def instant(self, timestamp: float) -> StoreTime:
        """Converts a caller's Unix timestamp to a time on the store's clock."""

    @property
    def secret(self) -> bytes:
        """Random bytes that were made with the store, and are the same for every node."""

    def hint(self, sender: str, hint: Hint) -> None:
        """Sends the hint to the other nodes that hold a lease, once the transaction commits."""

    def listen(self, receiver: str, callback: Callable[[Hint], None]) -> None:
        """Calls `callback` with each hint from another node, on any thread, until `close`."""

    def compact(self) -> bool:
        """Returns a little free space to the file system. Returns True if there is more to do."""

    def scrub(self) -> bool:
        """Erases removed rows from the store's files. Call it after `compact`.

        Returns False if it could not finish, and must be called again.
        """

    def use_reserve(self) -> None:
        """Lets this transaction, and a few small ones after it, grow a store that is full."""

    def close(self) -> None: ...
