"""Renders statements for psycopg. Many rows of parameters travel as an array for each column."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from msgspec import json

from .database import Values
from .sql import Parameter, Rows, Statement, Table

SQL_TYPES = {str: "text", bytes: "bytea", int: "bigint", float: "float8", bool: "boolean"}
# psycopg types a list of numbers by its values, which is slow and makes a plan for each mix. So
# these go as an array literal, in which they are spelt as in JSON.
_AS_LITERAL = int, float, bool


def for_one_row(
    statement: Statement, schema: str, values: Sequence[Any]
) -> tuple[str, dict[str, Any]]:
    """The SQL and its parameters."""
    named = {p.name: value for p, value in zip(statement.parameters, values, strict=True)}
    return _with_placeholders(statement, schema), named


@cache
def for_each_row(statement: Statement, schema: str, *, is_select: bool) -> str:
    """SQL whose parameters are `arrays_of`. They are joined in as the table `given`."""
    names = ", ".join(parameter.name for parameter in statement.parameters)
    arrays = ", ".join(
        f"%{'t' if parameter.type in _AS_LITERAL else 'b'}::{SQL_TYPES[parameter.type]}[]"
        for parameter in statement.parameters
    )
    given = f"unnest({arrays}) AS given({names})"

    def render(part: Table | Parameter | Rows) -> str:
        if isinstance(part, Table):
            return _qualified(part, schema)
        return f"given.{part.name}" if isinstance(part, Parameter) else f"{part.keyword} {given}"

    sql = statement.render("postgres", render)
    # OFFSET 0 keeps it a lookup for each row, in the rows' order, whatever the statistics say.
    return f"SELECT found.* FROM {given}, LATERAL ({sql} OFFSET 0) AS found" if is_select else sql


def arrays_of(statement: Statement, rows: Values) -> list[Any]:
    return [
        f"{{{json.encode(column)[1:-1].decode()}}}" if p.type in _AS_LITERAL else list(column)
        for column, p in zip(zip(*rows, strict=True), statement.parameters, strict=True)
    ]


@cache
def _with_placeholders(statement: Statement, schema: str) -> str:
    def render(part: Table | Parameter | Rows) -> str:
        if isinstance(part, Parameter):
            return f"%({part.name})s::{SQL_TYPES[part.type]}"
        return _qualified(part, schema) if isinstance(part, Table) else ""

    return statement.render("postgres", render)


def _qualified(table: Table, schema: str) -> str:
    """An application's connection has a search path of its own."""
    return f'"{schema}".{table.name}'
