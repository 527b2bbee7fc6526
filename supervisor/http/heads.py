"""The checks of a request's head that RFC 9112 requires and the parser does not make."""

from urllib.parse import urlsplit

type Headers = list[tuple[bytes, bytes]]

LONGEST_HEAD = 2**16


class Unservable(Exception):
    """A request that is refused without calling the application. Its connection is then closed."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason


def malformed(problem: object) -> Unservable:
    return Unservable(400, "bad_request", f"the request is not valid HTTP/1.1: {problem}")


def too_long() -> Unservable:
    return Unservable(431, "too_large", f"the headers are past {LONGEST_HEAD:,} bytes")


def check(version: str, target: bytes, headers: Headers) -> None:
    if version not in ("1.1", "1.0"):
        raise Unservable(505, "bad_request", f"HTTP/{version} is not supported; use HTTP/1.1")
    size = len(target)
    for name, value in headers:
        size += len(name) + len(value)
        if name == b"transfer-encoding" and value.lower() != b"chunked":
            problem = "Transfer-Encoding can only be chunked; compress with Content-Encoding"
            raise Unservable(501, "unsupported_encoding", problem)
    if size > LONGEST_HEAD:
        raise too_long()


def in_origin_form(target: bytes, headers: Headers) -> tuple[bytes, Headers]:
    """Converts a target that is a whole URL to a path and a query, and updates Host to match."""
    if target.startswith((b"/", b"*")):
        return target, headers
    try:
        url = urlsplit(target)
    except ValueError:
        raise malformed("invalid url") from None
    headers = [(name, url.netloc if name == b"host" else value) for name, value in headers]
    return b"%s?%s" % (url.path or b"/", url.query), headers
