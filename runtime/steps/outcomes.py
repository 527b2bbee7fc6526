"""Converts the results and errors of steps and waits to and from their stored records.

Even a call that has just finished gets its result by decoding its record, so the handler sees the
same value with or without a crash in between.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from ..errors import Fail, RunFailed, Violation, error_of, mark_permanent, text_of
from ..models import result_decoder
from ..values import Codec, decode_json
from ..wire import Kind, Status, Step

LONGEST_MESSAGE = 10_000


def result_of_step(record: Step, function: Callable[..., Any]) -> Any:
    assert record.result is not None
    if record.status == "failed":
        raise _rebuilt(decode_json(record.result))
    try:
        return result_decoder(function)(record.result)
    except (ValueError, TypeError, NameError) as error:  # a field's type may not be imported
        problem = f"the result of the step {record.name!r} does not fit its annotation"
        raise Violation("bad_result", f"{problem}: {error}") from None


def result_of_wait(record: Step) -> Any:
    data = decode_json(record.result or b"null")
    if record.status != "done" and record.kind == "signal":
        problem = f"no signal {record.name!r} came in time"
        raise mark_permanent(TimeoutError(problem), "timeout", problem)
    if record.status != "done":
        raise _failed_run(record, record.status, data)
    if record.kind == "map_all":
        return [
            one["result"] if "result" in one else _failed_run(record, one["status"], one["error"])
            for one in data
        ]
    return data


def out_of_time(kind: Kind) -> tuple[Status, bytes]:
    """Returns the status and result to store for a wait whose time is up."""
    if kind == "sleep":
        return "done", b"null"
    return "failed", b'{"reason":"timeout","message":"no signal came in time"}'


def answered(kind: Kind, answers: Sequence[tuple[str, bytes]]) -> tuple[Status, bytes]:
    """Returns the status and result to store for an ask or a map.

    `answers` has the name and data of each asked run's terminal event.
    """
    if kind == "map_all":
        tagged = [
            {"status": status, "result" if status == "done" else "error": msgspec.Raw(data)}
            for status, data in answers
        ]
        return "done", msgspec.json.encode(tagged)
    for status, data in answers:
        if status in ("failed", "cancelled"):
            return "failed" if status == "failed" else "cancelled", data
    results = b",".join(data for _, data in answers)
    return "done", results if kind == "ask" else b"[%b]" % results


def stored_failure(failure: Fail, codec: Codec) -> bytes:
    """Encodes a `Fail`, with its class's name, and its attributes if they are JSON values."""
    error = {"reason": "fail", "message": text_of(failure)[:LONGEST_MESSAGE]}
    if type(failure) is not Fail:
        error["type"] = _name_of(type(failure))
    if attributes := vars(failure):
        with contextlib.suppress(Violation):
            return codec.json(error | {"attributes": attributes}, "error", codec.step_result)
    return msgspec.json.encode(error)


def _rebuilt(error: dict[str, Any]) -> Fail:
    """Rebuilds a stored `Fail`, without importing anything or calling its constructor.

    If its class is not already loaded, the result is a plain `Fail`.
    """
    kind = next((one for one in _subclasses(Fail) if _name_of(one) == error.get("type")), Fail)
    failure = Fail.__new__(kind, error["message"])
    vars(failure).update(error.get("attributes", {}))
    return failure


def _failed_run(record: Step, status: str, data: dict[str, str]) -> RunFailed:
    error = error_of(status, data)
    cause = f"{record.name!r} asked for run {error.run}, which ended as {status}: {error.message}"
    return mark_permanent(error, error.reason, cause[-LONGEST_MESSAGE:])


def _subclasses(kind: type[Fail]) -> Iterator[type[Fail]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"
