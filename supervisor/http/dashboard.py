"""Serves the dashboard's files.

The files contain no data from the node: all that the pages show comes from routes that check the
token. So a browser that is not signed in gets them too, and its page says how to sign in.
"""

from importlib.resources import files
from importlib.resources.abc import Traversable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..core.errors import NotFound, Unauthorized
from .access import Access

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types makes the browser refuse any string that is assigned as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def routes(access: Access) -> list[Route]:
    async def page(request: Request) -> Response:
        response = _file("index.html")
        try:
            access.sign_in(request, response)
        except Unauthorized:
            if "text/html" not in request.headers.get("accept", ""):
                raise
            # A link on another site brings no cookie, but the page's own requests will have it.
            response.status_code = 401
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    async def asset(request: Request) -> Response:
        return _file(request.path_params["name"])

    return [Route("/", page), Route("/static/{name:path}", asset)]


def _file(name: str) -> Response:
    file = _files_in(files(__package__) / "static").get(name)
    if not (file and (media_type := _TYPES.get(name.rpartition(".")[2]))):
        raise NotFound("unknown_route", "the dashboard has no such file")
    return Response(file.read_bytes(), 200, _HEADERS, media_type)


def _files_in(folder: Traversable, prefix: str = "") -> dict[str, Traversable]:
    """Returns all files under the folder, by relative path.

    A request's path is only looked up among these and never joined to a folder, so it can't reach
    any other file.
    """
    found: dict[str, Traversable] = {}
    for entry in folder.iterdir():
        name = prefix + entry.name
        found |= _files_in(entry, f"{name}/") if entry.is_dir() else {name: entry}
    return found
