"""The exceptions that end a run as `failed`, with no retry."""


class Fail(Exception):
    """Raise it to end the run as `failed` at once, with no retry. Clients see the message."""


class Violation(Fail):
    """The handler broke a rule, and would break it again on a retry."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
