"""Turns a run's terminal event, or a violated limit, into the caller's result or error."""

from typing import Any

from supervisord_lite.runtime.errors import Violation, error_of
from supervisord_lite.runtime.events import DONE
from supervisord_lite.runtime.values import decode_json

from .errors import BadRequest, TooLarge
from .records import Batch


def result_of(name: str, data: Any) -> Any:
    """Returns the result in a `done` event. Raises RunFailed or RunCancelled for other endings."""
    if name == DONE:
        return data
    raise error_of(name, data)


def raw_result_of(end: Batch) -> bytes:
    """Like `result_of`, but returns the result as JSON, so that a large one is never decoded."""
    result: bytes = result_of(end.name, end.data if end.name == DONE else decode_json(end.data))
    return result


def refusal_of(error: Violation) -> BadRequest:
    return (TooLarge if error.reason == "too_large" else BadRequest)(error.reason, str(error))
