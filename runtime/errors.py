"""The exceptions that a handler raises, and those that are raised in it."""

from .durations import Duration, seconds_in
from .events import CANCELLED


class Fail(Exception):
    """Raise it to end the run as `failed` at once, with no retry. Clients see the message."""


class Violation(Fail):
    """The handler broke a rule, and would break it again on a retry."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Retry(Exception):
    """Raise it to have the run attempted again after a delay. It does not count as a crash."""

    def __init__(self, after: Duration = 1) -> None:
        self.after = seconds_in(after)
        super().__init__(self.after)


class Parked(BaseException):
    """Unwinds a handler whose run gives up its process. Nothing more of this pass commits."""


class Error(Exception):
    """A refused request, or a run that failed. `reason` is a machine-readable code."""

    http_status = 500

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message


class RunFailed(Error):
    """The run ended as `failed`."""

    def __init__(self, reason: str, message: str, run: str = "") -> None:
        super().__init__(reason, message)
        self.run = run


class RunCancelled(RunFailed):
    """The run ended as `cancelled`."""

    http_status = 409


def error_of(status: str, data: dict[str, str]) -> RunFailed:
    """Builds the exception for a `failed` or `cancelled` terminal event."""
    kind = RunCancelled if status == CANCELLED else RunFailed
    return kind(data["reason"], data["message"], data["run"])


def mark_permanent[E: Exception](error: E, reason: str, message: str) -> E:
    """Marks an error that every attempt would get, so that uncaught it fails the run at once."""
    vars(error)["_failure"] = Violation(reason, message)
    return error


def failure_in(error: BaseException) -> Fail | None:
    """Returns the `Fail` that this exception stands for, or None if the run should be retried.

    An exception group, such as a TaskGroup's, fails the run only if all of its exceptions do.
    """
    if isinstance(error, BaseExceptionGroup):
        failures = list(map(failure_in, error.exceptions))
        return failures[0] if all(failures) else None
    return error if isinstance(error, Fail) else vars(error).get("_failure")


def retry_in(error: BaseException) -> float | None:
    """Returns the delay in seconds if this is a `Retry`, or a group of nothing but `Retry`s."""
    if isinstance(error, BaseExceptionGroup):
        delays = [delay for delay in map(retry_in, error.exceptions) if delay is not None]
        return max(delays) if len(delays) == len(error.exceptions) else None
    return error.after if isinstance(error, Retry) else None


def text_of(error: BaseException) -> str:
    """Returns the exception's message, escaped so that it can be encoded as UTF-8."""
    try:
        return encodable(str(error))
    except Exception:  # __str__ is the user's code, and may raise
        return ""


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
