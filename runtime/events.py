"""What a handler yields, and the event names that the supervisor keeps for itself."""

from typing import Any, Final

from msgspec import Struct

TOKEN: Final = "token"
REWIND: Final = "rewind"
ARTIFACT: Final = "artifact"
DONE: Final = "done"
FAILED: Final = "failed"
CANCELLED: Final = "cancelled"

TERMINAL: Final = frozenset({DONE, FAILED, CANCELLED})
RESERVED: Final = TERMINAL | {REWIND, ARTIFACT}


class Event(Struct):
    """A yielded value with a name, or with a checkpoint that commits atomically with it."""

    data: Any
    name: str = TOKEN
    checkpoint: Any = None
