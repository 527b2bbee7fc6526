"""The base class of both adapters: transactions, savepoints and statements over many rows.

The open transaction is kept in a context variable, and is called the *ambient* transaction. A
repository's statements run inside it, so no connection has to be passed around.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

from .schema import SECRET
from .sql import Statement

type Values = Collection[Sequence[Any]]  # rows of a statement's parameters

_SECRET = Statement(t"SELECT value FROM {SECRET}")


class _OpenTransaction:
    """An open transaction.

    A task inherits this object with its context, and may outlive the transaction. So `connection`
    is set to None when the transaction ends.
    """

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.depth = 0


class Database(ABC):
    """Runs statements. The `_each` methods run one for many rows of parameters.

    Each adapter does that in the way that is fastest on its database.
    """

    def __init__(self) -> None:
        self._current: ContextVar[_OpenTransaction | None] = ContextVar("transaction", default=None)

    @abstractmethod
    def select_each(self, statement: Statement, rows: Values) -> list[Any]: ...

    @abstractmethod
    def write_each(self, statement: Statement, rows: Values) -> None: ...

    def select(self, statement: Statement, *values: Any) -> list[Any]:
        return self.select_each(statement, [values])

    def write(self, statement: Statement, *values: Any) -> list[Any]:
        return self.select(statement, *values)

    @abstractmethod
    def _outermost(self, connection: Any) -> AbstractContextManager[Any]:
        """Begins a real transaction, yields its connection, and then commits or rolls back."""

    def _before_commit(self) -> None:  # noqa: B027
        """A hook that lets an adapter write in the transaction just before it commits."""

    @cached_property
    def secret(self) -> bytes:
        return bytes(self.select(_SECRET)[0][0])

    @contextmanager
    def transaction(self, connection: Any = None) -> Iterator[None]:
        if (current := self._current.get()) and current.connection:
            with self._savepoint(current):
                yield
            return
        with self._outermost(connection) as begun:
            current = _OpenTransaction(begun)
            token = self._current.set(current)
            try:
                yield
                self._before_commit()
            finally:
                current.connection = None
                self._current.reset(token)

    @property
    def in_transaction(self) -> bool:
        return bool(self._ambient)

    @property
    def _ambient(self) -> Any:
        """The connection of this context's transaction, if it has one."""
        current = self._current.get()
        return current and current.connection

    @contextmanager
    def _savepoint(self, current: _OpenTransaction) -> Iterator[None]:
        current.depth += 1
        begin, release, roll_back = _savepoint_statements(current.depth)
        self.write(begin)
        try:
            yield
            self.write(release)
        except BaseException:
            self.write(roll_back)
            self.write(release)
            raise
        finally:
            current.depth -= 1


@cache
def _savepoint_statements(depth: int) -> list[Statement]:
    name = f"level_{depth}"
    return [Statement(t"{verb} {name}") for verb in ("SAVEPOINT", "RELEASE", "ROLLBACK TO")]
