"""Parses the URL that a client is given."""

import re
from base64 import b64encode
from urllib.parse import quote, unquote_to_bytes, urlsplit

from ...config.parsers import Listen
from ...core.errors import BadRequest

_PORTS = {"http": 80, "https": 443}


class NodeUrl:
    """A node's URL. All of its parts are ASCII, and safe to put in a request's head."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url := str(url))
            self.scheme = parts.scheme
            self.port = _PORTS[parts.scheme] if parts.port is None else parts.port
            host = parts.hostname or ""
            self.host = host if host.isascii() else host.encode("idna").decode()
            if parts.scheme not in _PORTS or not re.fullmatch(r"[\w.:%-]+", self.host):
                raise ValueError
        except ValueError, KeyError:
            shown = re.sub(r".*@", "...@", url, flags=re.DOTALL)  # it may have had a password
            problem = f'{shown!r} is not a URL; write like "http://127.0.0.1:9911"'
            raise BadRequest("bad_url", problem) from None
        self.authority = f"[{self.host}]" if ":" in self.host else self.host
        if self.port != _PORTS[self.scheme]:
            self.authority += f":{self.port}"
        self.origin = f"{self.scheme}://{self.authority}"
        self.is_loopback = Listen(self.host, self.port).is_loopback
        #: Where an application or a proxy has mounted the node's routes.
        self.prefix = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
        #: The Authorization header for a `user:password@` in the URL.
        self.credentials = None
        if parts.username or parts.password:
            pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self.credentials = f"Basic {b64encode(pair).decode()}"

    def __str__(self) -> str:
        """Returns the URL without its user name and password."""
        return self.origin + self.prefix
