"""What a handler yields, and the event names that the supervisor keeps for itself."""

from typing import Any, ClassVar, Final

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


class NamedValue(Struct, forbid_unknown_fields=True):
    """A value that is logged under its class's own event name."""

    event_name: ClassVar[str]


def unpacked(item: Any) -> tuple[str, Any, Any]:
    """Returns the event name, data and checkpoint of a value that a handler has yielded."""
    if type(item) is not Event:
        return item.event_name if isinstance(item, NamedValue) else TOKEN, item, None
    is_named = item.name == TOKEN and isinstance(item.data, NamedValue)
    return item.data.event_name if is_named else item.name, item.data, item.checkpoint
