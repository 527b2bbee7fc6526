"""Describes the dashboard's own routes. They may change, so their fields are not listed."""

from .notation import Json, Operation, array, integer, query, ref, reply, text

_OBJECT = {"type": "object"}
_ROWS = array(ref("StatusRow"))
_SESSION = [query(name, text()) | {"required": True} for name in ("worker", "session")]
_PAGE = [query("before", text()), query("limit", integer())]


def _view(path: str, name: str, summary: str, body: Json, *parameters: Json) -> Operation:
    replies = {200: reply(summary, body)}
    return Operation(
        f"GET /debug/{path}", f"view{name}", "read", summary, replies, [404], parameters
    )


DASHBOARD = [
    Operation(
        "GET /",
        "openDashboard",
        "read",
        "The dashboard's page",
        {
            200: reply("The page", other={"text/html": text()}),
            401: reply(
                "A browser gets the sign-in page", ref("Error"), other={"text/html": text()}
            ),
        },
        parameters=[query("key", text("The key in a sign-in link. Sets a read-only cookie"))],
    ),
    Operation(
        "GET /static/{name}",
        "getStaticFile",
        "no token",
        "A script, style sheet or image",
        {200: reply("The file", other={"text/*": text(), "image/svg+xml": text()})},
        [404],
    ),
    Operation(
        "GET /debug/access",
        "viewAccess",
        "any token",
        "What the request's token allows",
        {200: reply("The token's rights and workers", _OBJECT)},
    ),
    _view("node", "Node", "The node's name and workers", _OBJECT),
    _view("tree", "Tree", "The tree, with exits and resource samples", _ROWS),
    _view("failures", "Failures", "Dead letters", _OBJECT, query("worker", text()), *_PAGE),
    _view("services/{name}", "Service", "One branch of the tree", _ROWS),
    _view(
        "services/{name}/output", "Output", "The end of a log", _OBJECT, query("bytes", integer())
    ),
    _view("runs/{run}", "Run", "A run and its log", _OBJECT, query("steps_from", integer())),
    _view("session", "Session", "A session and its runs", _OBJECT, *_SESSION, *_PAGE),
    _view(
        "session/events",
        "Events",
        "A page of a session's events",
        _OBJECT,
        *_SESSION,
        *_PAGE,
        query("run", text()),
        query("from", integer()),
    ),
]
