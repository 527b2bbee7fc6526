"""Applies a batch of commands inside one transaction of the store."""

from collections.abc import Collection, Sequence
from typing import Any

from ...core.clocks import StoreTime
from ...core.keys import worker_of
from ...store.port import Hint, Store
from . import commands as do
from . import diagnostics, notices, retention, runs, schedules, waits
from .admission import Admission
from .cache import Cache
from .claims import Grant, Selection, Wants, claim
from .deliveries import Deliveries
from .messages import Message
from .policy import Policy
from .reports import Reports
from .unit_of_work import UnitOfWork

#: The outcome of a command whose sessions another transaction had locked. It must be sent again.
DEFERRED = sentinel("DEFERRED")


class Transaction:
    def __init__(
        self, store: Store, node: str, policy: Policy, cache: Cache, commands: Sequence[do.Command]
    ) -> None:
        """Applies the commands. Call `claim` next, if at all, and then `close`."""
        keys: set[str] = set()
        run_ids: dict[str, str] = {}
        for command in commands:
            keys.update(command.keys())
            run_ids.update(command.runs())
        messages = [
            m for command in commands if type(command) is do.Accept for m in command.messages
        ]
        new_keys = [message.key for message in messages if message.has_new_session]
        self.unit = unit = UnitOfWork(store, policy, cache, keys, run_ids, new_keys)
        self.deliveries = Deliveries(unit)
        self.grants: list[Grant] = []
        self.unclaimed: set[str] = set()  # workers that may have sessions left to claim
        self._node = node
        self._reports = Reports(unit, self.deliveries)
        self._not_locked = keys - unit.sessions.keys()
        self._cutoffs: dict[str, StoreTime] = {}
        self._logs: list[do.KeepLog] = []
        self._admission = Admission(unit, messages)
        self._deliver_first(commands, messages)
        self.outcomes = [self._apply(command) for command in commands]
        if self._logs:
            diagnostics.keep_logs(unit, self._logs)
        if self._cutoffs:
            retention.sweep(unit, self._cutoffs)
        self.deliveries.finish()
        if unit.notices:
            notices.apply_new(unit, self.deliveries)
            self.deliveries.finish()

    def claim(
        self, wants: Wants, search: Collection[str], selection: Selection | None = None
    ) -> None:
        self.grants, self.unclaimed = claim(
            self.unit, self._node, wants, search, self._reports.retrying, selection or Selection()
        )
        self.deliveries.finish()  # a claim ends the runs that are overdue, which makes room

    def close(self) -> bool:
        """Writes all changes to the store. Returns True if there were any."""
        unit = self.unit
        unit.flush()
        unit.store.notices.add(unit.notices)
        if unit.changed and unit.store.shared:
            workers = {session.worker for session in unit.changed.values() if session.claimable}
            unit.store.hint(self._node, Hint(list(unit.changed), list(workers)))
        has_written = unit.changed or unit.has_written or unit.parts or unit.more_deliveries
        return self._admission.flush() or bool(has_written)

    def _deliver_first(self, commands: Sequence[do.Command], messages: list[Message]) -> None:
        """Moves waiting deliveries ahead of the batch's messages, since they were sent first."""
        locked, waiting = self.unit.sessions, self.unit.policy.deliveries
        asked = [command for command in commands if type(command) is do.Deliver]
        keys = {command.key for command in asked}
        keys.update(m.key for m in messages if waiting[worker_of(m.key)].count > 0)
        if sessions := [locked[key] for key in keys if key in locked]:
            self.deliveries.move(sessions, {command.key for command in asked if command.orphaned})

    def _apply(self, command: do.Command) -> Any:
        if self._not_locked and not self._not_locked.isdisjoint(command.keys()):
            self._not_locked.update(command.keys())  # so that later commands can't overtake it
            return DEFERRED
        unit = self.unit
        match command:
            case do.OwnerCommand():
                return self._reports.apply(unit.sessions[command.claim.key], command)
            case do.Accept():
                return self._admission.accept(command)
            case do.KeepLog():
                self._logs.append(command)
            case do.KeepStack():
                diagnostics.keep_stack(unit, command)
            case do.Stop():
                return runs.stop(unit, unit.sessions[command.key], command)
            case do.Expire():
                runs.expire(unit, unit.sessions[command.key], command)
            case do.Wake():
                runs.wake_if_due(unit, unit.sessions[command.key])
            case do.Signal():
                return waits.signal(unit, unit.sessions[command.key], command)
            case do.FireTimers():
                self.deliveries.fire_timers(unit.sessions[command.key])
            case do.Notify():
                notices.apply_stored(unit, self.deliveries, unit.sessions[command.key])
            case do.FireTick():
                return schedules.fire_tick(unit, self.deliveries, command)
            case do.Deliver():
                return command.key in self.deliveries.moved
            case do.Delete():
                return retention.delete(unit, self.deliveries, unit.sessions[command.key], command)
            case do.Retire():
                retention.retire(unit, self.deliveries, unit.sessions[command.key], command.since)
            case do.Discard():
                retention.discard(unit, unit.sessions[command.key], command)
            case do.Sweep():
                self._cutoffs[command.key] = command.before
        return None
