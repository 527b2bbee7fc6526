"""Statements that are written once, and rendered for SQLite and for PostgreSQL.

A statement is a template string of plain SQL. Each interpolation in it is one of these:

- a `Table`, which PostgreSQL qualifies with the store's schema;
- a `Parameter`, which has a name and a type. `TABLE["column"]` is one of that column's type;
- `ByDialect`, where the two databases need different words;
- `FROM_ROWS` or `USING_ROWS`, in a write. SQLite runs a write once for each row of parameters.
  PostgreSQL runs it once for all, and this marks where the rows are joined in;
- another template, or a `str` of SQL such as a list of columns. Values are never put there.
"""

from collections.abc import Callable, Iterable
from functools import cache
from string.templatelib import Template
from typing import Literal, NamedTuple, get_args, get_origin

from msgspec import Struct, structs

type Dialect = Literal["sqlite", "postgres"]


class Parameter(NamedTuple):
    name: str
    type: type  # str, bytes, int, float or bool


class ByDialect(NamedTuple):
    sqlite: Template
    postgres: Template


class Rows(NamedTuple):
    keyword: str


FROM_ROWS, USING_ROWS = Rows("FROM"), Rows("USING")
POSTGRES_NOW = "date_part('epoch', clock_timestamp())"  # its now() is the transaction's start
NOW = ByDialect(t"now()", t"{POSTGRES_NOW}")
SKIP_LOCKED = ByDialect(t"", t"FOR UPDATE SKIP LOCKED")
LIMIT = Parameter("most", int)


class Statement:
    """A SQL template and its parameters. Callers pass values in the order of `parameters`."""

    def __init__(self, template: Template, *parameters: Parameter) -> None:
        self.template = template
        self.parameters = parameters

    def render(
        self, dialect: Dialect, render_part: Callable[[Table | Parameter | Rows], str]
    ) -> str:
        def text_of(part: object) -> str:
            match part:
                case str():
                    return part
                case Template():
                    return "".join(text_of(p if isinstance(p, str) else p.value) for p in part)
                case ByDialect():
                    return text_of(getattr(part, dialect))
                case Table() | Parameter() | Rows():
                    return render_part(part)
            raise TypeError(f"{part!r} can't be a part of a statement; make it a Parameter")

        return text_of(self.template)


class Table:
    """A table whose columns are the fields of `record`, followed by the columns in `others`."""

    def __init__(self, table: str, record: type[Struct] | None = None, /, **others: type) -> None:
        fields = {field.name: field.type for field in structs.fields(record)} if record else {}
        self.name = table
        self.record = record
        self.fields = ", ".join(fields)  # the column list for a SELECT of one record
        self.columns = {
            name: Parameter(name, _stored_type(kind)) for name, kind in (fields | others).items()
        }

    def __getitem__(self, column: str) -> Parameter:
        return self.columns[column]

    def insert(self, *columns: str, ending: str = "") -> Statement:
        """Returns an INSERT of these columns, or of all columns if none is given."""
        parameters = [self[name] for name in columns or self.columns]
        names, values = ", ".join(p.name for p in parameters), joined(t"{p}" for p in parameters)
        # SQLite gets VALUES, because for a SELECT it first copies each page that it changes.
        source = ByDialect(t"VALUES ({values})", t"SELECT {values} {FROM_ROWS}")
        return Statement(t"INSERT INTO {self} ({names}) {source} {ending}", *parameters)

    def upsert(self, key: str) -> Statement:
        changes = ", ".join(f"{name} = excluded.{name}" for name in self.columns if name != key)
        return self.insert(ending=f"ON CONFLICT ({key}) DO UPDATE SET {changes}")

    def update(self, key: str, *columns: str) -> Statement:
        changes = joined(t"{name} = {self[name]}" for name in columns)
        sql = t"UPDATE {self} AS t SET {changes} {FROM_ROWS} WHERE {self._matches(key)}"
        return Statement(sql, *map(self.__getitem__, (key, *columns)))

    def delete(self, *keys: str) -> Statement:
        sql = t"DELETE FROM {self} AS t {USING_ROWS} WHERE {self._matches(*keys)}"
        return Statement(sql, *map(self.__getitem__, keys))

    def _matches(self, first: str, *others: str) -> Template:
        rest = (t"t.{key} = {self[key]}" for key in others)
        return joined((t"t.{first} = {looked_up(self[first])}", *rest), " AND ")


@cache
def for_sqlite(statement: Statement) -> str:
    def render(part: Table | Parameter | Rows) -> str:
        if isinstance(part, Parameter):
            return f"?{statement.parameters.index(part) + 1}"
        return part.name if isinstance(part, Table) else ""

    return statement.render("sqlite", render)


def looked_up(value: Parameter | str) -> ByDialect:
    """Wraps the right side of a join's `=`, so that each row causes an index lookup on the left.

    With a plain `=`, a plan that PostgreSQL made while the table was small may read the whole
    table. Use this only for the first column of an index. If a later column is wrapped, PostgreSQL
    may leave that column out of the index search.
    """
    return ByDialect(t"{value}", t"ANY(ARRAY[{value}])")


def among(query: Template) -> ByDialect:
    """Returns `IN (query)`, written so that each value causes an index lookup. See `looked_up`."""
    return ByDialect(t"IN ({query})", t"= ANY(ARRAY({query}))")


def joined(parts: Iterable[Template], separator: str = ", ") -> Template:
    first, *rest = parts
    return sum((Template(separator) + part for part in rest), first)


def singles(values: Iterable[object]) -> list[tuple[object]]:
    """Wraps each value as a row, for a statement that has one parameter."""
    return [(value,) for value in values]


def _stored_type(annotation: object) -> type:
    if isinstance(annotation, type):
        return annotation
    first = get_args(annotation)[0]  # the X of `X | None`, or the first value of a Literal
    return type(first) if get_origin(annotation) is Literal else _stored_type(first)
