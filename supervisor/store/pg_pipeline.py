"""Sends many statements in one round trip, through libpq's pipeline mode.

psycopg's cursors can do that too, but they cost more for each statement than the server does, and a
commit has ten. Here a statement's SQL gives each `$n` its type, so a value needs only its bytes.
"""

import select
import struct
from collections.abc import Sequence
from itertools import count
from typing import Any

import psycopg
from msgspec import json
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ConnStatus, ExecStatus, Format
from psycopg.pq.abc import PGresult

type Query = tuple[str, Sequence[Any]]  # SQL and its parameters

_WORTH_PREPARING = "SELECT", "INSERT", "UPDATE", "DELETE", "WITH"
_TEXT, _BINARY = int(Format.TEXT), int(Format.BINARY)
_ELEMENT_TYPES: dict[type, int] = {str: 25, bytes: 17}  # the server's numbers for text and bytea
_ARRAY = struct.Struct("!iiIii")  # dimensions, has NULLs, type, length, first index
_NULL = b"\xff\xff\xff\xff"  # as an element's length


class Pipeline:
    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.prepares = False
        self._link = raw.pgconn
        self._loader = Transformer(raw)
        self._prepared: dict[str, bytes] = {}
        self._numbers = count()

    def run(self, queries: Sequence[Query]) -> list[PGresult]:
        """Sends the queries in one round trip, and returns their results.

        If a query fails, the server skips the rest, and this raises that query's error.
        """
        link = self._link
        encoded = [(sql, list(map(_encoded, parameters))) for sql, parameters in queries]
        names: dict[str, bytes] = {}  # the statements that this call prepares, by their SQL
        # For each expected result: the SQL if it is of a PREPARE, or else None.
        preparing: list[str | None] = []
        results: list[PGresult] = []
        try:
            link.enter_pipeline_mode()
            for sql, parameters in encoded:
                values, formats = zip(*parameters, strict=True) if parameters else ((), ())
                name = self._prepared.get(sql) or names.get(sql)
                if not name and self.prepares and sql.startswith(_WORTH_PREPARING):
                    name = names[sql] = b"statement_%d" % next(self._numbers)
                    link.send_prepare(name, sql.encode())
                    preparing.append(sql)
                if name:
                    link.send_query_prepared(name, values, formats, _BINARY)
                else:
                    link.send_query_params(sql.encode(), values, None, formats, _BINARY)
                preparing.append(None)
            link.pipeline_sync()
            self._receive(results)
            link.exit_pipeline_mode()
        except BaseException as error:
            link.finish()  # there is no telling which answers are still to come
            if isinstance(error, psycopg.OperationalError):
                _raise_first_error(results)  # the server may have said why it hung up
            raise
        for prepared, result in zip(preparing, results, strict=False):
            if prepared and result.status == ExecStatus.COMMAND_OK:
                self._prepared[prepared] = names[prepared]
        _raise_first_error(results)
        return [result for sql, result in zip(preparing, results, strict=True) if sql is None]

    def rows(self, result: PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        try:
            return self._loader.load_rows(0, result.ntuples, tuple)
        finally:
            self._loader.set_pgresult(None)  # it may be large

    def wait(self, milliseconds: int | None = None, events: int = select.POLLIN) -> bool:
        """Waits for the socket and reads what the server has sent. Returns False on a timeout."""
        poll = select.poll()
        poll.register(self._link.socket, events)
        if is_ready := bool(poll.poll(milliseconds)):
            self._link.consume_input()
        return is_ready

    def _receive(self, results: list[PGresult]) -> None:
        link = self._link
        while link.flush():
            self.wait(events=select.POLLIN | select.POLLOUT)
        while link.status == ConnStatus.OK:
            if link.is_busy():
                self.wait()
            elif result := link.get_result():
                if result.status == ExecStatus.PIPELINE_SYNC:
                    return
                results.append(result)
        raise psycopg.OperationalError(link.get_error_message() or "the connection is lost")


def _raise_first_error(results: Sequence[PGresult]) -> None:
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(result)


def _encoded(value: Any) -> tuple[bytes | None, int]:
    """The parameter's bytes, and their format."""
    if value is None or isinstance(value, bytes):
        return value, _BINARY
    if isinstance(value, str):
        return value.encode(), _BINARY
    if not isinstance(value, list):
        return repr(value).encode(), _TEXT
    kind = type(next((element for element in value if element is not None), None))
    if kind not in _ELEMENT_TYPES:  # numbers, booleans and NULL are spelt as in JSON
        return b"{%b}" % json.encode(value)[1:-1], _TEXT
    pieces = [_ARRAY.pack(1, 1, _ELEMENT_TYPES[kind], len(value), 1)]
    for element in value:
        if element is None:
            pieces.append(_NULL)
        else:
            data = element.encode() if kind is str else element
            pieces += len(data).to_bytes(4), data
    return b"".join(pieces), _BINARY
