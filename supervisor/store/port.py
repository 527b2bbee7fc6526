"""What the session logic needs of a database.

Calls block, and may come from any thread. Each runs inside the transaction of the current context
if there is one, and else on its own. Most take many things at once, so that the number of
statements follows the number of commits and not the number of sessions. Inside a transaction, a
write that returns nothing may raise its error from a later call.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ..core.clocks import StoreTime
from . import repository_ports as ports

SECOND_WRITER = "+"  # after a node's id, it names that node's writer of large commits


class StoreError(Exception):
    """The database failed. If that was during a commit, the commit may yet have happened."""

    was_rolled_back = False  # the database said so, which leaves no doubt


class StoreFull(StoreError):
    """The database's disk has no room, or may have none."""


class StoreConflict(StoreError):
    """What `Sessions.assume` was told is no longer true. Nothing was committed."""


class StoreRefused(StoreError):
    """The database answered that it can't do this, and would again. Nothing was committed."""


class StoreDamaged(StoreRefused):
    """Something that was stored is unreadable or gone. Make one with `failures.damaged`."""


class Hint(NamedTuple):
    """Where another node should look. Hints can be lost."""

    keys: Collection[str] | None  # sessions that changed; None: any may have
    workers: Collection[str]  # those with sessions to claim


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
        """Whether other nodes may use it too."""

    def transaction(self, connection: Any = None) -> AbstractContextManager[None]:
        """Commits on success and rolls back on any exception. A nested one is a savepoint.

        Given what `adopt` returned, it is a savepoint in the application's own transaction.
        """

    def adopt(self, connection: object) -> Any:
        """Takes an application's connection, on the event loop that it belongs to."""

    def now(self) -> StoreTime:
        """It may stand still for the length of a transaction."""

    def instant(self, timestamp: float) -> StoreTime:
        """When a caller's absolute time comes, by `now`."""

    @property
    def secret(self) -> bytes:
        """Random, and the same for every node."""

    def hint(self, sender: str, hint: Hint) -> None:
        """Tells the other nodes that hold a lease, once the transaction commits."""

    def listen(self, receiver: str, callback: Callable[[Hint], None]) -> None:
        """Has other nodes' hints passed to `callback`, on any thread, until `close`."""

    def compact(self) -> bool:
        """Gives a little free space back to the file system. True if there is more."""

    def scrub(self) -> bool:
        """After `compact`, clears removed rows from its files. False if that must be repeated."""

    def use_reserve(self) -> None:
        """Lets this transaction, and a few small ones after it, grow a store that is full."""

    def close(self) -> None: ...
