"""Makes a forgotten `await` an error.

A coroutine object is truthy, so `if ctx.wait(...)` without `await` would pass for an approval.
"""

import functools
import inspect
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn

from .errors import Violation


class _Call[T](Coroutine[Any, Any, T]):
    """Wraps a coroutine, and raises an error if its truth value is tested."""

    __slots__ = ("_coroutine",)

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __bool__(self) -> NoReturn:
        self.close()
        call = f"ctx.{self.__name__}()"
        raise Violation("not_awaited", f"{call} needs `await` in an async handler")

    def __await__(self) -> Generator[Any, Any, T]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()


def must_be_awaited[**P, T](
    method: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return _Call(method(*args, **kwargs))

    return inspect.markcoroutinefunction(call)
