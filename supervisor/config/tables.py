"""Turns a TOML table into its struct, or says which key is wrong and how to fix it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

import msgspec

from .problems import BadKey
from .schema import Group, Program, Ready, Schedule, Settings, Token, Worker
from .spelling import nearest

TABLES: dict[str, type[msgspec.Struct]] = {
    "supervisor": Settings,
    "worker": Worker,
    "program": Program,
    "group": Group,
    "schedule": Schedule,
    "token": Token,
}
_TYPE_NAMES = {"`int`": "a whole number", "`float`": "a number", "`str`": "a string"} | {
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
}
_SUPERVISORD_KEYS = {
    "autorestart": "restart.when",
    "environment": "env",
    "exitcodes": "ok_exit_codes",
    "numprocs": "processes",
    "priority": "depends_on",
    "programs": "members",
    "startretries": "restart.max_restarts",
    "startsecs": "ready.after",
    "stopasgroup": "stop.group",
    "stopsignal": "stop.signal",
    "stopwaitsecs": "stop.timeout",
}


def read_table[Table: msgspec.Struct](kind: type[Table], raw: Any, key: str) -> Table:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    if not isinstance(raw, dict):
        raise BadKey(key, f"it must be a table; its keys are {', '.join(fields)}")
    check_known(raw, {name: field.type for name, field in fields.items()}, f"{key}.")
    for name, field in fields.items():
        if field.required and name not in raw:
            raise BadKey(f"{key}.{name}", f"it is missing; add it under [{key}]")
    return kind(**{name: _value(fields[name].type, raw[name], f"{key}.{name}") for name in raw})


def _value(kind: Any, raw: Any, key: str) -> Any:
    if Ready in get_args(kind):
        if isinstance(raw, dict) and len(raw) == 1:
            return read_table(Ready, raw, key)
        if raw not in ("notify", "exit"):
            fix = '"notify", "exit", or a table with one of command, port, http, log or after'
            raise BadKey(key, f"{raw!r} is not {fix}")
        return raw
    if table := _table_in(kind):
        return read_table(table, raw, key)
    choices = [choice for part in (kind, *get_args(kind)) for choice in get_args(part)]
    if (
        choices := [choice for choice in choices if isinstance(choice, str)]
    ) and raw not in choices:
        raise BadKey(key, f"{raw!r} is not one of {', '.join(map(repr, choices))}")
    parser = next(filter(callable, getattr(kind, "__metadata__", ())), None)
    try:
        # Not strict, so that "${COUNT}" can be a number.
        return parser(raw) if parser else msgspec.convert(raw, kind, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error).replace(" | null", "").partition(", got")[0].partition(" - at")[0]
        for name, words in _TYPE_NAMES.items():
            problem = problem.replace(name, words)
        within = "each item" if " - at" in str(error) else "it"
        raise BadKey(
            key, f"{problem.replace('Expected', within + ' must be')}, not {raw!r}"
        ) from None
    except ValueError as error:
        raise BadKey(key, str(error)) from None


def _table_in(kind: Any) -> type[msgspec.Struct] | None:
    tables = (one for one in (kind, *get_args(kind)) if isinstance(one, type))
    return next((table for table in tables if issubclass(table, msgspec.Struct)), None)


def check_known(given: Iterable[str], known: Mapping[str, Any], prefix: str) -> None:
    for name in given:
        if name not in known:
            raise BadKey(f"{prefix}{name}", f"unknown key; {_advice(name, known, prefix)}")


def _advice(name: str, known: Mapping[str, Any], prefix: str) -> str:
    by_spelling = nearest(name, known, 0)
    if (ours := _SUPERVISORD_KEYS.get(name, "")).partition(".")[0] in known:
        return f"supervisord's {name} is {ours} here (by spelling, {by_spelling})"
    if prefix and (paths := [path for path in _paths(known) if path.endswith(f".{name}")]):
        return f"did you mean {' or '.join(paths)}? By spelling, {by_spelling}"
    if name == "include":
        return "it belongs at the top of the main file, before any table"
    if typo := nearest(name, known, 0.9):
        return typo
    if homes := [table for table, kind in TABLES.items() if name in kind.__struct_fields__]:
        headers = (f"[{home}]" if home == "supervisor" else f"[{home}.NAME]" for home in homes)
        return f"it belongs directly under {' or '.join(headers)}"
    return nearest(name, known) or f"the keys here are {', '.join(known)}"


def _paths(keys: Mapping[str, Any]) -> Iterator[str]:
    """Yields the dotted names of these keys, and of the keys in their nested tables."""
    for name, kind in keys.items():
        yield name
        if table := _table_in(kind):
            inner = {field.name: field.type for field in msgspec.structs.fields(table)}
            yield from (f"{name}.{path}" for path in _paths(inner))
