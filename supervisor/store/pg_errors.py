"""Sorts PostgreSQL's errors into the port's kinds, and adds what to do about some."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from .failures import damaged
from .port import StoreConflict, StoreError, StoreFull, StoreRefused

# Each is a SQLSTATE, or the two characters of a class of them.
_DAMAGE = (
    "XX001",  # data_corrupted
    "XX002",  # index_corrupted
    "3F000",  # the schema has gone
    "42P01",  # a table has
    "42703",  # a column has
    "58P01",  # a table's file has
)
_REFUSAL = (
    "22",  # a value is not accepted
    "23",  # a constraint
    "42",  # a privilege, or row security
    "53400",  # temp_file_limit, which only a superuser can lift
    "54",  # a limit of the server's
    "57014",  # cancelled, perhaps by something that cancels every long statement
    "P0",  # a trigger
    "XX",  # an internal error
)
_CONNECTION = "08", "57P"
_CONFLICT = "40001"
_KINDS = {"53100": StoreFull, _CONFLICT: StoreConflict}
_ADVICE = {
    "25006": "it is a standby, or default_transaction_read_only is on for the role or the database",
}


@contextmanager
def failures(*, starting: bool = False) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        summary = str(error).partition("\n")[0]  # the rest can quote stored values
        state = error.sqlstate or ""
        refused = is_refusal(error)
        if refused and state.startswith(_DAMAGE) and not starting:
            raise damaged(f"PostgreSQL: {summary}") from None
        if state in _ADVICE:
            summary += f" ({_ADVICE[state]})"
        failure = _KINDS.get(state, StoreRefused if refused else StoreError)(
            f"PostgreSQL: {summary}"
        )
        failure.was_rolled_back = _was_rolled_back(error)
        raise failure from None


def is_refusal(error: Exception) -> bool:
    """If so, nothing was committed, and nothing is wrong with the connection that it came on."""
    if not isinstance(error, psycopg.Error):
        return isinstance(error, StoreRefused)
    state = error.sqlstate or ""
    return _was_rolled_back(error) and state.startswith((*_DAMAGE, *_REFUSAL, _CONFLICT))


def _was_rolled_back(error: psycopg.Error) -> bool:
    """The server or a pooler can end a connection with any code, even once it has committed."""
    is_fatal = (error.diag.severity_nonlocalized or error.diag.severity) in ("FATAL", "PANIC")
    return not (is_fatal or error.sqlstate is None or error.sqlstate.startswith(_CONNECTION))
