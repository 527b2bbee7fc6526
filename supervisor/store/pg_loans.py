"""An application's own connection to PostgreSQL, borrowed for a part of its transaction."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from ..core.errors import BadRequest


class Loan:
    """A borrowed connection. Create it on that connection's loop, and use it on another thread."""

    now = None

    def __init__(self, connection: object) -> None:
        if not isinstance(connection, psycopg.Connection | psycopg.AsyncConnection):
            raise _bad_connection(
                f"a psycopg 3 connection is needed, not {type(connection).__name__}"
            )
        status = connection.info.transaction_status
        if connection.closed or status == TransactionStatus.INERROR:
            raise _bad_connection("the connection is closed, or its transaction has failed")
        if connection.pgconn.pipeline_status:
            raise _bad_connection("the connection must not be in pipeline mode")
        if status == TransactionStatus.IDLE and connection.autocommit:
            raise _bad_connection("the connection must be inside a transaction")
        self._raw = connection
        self._loop = asyncio.get_running_loop()

    def fetch(self, sql: str, parameters: Sequence[Any] = (), size: int = 0) -> list[Any]:
        # Never prepared: this connection lacks the settings that keep a cached plan on its index.
        if isinstance(self._raw, psycopg.Connection):
            cursor = psycopg.RawCursor(self._raw, row_factory=tuple_row)
            cursor.execute(sql, parameters, prepare=False, binary=True)
            return cursor.fetchall() if cursor.description else []
        fetching = _fetch_async(self._raw, sql, parameters)
        return asyncio.run_coroutine_threadsafe(fetching, self._loop).result()

    @contextmanager
    def transaction(self) -> Iterator[Loan]:
        [(isolation,)] = self.fetch("SHOW transaction_isolation")
        if isolation != "read committed":  # a snapshot would hide what the nodes do meanwhile
            raise _bad_connection(
                f"the transaction must be READ COMMITTED, not {isolation.upper()}"
            )
        self.fetch("SAVEPOINT supervisord_lite")
        try:
            yield self
        except BaseException:
            self.fetch("ROLLBACK TO supervisord_lite")
            raise
        finally:
            self.fetch("RELEASE supervisord_lite")


async def _fetch_async(raw: psycopg.AsyncConnection[Any], sql: str, parameters: Any) -> list[Any]:
    cursor = psycopg.AsyncRawCursor(raw, row_factory=tuple_row)
    await cursor.execute(sql, parameters, prepare=False, binary=True)
    return await cursor.fetchall() if cursor.description else []


def _bad_connection(problem: str) -> BadRequest:
    return BadRequest("bad_connection", problem)
