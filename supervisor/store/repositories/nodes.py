"""The nodes that use the store, and their leases."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import starmap

from ...core.records import Node
from ..schema import FORMAT, NODES
from ..sql import NOW, Parameter, Statement, joined
from .base import Repository

_GIVEN = [NODES[name] for name in ("id", "name", "workers", "serving", "skew")]
_LEASE = Parameter("lease", float)
_SCHEDULES = NODES["schedules"]
_A_DAY = "86400"


class Nodes(Repository, ABC):
    """The nodes' leases. Each adapter's subclass adds its own way of numbering commits."""

    # The lease's end is computed when the statement arrives, so a delayed renewal can't shorten a
    # later one.
    _ANNOUNCE = Statement(
        t"""INSERT INTO {NODES} ({NODES.fields}, format)
        VALUES ({joined(t"{given}" for given in _GIVEN)}, {NOW} + {_LEASE}, {_SCHEDULES},
            {str(FORMAT)})
        ON CONFLICT (id) DO UPDATE SET workers = excluded.workers, serving = excluded.serving,
            skew = excluded.skew, expires_at = excluded.expires_at,
            schedules = excluded.schedules""",
        *_GIVEN,
        _LEASE,
        _SCHEDULES,
    )
    # An expired node is kept for a day. If it was only frozen, it needs the number of its last
    # commit when it wakes.
    _FORGET = Statement(t"DELETE FROM {NODES} WHERE expires_at < {NOW} - {_A_DAY} RETURNING id")
    _ALL = Statement(
        t"""SELECT {NODES.fields} FROM {NODES} WHERE expires_at > {NOW}
        OR (name, expires_at) IN (SELECT name, max(expires_at) FROM {NODES} GROUP BY name)
        ORDER BY name, id"""
    )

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
        self._db.write(self._ANNOUNCE, node, name, workers, serving, skew, lease, schedules)
        self._forget_commits([node for (node,) in self._db.write(self._FORGET)])

    def all(self) -> list[Node]:
        return list(starmap(Node, self._db.select(self._ALL)))

    @abstractmethod
    def _forget_commits(self, nodes: Sequence[str]) -> None: ...
