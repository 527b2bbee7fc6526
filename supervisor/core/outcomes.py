"""What the runtime's verdicts come to for a caller."""

from typing import Any

from supervisord_lite.runtime.errors import Violation
from supervisord_lite.runtime.events import CANCELLED, DONE

from .errors import BadRequest, RunCancelled, RunFailed, TooLarge


def result_of(name: str, data: Any) -> Any:
    """The result in a terminal event. Raises RunFailed or RunCancelled for the other two."""
    if name == DONE:
        return data
    raise failure_of(name, data)


def failure_of(name: str, data: Any) -> RunFailed:
    kind = RunCancelled if name == CANCELLED else RunFailed
    return kind(data["reason"], data["message"], data["run"])


def refusal_of(error: Violation) -> BadRequest:
    return (TooLarge if error.reason == "too_large" else BadRequest)(error.reason, str(error))
