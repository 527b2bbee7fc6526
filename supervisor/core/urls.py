"""A session's path, and URLs that are signed for reading one run."""

import hmac
from urllib.parse import quote

from .keys import name_of, worker_of


class UrlSigner:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def events(self, key: str, run: str) -> str:
        return f"{session_path(key)}/events?run={run}&sig={self._sign(key, run)}"

    def artifact(self, key: str, run: str, artifact: str) -> str:
        return f"{session_path(key)}/runs/{run}/artifacts/{artifact}?sig={self._sign(key, run)}"

    def allows(self, key: str, run: str, signature: str) -> bool:
        return hmac.compare_digest(self._sign(key, run).encode(), signature.encode())

    def _sign(self, key: str, run: str) -> str:
        return hmac.digest(self._secret, f"{key}\n{run}".encode(), "sha256")[:16].hex()


def session_path(key: str) -> str:
    return f"/sessions/{worker_of(key)}/{segment(name_of(key))}"


def segment(name: str) -> str:
    """Percent-encodes a name as one segment of a URL's path.

    A name of only dots is encoded too, because clients remove `.` and `..` from paths.
    """
    if not name.strip("."):
        return "%2E" * len(name)
    # Lone surrogates are let through, so that the node can reject them with a clear error.
    return quote(name, safe="", errors="surrogatepass")
