"""Serves the OpenAPI description of the node's routes.

It is written by hand, in `paths.py` and `chat_paths.py`, with the bodies in `schemas.py`. The tests
compare it with the routes and with their real answers, so a new route or field must be added there.
"""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..access import Access
from ..responses import answer
lazy from .document import document  # lazy, so the document is built only if it is requested


def route(access: Access) -> Route:
    async def describe(request: Request) -> Response:
        access.grant(request)
        return answer(document())

    return Route("/openapi.json", describe)
