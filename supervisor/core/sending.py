"""The options that a caller can send with a message. The node and its clients share them."""

from typing import Literal, get_args

from msgspec import Struct

from .errors import BadRequest

#: What happens to a new message if its session has open runs.
type IfBusy = Literal["wait", "cancel", "refuse"]

IF_BUSY: tuple[IfBusy, ...] = get_args(IfBusy.__value__)
MOST_AT_ONCE = 1000  # jobs in one batch, or runs in one request
_HIGHEST_PRIORITY = 2**53  # the limit of exact integers in JavaScript and other JSON clients


class Terms(Struct, frozen=True, kw_only=True):
    """A message's options. `timeout` and `delay` are seconds, `deadline` and `at` Unix times."""

    idempotency: str | None = None
    timeout: float | None = None
    deadline: float | None = None
    delay: float | None = None
    at: float | None = None
    priority: int = 0
    if_busy: IfBusy = "wait"
    traceparent: str | None = None  # already checked to be well formed


def check_priority(priority: object) -> None:
    if type(priority) is not int or abs(priority) > _HIGHEST_PRIORITY:
        problem = f"{priority!r} is not a whole number between -2**53 and 2**53"
        raise BadRequest("bad_parameter", f"priority: {problem}")


def check_if_busy(choice: object) -> None:
    if choice not in IF_BUSY:
        raise BadRequest("bad_parameter", f"if_busy: {choice!r} is not one of {', '.join(IF_BUSY)}")
