"""The two wall clocks, as types that can't be mixed.

Both are seconds since 1970 and plain floats at run time. To the type checker they are opaque, so
comparing or subtracting across them is an error. Timers use neither: they are monotonic.
"""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:

    class _Instant:
        def __init__(self, seconds: float) -> None: ...
        def __add__(self, seconds: float) -> Self: ...
        def __sub__(self, earlier: Self) -> float: ...
        def __lt__(self, other: Self) -> bool: ...
        def __le__(self, other: Self) -> bool: ...
        def __float__(self) -> float: ...

    class NodeTime(_Instant):
        """A time by one node's wall clock. Used for durations within an attempt, and display."""

    class StoreTime(_Instant):
        """A time by the store's clock. Used for queue time, deadlines, leases and retention."""

else:
    NodeTime = StoreTime = float


def rfc3339(instant: NodeTime | StoreTime | None) -> str | None:
    if instant is None:
        return None
    return datetime.fromtimestamp(float(instant), UTC).isoformat(timespec="microseconds")
