"""What the rest of the node is told of a commit, once it is on disk."""

from collections.abc import Mapping, Sequence
from typing import Self

from msgspec import Struct

from ...core.clocks import StoreTime
from ...core.records import Batch, Run, Session
from ..rules.claims import Grant
from ..rules.transaction import Transaction


class Commit(Struct, frozen=True, gc=False):
    """A finished commit. Its records never change, since later transactions work on copies."""

    now: StoreTime
    seconds: float  # how long the commit took
    sessions: Mapping[str, Session]  # the sessions that it changed
    batches: Mapping[str, Sequence[Batch]]  # the events that it logged, by session
    grants: Sequence[Grant]
    ended: Sequence[Run]
    next_timer: float  # seconds until the soonest deadline, timeout or wake-up that it stored
    left_deliveries: bool  # it stored deliveries that maintenance must move
    left_notices: bool  # it stored notices that maintenance must apply
    unclaimed: frozenset[str]  # workers that may have more sessions to claim
    erased: bool  # it removed rows of a deleted session

    @classmethod
    def of(cls, transaction: Transaction, seconds: float) -> Self:
        unit = transaction.unit
        return cls(
            unit.now,
            seconds,
            frozendict(unit.changed),
            frozendict(unit.batches),
            tuple(transaction.grants),
            tuple(unit.ended),
            unit.next_timer,
            transaction.deliveries.need_maintenance,
            bool(unit.notices),
            frozenset(transaction.unclaimed),
            unit.erased,
        )
