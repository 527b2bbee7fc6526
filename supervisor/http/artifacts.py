"""Answers a request for an artifact: all of it, one range of it, or that it has not changed."""

import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.errors import BadRequest, Error
from .responses import refusal, while_connected
from .writes import write

#: Yields an artifact's bytes in the half-open range between two offsets.
type Content = Callable[[int, int], AsyncIterator[bytes]]

_ONE_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)


def download(request: Request, facts: Mapping[str, Any], content: Content) -> Response:
    """Returns the response for an artifact. Preconditions follow RFC 9110, section 13.2.2."""
    asked, size, tag = request.headers, facts["bytes"], f'"{facts["sha256"]}"'
    # A shared cache would go on serving a signed URL after its session was deleted.
    headers = {"ETag": tag, "Cache-Control": "private, no-cache, no-transform"}
    if "if-match" in asked and _tags(request, "if-match").isdisjoint({tag, "*"}):
        return refusal(BadRequest("precondition_failed", f"If-Match: the artifact's ETag is {tag}"))
    if _tags(request, "if-none-match") & {tag, f"W/{tag}", "*"}:
        return Response(None, 304, headers)
    headers |= {
        "Accept-Ranges": "bytes",
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(facts['name'], safe='')}",
        "X-Content-Type-Options": "nosniff",
    }
    may_be_partial = request.method == "GET" and asked.get("if-range", tag) == tag
    part = _range(asked.get("range", ""), size) if may_be_partial else None
    if part is None:
        return _Download(200, headers, size, content(0, size))
    if not part:
        problem = f"Range: the artifact has {size:,} bytes, and none of them is in that range"
        response = refusal(BadRequest("bad_range", problem))
        response.headers["Content-Range"] = f"bytes */{size}"
        return response
    headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
    return _Download(206, headers, len(part), content(part.start, part.stop))


def _tags(request: Request, header: str) -> set[str]:
    return {tag.strip() for line in request.headers.getlist(header) for tag in line.split(",")}


def _range(header: str, size: int) -> range | None:
    """Parses a Range header. The result is empty if the range can't be satisfied.

    Returns None if the header should be ignored. A server may ignore one that is malformed or has
    several ranges.
    """
    match = _ONE_RANGE.fullmatch(header)
    first, last = match.groups() if match else ("", "")
    if not first:
        return range(max(size - int(last), 0), size) if last and size else None
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)


class _Download(Response):
    def __init__(
        self, status: int, headers: dict[str, str], size: int, content: AsyncIterator[bytes]
    ) -> None:
        headers = headers | {"Content-Length": str(size)}
        super().__init__(None, status, headers, "application/octet-stream")
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        # If the artifact is removed or the client is dropped, the response ends short of its
        # Content-Length, which tells the client that it is incomplete.
        with suppress(ClientDisconnect, OSError, Error):
            if scope["method"] != "HEAD":
                await while_connected(receive, self._pump(send))
            await send({"type": "http.response.body"})

    async def _pump(self, send: Send) -> None:
        async for part in self._content:
            await write(send, part)
