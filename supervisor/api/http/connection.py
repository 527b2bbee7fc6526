"""What the client needs of one HTTP connection."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

CONNECT_TIMEOUT = 5.0  # seconds
_SILENCE = 45.0  # seconds; a stream has a keep-alive every 15


@dataclass(slots=True)
class Request:
    method: str
    target: str  # the path and the query, escaped
    headers: dict[str, str]
    body: bytes = b""
    longest_silence: float = _SILENCE
    was_repeated: bool = False  # True once the request has been tried more than once


class Head(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]  # the names are in lower case

    def header(self, name: bytes) -> str | None:
        return next((value.decode("latin-1") for key, value in self.headers if key == name), None)


class Broken(Exception):
    """The connection could not be made, was lost, or did not carry HTTP."""


class Silent(Broken):
    """The request was sent, and nothing has come for its `longest_silence`."""


class Connection(Protocol):
    """A connection that carries one request at a time, and reconnects whenever it has to."""

    async def send(self, request: Request) -> Head: ...

    async def read(self) -> bytes:
        """Returns the next part of the response's body, or b"" at its end."""

    async def finish(self) -> None:
        """Ends the current request, finished or not, so that the next one can be sent."""

    async def aclose(self) -> None: ...
