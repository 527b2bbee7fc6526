"""Indexes a service's replicas by state, so that a change to one needs no scan of the rest."""

from collections import defaultdict

from ..core.lifecycles import ProcessState
from .replica import Replica

type _Place = tuple[ProcessState, bool]  # a state, and whether the replica is a spare


class Roster:
    def __init__(self) -> None:
        self._places: dict[Replica, _Place] = {}
        self._members: dict[_Place, dict[Replica, None]] = defaultdict(dict)
        self.blocked: dict[Replica, None] = {}  # replicas that are starting and have no process yet

    def __contains__(self, replica: Replica) -> bool:
        return replica in self._places

    def update(self, replica: Replica) -> None:
        """Indexes a replica. Call it for a new one, and after each change of state or seat."""
        self.remove(replica)
        self._places[replica] = place = replica.state, replica.is_spare
        self._members[place][replica] = None
        if replica.blocked:
            self.blocked[replica] = None

    def remove(self, replica: Replica) -> None:
        if place := self._places.pop(replica, None):
            del self._members[place][replica]
            self.blocked.pop(replica, None)

    def processes(self, state: ProcessState) -> dict[Replica, None]:
        """Returns the replicas in that state, other than spares."""
        return self._members[state, False]

    def spares(self, state: ProcessState) -> dict[Replica, None]:
        return self._members[state, True]

    def has(self, state: ProcessState) -> bool:
        return bool(self.processes(state) or self.spares(state))
