"""What a backup, a restore or a copy carries from one store to another.

A transfer copies every table that `schema.py` declares, with every column, except the few tables in
LEFT_OUT, which describe one store's own clock, commits and nodes. So a new table or column needs no
change here.

A stored time is relative to its store's clock. If the target's clock differs from the source's,
every `StoreTime` is moved by the difference. A timer then has as long left as it had, and an event
is as old as it was.
"""

from annotationlib import Format, get_annotations
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from ..core.errors import Error
from . import schema
from .sql import Table

# Without its row in `nodes`, a node counts as dead, so the runs that it had claimed are retried.
# The journal is emptied into the other tables beforehand.
LEFT_OUT = (
    schema.NODES,
    schema.PROBES,
    schema.CLOCK,
    schema.COMMITS,
    schema.VERSIONS,
    schema.JOURNAL,
)
CARRIED = [t for t in vars(schema).values() if isinstance(t, Table) and t not in LEFT_OUT]
WITH_DATA = [table for table in CARRIED if table is not schema.SECRET]  # empty in a new store

_SMALLEST_SHIFT = 1.0  # seconds; clocks that are closer than this count as the same

type Row = tuple[Any, ...]


class TransferError(Error):
    """A backup, a restore or a copy was refused, or failed."""

    def __init__(self, message: str) -> None:
        super().__init__("transfer_failed", message)


@dataclass
class Progress:
    """The progress of a transfer. Another thread may read it in order to display it."""

    stage: str = "Starting"
    done: int = 0
    total: int | None = None

    def begin(self, stage: str, total: int | None = None) -> None:
        self.stage, self.done, self.total = stage, 0, total

    def counting(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            self.done += 1
            yield row


class Source(Protocol):
    """A consistent snapshot of a store."""

    @property
    def skew(self) -> float:
        """The seconds by which the store's clock is ahead of this machine's wall clock."""

    def count_rows(self) -> int:
        """Returns the number of rows in the CARRIED tables. It may be an estimate."""

    def rows(self, table: Table, shift: float) -> Generator[Row]:
        """Yields the table's rows, with `shift` added to each of their store times."""


def shift_between(source_skew: float, target_skew: float) -> float:
    shift = target_skew - source_skew
    return shift if abs(shift) >= _SMALLEST_SHIFT else 0


def store_times(table: Table) -> list[str]:
    """Returns the names of the table's columns that hold a `StoreTime`.

    At run time a `StoreTime` is a plain float, so this reads the annotations as source text.
    """
    written = get_annotations(table.record, format=Format.STRING) if table.record else {}
    return [name for name, kind in written.items() if "StoreTime" in kind]


def shifted(column: str, shift: float) -> str:
    """Returns SQL for the column plus `shift`. The time 0 means "at once", and is not shifted."""
    return f"CASE WHEN {column} > 0 THEN {column} + {shift:f} ELSE {column} END"


def select_list(table: Table, shift: float) -> str:
    times = store_times(table) if shift else []
    return ", ".join(shifted(name, shift) if name in times else name for name in table.columns)
