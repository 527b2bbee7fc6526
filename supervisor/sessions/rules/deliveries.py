"""Moves the messages that handlers send and timers release into mailboxes, as there is room.

A handler's work is done by the time that its sends commit, so they can't be refused for a full
mailbox as a caller's message can. Each send becomes a *delivery*. If the mailbox has room, and no
earlier delivery is waiting for it, the delivery enters the mailbox in the same transaction.
Otherwise it waits in a table, in order.

A session whose full mailbox keeps deliveries waiting is marked `has_deliveries`, and every
transaction that makes room there moves more in. Deliveries can also wait without that mark: a
transaction moves only so many, it does not lock the sessions of a wide fan-out, and a worker can be
at its own limits. Maintenance looks for those deliveries, and submits a `Deliver` for their
session.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from ...core.clocks import NodeTime
from ...core.errors import Error
from ...core.keys import worker_of
from ...core.records import Delivery, Notice, Run, Session, Work
from ...ids import new_id
from . import mailbox, timers
from .batching import limit_by_size
from .commands import DELETED
from .messages import MOST_LOCKED, Outgoing, Sends
from .runs import data_of
from .unit_of_work import UnitOfWork

# Deliveries are moved in batches that are too small to delay the streams in the same commit.
_AT_ONCE = 1000
_LEAST_FOR_EACH = 16


class Deliveries:
    def __init__(self, unit: UnitOfWork) -> None:
        self.moved: set[str] = set()  # sessions into whose mailboxes deliveries were moved
        self.need_maintenance = False
        self._unit = unit
        self._endings_seen = 0
        self._new: dict[str, list[tuple[Delivery, bytes]]] = {}

    def refusal(self, sends: Sends) -> Error | None:
        """Returns the error with which to refuse these sends, or None if they are accepted."""
        policy, limits = self._unit.policy, self._unit.policy.limits
        for worker in (*sends.totals, *(send[0] for send in sends.later if send[0])):
            if worker not in policy.workers:
                return mailbox.unknown_worker(worker, policy.workers)
        for worker, sent in sends.totals.items():
            before, more = policy.deliveries[worker], self._unit.more_deliveries[worker]
            if before.count + more.count + sent.count > limits.deliveries:
                return mailbox.at_limit(worker, f"{limits.deliveries:,} waiting deliveries")
            if before.size + more.size + sent.size > limits.delivery_bytes:
                return mailbox.at_limit(worker, f"{limits.delivery_bytes:,} bytes of deliveries")
        return None

    def add(self, messages: Iterable[Outgoing], at: NodeTime, asker: Run | None = None) -> None:
        """Turns the messages into deliveries.

        An ask gets the priority of `asker`, which made it.
        """
        origin, priority = (asker.key, asker.priority) if asker else (None, 0)
        for key, body, run, job, traceparent in messages:
            delivery = Delivery(key, 0, len(body), at, run, origin, job)
            delivery.priority, delivery.traceparent = priority, traceparent
            self._add(delivery, body)

    def fire_timers(self, session: Session) -> None:
        """Turns one batch of the session's due timers into deliveries."""
        unit = self._unit
        due = limit_by_size(unit.store.timers.due(session.key, unit.now, _AT_ONCE))
        for timer, body in zip(due, unit.store.timers.messages(due), strict=True):
            if timer.target:
                delivery = Delivery(timer.target, 0, timer.size, None, timer.run)
                delivery.delayed, delivery.traceparent = timer.run is not None, timer.traceparent
                self._add(delivery, body)
        timers.remove(unit, session, due)
        if len(targets := {timer.target for timer in due if timer.target}) <= MOST_LOCKED:
            unit.lock(targets)

    def are_waiting_for(self, session: Session) -> bool:
        key = session.key
        return bool(self._new.get(key) or self._unit.store.deliveries.first({key: 1}))

    def withdraw(self, runs: Collection[str]) -> None:
        """Drops the stored deliveries that would have become these runs."""
        self._remove(self._unit.store.deliveries.of_runs(runs))

    def discard_some(self, session: Session) -> bool:
        """Drops one batch of the session's stored deliveries. Returns True if more are left."""
        stored = self._unit.store.deliveries.first({session.key: _AT_ONCE + 1})
        dropped = limit_by_size(stored[:_AT_ONCE])
        self._remove(dropped)
        for one in dropped:
            if one.asker and one.run:
                data = data_of(one.run, DELETED)
                self._unit.notices.append(
                    Notice(one.asker, one.run, DELETED.status, len(data), data)
                )
        are_left = len(dropped) < len(stored)
        self._mark(session, are_left and session.has_deliveries)
        return are_left

    def move(self, sessions: Collection[Session], orphaned: Collection[str] = ()) -> None:
        """Moves deliveries into these sessions' mailboxes: stored ones first, and then new ones."""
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
        """Moves the deliveries for which there is now room, and stores the other new ones."""
        unit, locked = self._unit, self._unit.sessions
        if not self._new and self._endings_seen == len(unit.ended):
            return
        due = {key: locked[key] for key in self._new if key in locked}
        self.need_maintenance |= len(due) < len(self._new)
        for run in unit.ended[self._endings_seen :]:
            if (session := locked[run.key]).has_deliveries:
                due[session.key] = session
        self._endings_seen = len(unit.ended)
        if due:
            self.move(due.values())
        rest = [message for new in self._new.values() for message in new]
        if rest:
            unit.store.deliveries.add(rest)
            self._new = {}

    def _add(self, delivery: Delivery, body: bytes) -> None:
        self._new.setdefault(delivery.key, []).append((delivery, body))
        self._unit.more_deliveries[worker_of(delivery.key)].add(1, delivery.size)

    def _remove(self, stored: list[Delivery]) -> None:
        self._unit.store.deliveries.remove(stored)
        for delivery in stored:
            self._unit.more_deliveries[worker_of(delivery.key)].add(-1, -delivery.size)

    def _move_stored(self, stored: dict[str, list[Delivery]], quotas: dict[str, int]) -> None:
        """Moves stored deliveries, removes them from `stored`, and deducts them from `quotas`."""
        candidates = limit_by_size(
            one for key, waiting in stored.items() for one in waiting[: quotas[key]]
        )
        table, moved = self._unit.store.deliveries, []
        for delivery, body in zip(candidates, table.messages(candidates), strict=True):
            key = delivery.key
            if stored[key][0] is delivery and self._worker_has_room(key):
                self._enqueue(delivery, body)
                moved.append(stored[key].pop(0))
                quotas[key] -= 1
        table.remove(moved)

    def _move_new(self, session: Session, quota: int) -> None:
        new, count = self._new.get(session.key, []), 0
        while count < min(len(new), quota) and self._worker_has_room(session.key):
            self._enqueue(*new[count])
            count += 1
        del new[:count]

    def _enqueue(self, delivery: Delivery, body: bytes) -> None:
        unit, key = self._unit, delivery.key
        session, run_id = unit.sessions[key], delivery.run or new_id()
        session.note_message(is_job=delivery.job)
        unit.more_deliveries[session.worker].add(-1, -delivery.size)
        self.moved.add(key)
        if not delivery.delayed:
            run = Run(run_id, key, 0, delivery.size, accepted=delivery.accepted)
            run.asker, run.priority = delivery.asker, delivery.priority
            run.traceparent = delivery.traceparent
            mailbox.enqueue(unit, session, Work(run, body))
            return
        unit.look_up({run_id: key})
        if delayed := unit.open_run(run_id):  # the delayed run may have been cancelled
            unit.flush_runs()
            work = Work(replace(delayed, status="waiting"), unit.store.runs.take_out(run_id))
            mailbox.enqueue(unit, session, work)

    def _room(self, session: Session) -> int:
        """Returns how many more messages fit in the mailbox.

        That is 0 if this node does not have the worker, which leaves the deliveries to the nodes
        that do.
        """
        worker = self._unit.policy.workers.get(session.worker)
        return max(worker.mailbox - session.waiting, 0) if worker else 0

    def _worker_has_room(self, key: str) -> bool:
        """Whether the worker is under its limits, ignoring the size of the next message.

        Otherwise a message larger than the limit would never be delivered.
        """
        return not mailbox.worker_refusal(self._unit, worker_of(key), 0)

    def _mark(self, session: Session, has_deliveries: bool) -> None:
        if session.has_deliveries != has_deliveries:
            session.has_deliveries = has_deliveries
            self._unit.touch(session)
