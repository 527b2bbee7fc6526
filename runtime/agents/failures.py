"""Decides whether an error that ended a turn is worth another attempt.

This is decided only once the error has propagated out of the framework, so the agent's own
fallbacks come first. Errors are recognised by their attributes and class names, since each
provider's SDK has its own classes.
"""

import contextlib
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from email.utils import parsedate_to_datetime

from ..attempt import describe
from ..errors import Fail, Retry, failure_in, retry_in, text_of

_MOST_ATTEMPTS = 10  # consecutive attempts, with no step finished between them
_LONGEST_BACKOFF, _LONGEST_WAIT = 60, 3600  # seconds
_TEMPORARY_STATUSES = frozenset({408, 409, 425, 429})
_NO_CONNECTION = frozenset({"APIConnectionError", "ModelConnectionError", "TransportError"})


async def classify_error(
    error: Exception,
    count_attempts: Callable[[], Awaitable[int]],
    permanent_errors: tuple[type[Exception], ...],
) -> Exception:
    """Returns the exception to raise in place of `error`, which is a `Retry` or a `Fail`.

    An error that is not recognised is returned unchanged, and counts as a crash.
    """
    for cause in _causes(error):
        if failure := failure_in(cause):
            return failure
        if retry_in(cause) is not None:
            return cause
        status = _status(cause)
        if _is_temporary(cause, status):
            attempt, seconds = await count_attempts(), _retry_after(cause)
            if seconds is None:
                seconds = min(2 ** (attempt - 1), _LONGEST_BACKOFF)
            if attempt >= _MOST_ATTEMPTS:
                return _http_failure(cause, f"gave up after {attempt} attempts. ")
            if seconds > _LONGEST_WAIT:
                return _http_failure(
                    cause, f"gave up, as the server asks for a wait of {seconds:.0f} s. "
                )
            print(f"trying again in {seconds:.3g} s: {describe(cause)[0]}", file=sys.stderr)
            return Retry(seconds)
        if status:
            return _http_failure(cause)
        if isinstance(cause, permanent_errors):
            return Fail(f"{type(cause).__name__}: {text_of(cause)}")
    return error


def _http_failure(error: Exception, preface: str = "") -> Fail:
    """Clients see a `Fail`. The error's text can hold a key, so that goes only to the run's log."""
    traceback.print_exception(error)
    status = _status(error)
    return Fail(preface + type(error).__name__ + (f": HTTP {status}" if status else ""))


def _causes(error: BaseException | None) -> Iterator[Exception]:
    """Yields the error and all its causes, since frameworks wrap what a model or tool raises."""
    if isinstance(error, Exception):
        yield error
        for inner in error.exceptions if isinstance(error, ExceptionGroup) else [error.__cause__]:
            yield from _causes(inner)


def _status(error: Exception) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        if isinstance(status := getattr(holder, "status_code", None), int) and status >= 400:
            return status
    return None


def _is_temporary(error: Exception, status: int | None) -> bool:
    if status is None:
        return any(kind.__name__ in _NO_CONNECTION for kind in type(error).__mro__)
    is_out_of_credit = "insufficient_quota" in text_of(error)  # OpenAI answers 429 for that too
    return (status in _TEMPORARY_STATUSES or status >= 500) and not is_out_of_credit


def _retry_after(error: Exception) -> float | None:
    for holder in (error, getattr(error, "response", None)):
        if isinstance(headers := getattr(holder, "headers", None), Mapping):
            with contextlib.suppress(KeyError, ValueError):
                return max(0, float(headers["retry-after-ms"]) / 1000)
            with contextlib.suppress(KeyError, ValueError):
                return max(0, float(headers["retry-after"]))
            with contextlib.suppress(KeyError, ValueError):
                return max(
                    0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
                )
    return None
