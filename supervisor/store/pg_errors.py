"""Converts PostgreSQL's errors to the port's error classes, and adds advice to some."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from .failures import damaged
from .port import StoreConflict, StoreError, StoreFull, StoreRefused

# Each is a SQLSTATE, or the two characters of a class of them.
_DAMAGE = (
    "XX001",  # data_corrupted
    "XX002",  # index_corrupted
    "3F000",  # the schema is missing
    "42P01",  # a table is missing
    "42703",  # a column is missing
    "58P01",  # a table's file is missing
)
_REFUSAL = (
    "22",  # a value is not accepted
    "23",  # a constraint is violated
    "42",  # a privilege is missing, or row security applies
    "53400",  # temp_file_limit, which only a superuser can lift
    "54",  # one of the server's limits is exceeded
    "57014",  # cancelled, perhaps by something that cancels every long statement
    "P0",  # a trigger raised an error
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
    """Whether the server rejected the statement, so that nothing was committed.

    After a refusal the connection is still usable.
    """
    if not isinstance(error, psycopg.Error):
        return isinstance(error, StoreRefused | StoreConflict)
    state = error.sqlstate or ""
    return _was_rolled_back(error) and state.startswith((*_DAMAGE, *_REFUSAL, _CONFLICT))


def _was_rolled_back(error: psycopg.Error) -> bool:
    """Whether the error proves that the transaction did not commit.

    An error that ends the connection proves nothing. The server or a pooler can send one with any
    code, even after the commit.
    """
    is_fatal = (error.diag.severity_nonlocalized or error.diag.severity) in ("FATAL", "PANIC")
    return not (is_fatal or error.sqlstate is None or error.sqlstate.startswith(_CONNECTION))
