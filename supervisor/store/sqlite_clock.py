"""The clock of a SQLite store, by which backoffs, timeouts and deadlines are stored.

The clock is set from the wall clock when the store opens. From then on it follows the time since
the machine booted, which includes a suspend and never steps. If the wall clock was stepped between
two openings in one boot, the stored timers are moved by as much, so each keeps the time it has
left. After a reboot only the wall clock knows how long the store was closed.
"""

import sqlite3
import time

from supervisord_lite.runtime.kernel import boot_id, seconds_since_boot

from ..core.clocks import StoreTime
from .repositories.steps import IS_UNFINISHED
from .schema import CLOCK, RUNS, SESSIONS, SIGNALS, STEPS, TIMERS

_SMALLEST_STEP = 0.01  # seconds; a smaller difference is noise from reading two clocks
_TIMERS = (
    (SESSIONS, "runnable_at", "pending > 0"),  # a timer if it is parked, or else its place in line
    (RUNS, "deadline", "deadline IS NOT NULL AND last_id IS NULL"),
    (RUNS, "times_out_at", "times_out_at IS NOT NULL AND last_id IS NULL"),
    (STEPS, "due_at", IS_UNFINISHED),
    (TIMERS, "due_at", "true"),
    (RUNS, "due_at", "status = 'delayed'"),
    (SIGNALS, "received_at", "true"),  # it is compared with its wait's `due_at`
)


def stored_skew(store: sqlite3.Connection) -> float:
    """Returns the seconds by which a store's clock is ahead of the wall clock.

    The two differ if the wall clock has been stepped since the store was last opened.
    """
    epoch = _epoch()
    return _last_epoch(store, epoch) - epoch


def _epoch() -> float:
    """Returns when the machine booted, by the wall clock.

    A pause between the two readings gives a time that is too early, which would pass for a step of
    the clock. So it takes the latest of a few.
    """
    return max(time.time() - seconds_since_boot() for _ in range(3))


def _last_epoch(store: sqlite3.Connection, after_a_reboot: float) -> float:
    [(boot, epoch)] = store.execute(f"SELECT boot, epoch FROM {CLOCK.name}")
    return float(epoch) if boot and boot == boot_id() else after_a_reboot


class Clock:
    def __init__(self) -> None:
        self._epoch = _epoch()

    def now(self) -> StoreTime:
        return StoreTime(self._epoch + seconds_since_boot())

    def take_over(self, transaction: sqlite3.Connection) -> None:
        """Shifts pending timers by any step of the wall clock since the store was last opened.

        It also stores this clock's epoch, for the next opening to compare with.
        """
        boot, step = boot_id(), self._epoch - _last_epoch(transaction, self._epoch)
        if abs(step) > _SMALLEST_STEP:
            for table, column, is_pending in _TIMERS:
                sql = f"UPDATE {table.name} SET {column} = {column} + ? WHERE {is_pending}"
                transaction.execute(sql, [step])
        transaction.execute(f"UPDATE {CLOCK.name} SET boot = ?, epoch = ?", [boot, self._epoch])
