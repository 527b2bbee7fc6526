"""Renders statements for PostgreSQL. Many rows of parameters travel as an array for each column."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from .database import Values
from .pg_pipeline import Query
from .sql import Parameter, Rows, Statement, Table

SQL_TYPES = {str: "text", bytes: "bytea", int: "bigint", float: "float8", bool: "boolean"}


def for_one_row(statement: Statement, schema: str, values: Sequence[Any]) -> Query:
    return _for_one_row(statement, schema), values


def for_each_row(statement: Statement, schema: str, rows: Values, *, is_select: bool) -> Query:
    """Renders a statement for many rows of parameters, as one query.

    Even a single row is sent as arrays, since only a join is sure to be planned as index lookups.
    """
    sql = _for_each_row(statement, schema, is_select)
    if len(rows) == 1 and sql.startswith("INSERT"):  # an INSERT needs no index lookup
        return for_one_row(statement, schema, *rows)
    return sql, list(map(list, zip(*rows, strict=True)))


def blob_bytes(statement: Statement, rows: Values) -> int:
    return sum([len(row[column] or b"") for column in _blob_columns(statement) for row in rows])


@cache
def _blob_columns(statement: Statement) -> list[int]:
    return [place for place, one in enumerate(statement.parameters) if one.type is bytes]


@cache
def _for_one_row(statement: Statement, schema: str) -> str:
    def render(part: Table | Parameter | Rows) -> str:
        if isinstance(part, Parameter):
            return f"${statement.parameters.index(part) + 1}::{SQL_TYPES[part.type]}"
        return _qualified(part, schema) if isinstance(part, Table) else ""

    return statement.render("postgres", render)


@cache
def _for_each_row(statement: Statement, schema: str, is_select: bool) -> str:
    """Renders SQL that joins the parameters' arrays in as a table named `given`."""
    names = ", ".join(parameter.name for parameter in statement.parameters)
    arrays = ", ".join(
        f"${number}::{SQL_TYPES[parameter.type]}[]"
        for number, parameter in enumerate(statement.parameters, 1)
    )
    given = f"unnest({arrays}) AS given({names})"

    def render(part: Table | Parameter | Rows) -> str:
        if isinstance(part, Table):
            return _qualified(part, schema)
        return f"given.{part.name}" if isinstance(part, Parameter) else f"{part.keyword} {given}"

    sql = statement.render("postgres", render)
    # OFFSET 0 keeps it a lookup for each row, in the rows' order, whatever the statistics say.
    return f"SELECT found.* FROM {given}, LATERAL ({sql} OFFSET 0) AS found" if is_select else sql


def _qualified(table: Table, schema: str) -> str:
    """Qualifies a table's name, since an application's connection has its own search path."""
    return f'"{schema}".{table.name}'
