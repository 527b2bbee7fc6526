"""Short ways to write OpenAPI's schemas, parameters, answers and operations."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from ...core.rights import Right

type Json = dict[str, Any]

JSON, SSE = "application/json", "text/event-stream"


def described(schema: Json, description: str) -> Json:
    return schema | {"description": description} if description else schema


def anything(description: str = "") -> Json:
    return described({}, description)


def text(description: str = "") -> Json:
    return described({"type": "string"}, description)


def time(description: str = "") -> Json:
    return text(description) | {"format": "date-time"}


def integer(description: str = "") -> Json:
    return described({"type": "integer"}, description)


def number(description: str = "") -> Json:
    return described({"type": "number"}, description)


def boolean(description: str = "") -> Json:
    return described({"type": "boolean"}, description)


def choice(values: Iterable[str], description: str = "") -> Json:
    return text(description) | {"enum": list(values)}


def array(items: Json, description: str = "") -> Json:
    return described({"type": "array", "items": items}, description)


def record(required: Json, optional: Json | None = None, description: str = "") -> Json:
    """An object, all of whose fields are listed."""
    fields = {"properties": required | (optional or {}), "required": list(required)}
    return described({"type": "object", **fields}, description)


def open_record(required: Json, optional: Json | None = None, description: str = "") -> Json:
    """An object that has further fields."""
    return record(required, optional, description) | {"additionalProperties": True}


def or_null(schema: Json) -> Json:
    if "type" in schema:
        return schema | {"type": [schema["type"], "null"]}
    return {"anyOf": [schema, {"type": "null"}]}


def ref(name: str) -> Json:
    """The schema of that name in `schemas.py`."""
    return {"$ref": f"#/components/schemas/{name}"}


def query(name: str, schema: Json) -> Json:
    return {"name": name, "in": "query", **field(schema)}


def header(name: str, schema: Json) -> Json:
    return {"name": name, "in": "header", **field(schema)}


def field(schema: Json) -> Json:
    """Describes a parameter or a header. OpenAPI puts its description beside its schema."""
    bare = {key: value for key, value in schema.items() if key != "description"}
    return described({"schema": bare}, schema.get("description", ""))


def content(schemas: Mapping[str, Json]) -> Json:
    return {"content": {media_type: {"schema": schema} for media_type, schema in schemas.items()}}


def reply(
    description: str, body: Json | None = None, *, other: Json | None = None, **headers: Json
) -> Json:
    """Describes a response. `body` is its JSON schema; `other` maps more media types to theirs."""
    bodies = ({} if body is None else {JSON: body}) | (other or {})
    named = {name.replace("_", "-"): field(schema) for name, schema in headers.items()}
    return (
        {"description": description}
        | (content(bodies) if bodies else {})
        | ({"headers": named} if named else {})
    )


class Operation(NamedTuple):
    route: str  # such as "GET /runs/{run}"
    name: str  # the `operationId`, from which generated clients name their methods
    needs: Right | Literal["any token", "no token"]
    summary: str
    replies: Mapping[int, Json]
    refusals: Iterable[int] = ()  # the statuses of its errors, beyond those of every route
    parameters: Iterable[Json] = ()  # parameters other than those in the path
    body: Json | None = None  # a schema for each media type
    description: str = ""
    errors: str = "Error"  # the schema of its errors, or "text"
