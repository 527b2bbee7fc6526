"""Puts the operations together into an OpenAPI 3.1 document."""

import re
from functools import cache
from importlib.metadata import version

from .chat_paths import AI_SDK, OPENAI
from .dashboard_paths import DASHBOARD
from .notation import JSON, Json, Operation, content, described, integer, ref, reply, text
from .paths import JOBS, NODE, RUNS, SESSIONS
from .schemas import SCHEMAS

_TAGS = {
    "sessions": ("A session handles its messages one at a time, and keeps a state", SESSIONS),
    "jobs": ("Messages that need no session of the caller's", JOBS),
    "runs": ("Any run, by its id alone", RUNS),
    "node": ("Health, status and metrics", NODE),
    "openai": ("For OpenAI's clients, whose base URL is the node's with `/v1`", OPENAI),
    "ai-sdk": ("For the Vercel AI SDK. A chat's id is its session", AI_SDK),
    "dashboard": ("For the dashboard's pages. These may change between versions", DASHBOARD),
}
_REFUSALS = {
    400: "The request is malformed. The message says where",
    401: "The token is missing or wrong",
    403: "The token does not allow this, or the `Host` or `Origin` is not allowed",
    404: "There is no such worker, session, run or file",
    408: "The body came too slowly",
    409: "The request conflicts with an earlier one, or the run was cancelled",
    410: "Those events have expired",
    412: "`If-Match` names another `ETag`",
    413: "The body, or the answer, is past a limit",
    415: "The `Content-Encoding` is not `gzip`, `deflate` or `zstd`",
    416: "The file has no byte in that range",
    422: "The run failed, and a repeat would not help",
    429: "There is no room now. Try again later",
    500: "The run or the restart failed, or the store is damaged or refuses the request",
    503: "The node, its store or the worker can't take the request now. Try again later",
}
_OF_ANY_GUARDED_ROUTE = (400, 401, 403, 500, 503)
_OF_ANY_BODY = (408, 413, 415)
_TOKEN = {
    "type": "http",
    "scheme": "bearer",
    "description": "The node's own token, which by default is in `.supervisord-lite/token`, or a "
    "`[token.NAME]` that allows the right which the operation names",
}


@cache
def document() -> Json:
    paths: dict[str, Json] = {}
    for tag, (_, operations) in _TAGS.items():
        for operation in operations:
            method, path = operation.route.split()
            paths.setdefault(path, {})[method.lower()] = _operation(operation, tag)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "supervisord-lite",
            "version": version("supervisord-lite"),
            "description": "Send messages to supervised workers, and read the events of their "
            "runs. Later versions may add fields to any answer.",
        },
        "tags": [{"name": tag, "description": about} for tag, (about, _) in _TAGS.items()],
        "paths": paths,
        "components": {"schemas": SCHEMAS, "securitySchemes": {"token": _TOKEN}},
    }


def _operation(operation: Operation, tag: str) -> Json:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": text()}
        for name in re.findall(r"{(\w+)}", operation.route)
    ]
    rights = [] if operation.needs == "any token" else [operation.needs]
    fields = {
        "operationId": operation.name,
        "tags": [tag],
        "summary": operation.summary,
        "security": [] if operation.needs == "no token" else [{"token": rights}],
        "parameters": [*in_path, *operation.parameters],
        "responses": _replies(operation),
    }
    if operation.body:
        fields["requestBody"] = content(operation.body)
    return described(fields, operation.description)


def _replies(operation: Operation) -> Json:
    statuses = [
        *operation.refusals,
        *(() if operation.needs == "no token" else _OF_ANY_GUARDED_ROUTE),
        *(_OF_ANY_BODY if operation.body else ()),
    ]
    replies = {status: _refusal(status, operation.errors) for status in statuses}
    replies |= operation.replies
    return {str(status): replies[status] for status in sorted(replies)}


def _refusal(status: int, errors: str) -> Json:
    bodies = {"text/plain": text()} if errors == "text" else {JSON: ref(errors)}
    if errors != "Error" and status in (400, 403, 503):
        # These can come before the request is routed, when its format is not yet known.
        bodies[JSON] = {"anyOf": [bodies[JSON], ref("Error")]} if JSON in bodies else ref("Error")
    headers = {"Retry_After": integer("Seconds")} if status in (429, 503) else {}
    return reply(_REFUSALS[status], other=bodies, **headers)
