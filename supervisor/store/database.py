"""What the two adapters share: the ambient transaction, and statements over many rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib.resources import files
from typing import Any

from ..core.errors import StartError

type Rows = Collection[Sequence[Any]]


class _Open:
    """A transaction. Tasks inherit it with their context, and may outlive it."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.depth = 0


class Database(ABC):
    """Statements are written once, for one row of `:named` parameters.

    The `_each` methods run them for many rows, in whatever way is quick for the database. In a
    write, `{each}` marks where PostgreSQL's FROM clause goes. `{skip_locked}` is its locking
    clause, and `{now}` is the store's clock.
    """

    def __init__(self) -> None:
        self._current: ContextVar[_Open | None] = ContextVar("transaction", default=None)

    @abstractmethod
    def select_each(self, sql: str, names: str, rows: Rows) -> list[Any]: ...

    @abstractmethod
    def write_each(self, sql: str, names: str, rows: Rows) -> None: ...

    @abstractmethod
    def select(self, sql: str, **parameters: Any) -> list[Any]: ...

    @abstractmethod
    def write(self, sql: str, **parameters: Any) -> list[Any]: ...

    @abstractmethod
    def _outermost(self, connection: Any) -> AbstractContextManager[Any]:
        """Begins, gives the connection, and commits or rolls back."""

    def secret(self) -> bytes:
        return bytes(self.select("SELECT value FROM secret")[0][0])

    @contextmanager
    def transaction(self, connection: Any = None) -> Iterator[None]:
        if (current := self._current.get()) and current.connection:
            with self._savepoint(current):
                yield
            return
        with self._outermost(connection) as begun:
            current = _Open(begun)
            token = self._current.set(current)
            try:
                yield
            finally:
                current.connection = None
                self._current.reset(token)

    @property
    def _ambient(self) -> Any:
        """The connection of this context's transaction, if it has one."""
        current = self._current.get()
        return current and current.connection

    @contextmanager
    def _savepoint(self, current: _Open) -> Iterator[None]:
        current.depth += 1
        name = f"level_{current.depth}"
        self.write(f"SAVEPOINT {name}")
        try:
            yield
            self.write(f"RELEASE {name}")
        except BaseException:
            self.write(f"ROLLBACK TO {name}")
            self.write(f"RELEASE {name}")
            raise
        finally:
            current.depth -= 1


def migrations_after(dialect: str, version: int, where: str) -> list[tuple[int, str]]:
    """The scripts that bring a store of `version` up to date, each with the version it makes."""
    folder = files(__package__) / "migrations" / dialect
    scripts = sorted((int(file.name[:3]), file.read_text()) for file in folder.iterdir())
    if version > scripts[-1][0]:
        raise StartError(
            f"{where} has format {version}, and this supervisord-lite knows up to "
            f"{scripts[-1][0]}. It was left untouched; upgrade supervisord-lite."
        )
    return scripts[version:]
