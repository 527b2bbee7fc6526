"""Starlette's request, with headers and parameters that are quick to look up.

A message can have a dozen options, and most messages have none. Starlette would search through all
the headers for each option, and raise and catch a KeyError for each one that is missing.
"""

from functools import lru_cache
from typing import Any, override

from starlette.datastructures import Headers, QueryParams
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

_LONGEST_CACHED = 64  # bytes of a query. Short ones, like "wait=1", come again and again


class IndexedRequest(Request):
    # These hide the properties of the same names.
    headers: Headers = Headers()
    query_params: QueryParams = QueryParams()

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive, send)
        query = scope["query_string"]
        self.headers = _Headers(scope)
        self.query_params = (_cached_query if len(query) <= _LONGEST_CACHED else _Query)(query)


class _Headers(Headers):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope=scope)
        self._first: dict[bytes, bytes] = dict(reversed(scope["headers"]))

    @override
    def get(self, key: str, default: Any = None) -> Any:
        value = self._first.get(key.lower().encode("latin-1"))
        return default if value is None else value.decode("latin-1")

    @override
    def getlist(self, key: str) -> list[str]:
        return super().getlist(key) if key.lower().encode("latin-1") in self._first else []


class _Query(QueryParams):
    """Parsed query parameters. They are immutable, so requests can share them."""

    def __init__(self, query: bytes) -> None:
        super().__init__(query)
        self._last = dict(self.multi_items())

    @override
    def get(self, key: str, default: Any = None) -> Any:
        return self._last.get(key, default)


_cached_query = lru_cache(maxsize=256)(_Query)
