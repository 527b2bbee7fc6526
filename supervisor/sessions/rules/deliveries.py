"""Takes the messages that handlers send, and moves them into mailboxes as there is room.

A handler's work is done by the time that its sends commit, so they can't be refused for a full
mailbox as a caller's message can. Each becomes a *delivery*. One that finds room, with none ahead
of it for its session, enters the mailbox in the same transaction. The others wait in a table,
in order.

A session whose full mailbox keeps deliveries waiting is marked `has_deliveries`, and every
transaction that makes room there moves more in. Deliveries can also wait without that mark: a
transaction moves only so many, it does not lock the sessions of a wide fan-out, and a worker can be
at its own limits. Maintenance looks for those, and asks for a `Deliver`.
"""

from collections import defaultdict
from collections.abc import Collection

from ...core.clocks import NodeTime
from ...core.errors import Error
from ...core.records import Delivery, Run, Session, Work, worker_of
from ...ids import new_id
from . import mailbox
from .commands import Sends
from .portions import BYTES_AT_ONCE, portion
from .unit_of_work import UnitOfWork

# One round of moving is small enough that the streams that share its commit don't notice.
_AT_ONCE = 1000
_LEAST_FOR_EACH = 16


class Deliveries:
    def __init__(self, unit: UnitOfWork) -> None:
        self.moved: set[str] = set()  # sessions that have got some
        self.need_maintenance = False
        self._unit = unit
        self._endings_seen = 0
        self._new: dict[str, list[tuple[bytes, NodeTime]]] = {}

    def refusal(self, sends: Sends) -> Error | None:
        """Why these can't be taken, if so."""
        policy, limits = self._unit.policy, self._unit.policy.limits
        for worker, sent in sends.totals.items():
            if worker not in policy.workers:
                return mailbox.unknown_worker(worker, policy.workers)
            before, more = policy.deliveries[worker], self._unit.more_deliveries[worker]
            if before.count + more.count + sent.count > limits.deliveries:
                return mailbox.at_limit(worker, f"{limits.deliveries:,} waiting deliveries")
            if before.size + more.size + sent.size > limits.delivery_bytes:
                return mailbox.at_limit(worker, f"{limits.delivery_bytes:,} bytes of deliveries")
        return None

    def add(self, sends: Sends, at: NodeTime) -> None:
        for key, bodies in sends.bodies.items():
            self._new.setdefault(key, []).extend([(body, at) for body in bodies])
        for worker, sent in sends.totals.items():
            self._unit.more_deliveries[worker].add(sent.count, sent.size)

    def discard_some(self, session: Session) -> bool:
        """Drops one round of those that are stored for it. Returns True if more are left."""
        stored = self._unit.store.deliveries.first({session.key: _AT_ONCE + 1})
        dropped = portion(stored[:_AT_ONCE])
        size = sum(delivery.size for delivery in dropped)
        self._unit.store.deliveries.remove(dropped)
        self._unit.more_deliveries[session.worker].add(-len(dropped), -size)
        are_left = len(dropped) < len(stored)
        self._mark(session, are_left and session.has_deliveries)
        return are_left

    def move(self, sessions: Collection[Session], orphaned: Collection[str] = ()) -> None:
        """Fills these mailboxes."""
        unit, share = self._unit, max(_AT_ONCE // len(sessions), _LEAST_FOR_EACH)
        quotas = {
            s.key: share if s.key in orphaned else min(self._room(s), share) for s in sessions
        }
        stored: dict[str, list[Delivery]] = defaultdict(list)
        for delivery in unit.store.deliveries.first({key: n + 1 for key, n in quotas.items()}):
            stored[delivery.key].append(delivery)
        self._move_stored(stored, quotas)
        for session in sessions:
            if not stored[session.key]:
                self._move_new(session, quotas[session.key])
            are_left = bool(stored[session.key] or self._new.get(session.key))
            is_full = session.worker in unit.policy.workers and self._room(session) == 0
            self._mark(session, are_left and is_full)
            self.need_maintenance |= are_left and not is_full

    def finish(self) -> None:
        """Moves all that the transaction has made possible so far, and stores the rest."""
        unit, locked = self._unit, self._unit.sessions
        due = {key: locked[key] for key in self._new if key in locked} if self._new else {}
        self.need_maintenance |= len(due) < len(self._new)
        for run in unit.ended[self._endings_seen :]:
            if (session := locked[run.key]).has_deliveries:
                due[session.key] = session
        self._endings_seen = len(unit.ended)
        if due:
            self.move(due.values())
        rest = [(key, body, at) for key, new in self._new.items() for body, at in new]
        if rest:
            unit.store.deliveries.add(rest)
            self._new = {}

    def _move_stored(self, stored: dict[str, list[Delivery]], quotas: dict[str, int]) -> None:
        """Takes what it moves off `stored` and `quotas`."""
        moved: list[tuple[Delivery, Work]] = []
        size = 0
        for key, waiting in stored.items():
            while waiting and quotas[key] and size < BYTES_AT_ONCE and self._worker_has_room(key):
                delivery = waiting.pop(0)
                moved.append((delivery, self._enqueue(key, delivery.size, delivery.accepted)))
                quotas[key] -= 1
                size += delivery.size
        if moved:
            table, rows = self._unit.store.deliveries, [delivery for delivery, _ in moved]
            for (_, work), body in zip(moved, table.messages(rows), strict=True):
                work.message = body
            table.remove(rows)

    def _move_new(self, session: Session, quota: int) -> None:
        new, count = self._new.get(session.key, []), 0
        while count < min(len(new), quota) and self._worker_has_room(session.key):
            body, at = new[count]
            self._enqueue(session.key, len(body), at).message = body
            count += 1
        del new[:count]

    def _enqueue(self, key: str, size: int, accepted: NodeTime | None) -> Work:
        """The caller fills the message in."""
        session = self._unit.sessions[key]
        work = Work(Run(new_id(), key, session.next_seq, size, accepted=accepted), b"")
        mailbox.enqueue(self._unit, session, work)
        self._unit.more_deliveries[session.worker].add(-1, -size)
        self.moved.add(key)
        return work

    def _room(self, session: Session) -> int:
        """0 for a worker that this node does not know. The nodes that do will deliver them."""
        worker = self._unit.policy.workers.get(session.worker)
        return max(worker.mailbox - session.waiting, 0) if worker else 0

    def _worker_has_room(self, key: str) -> bool:
        """The message's size is ignored. Otherwise one larger than the limit would never fit."""
        return not mailbox.worker_refusal(self._unit, worker_of(key), 0)

    def _mark(self, session: Session, has_deliveries: bool) -> None:
        if session.has_deliveries != has_deliveries:
            session.has_deliveries = has_deliveries
            self._unit.touch(session)
