"""The events that clients may already have from after a run's last checkpoint."""

from collections import deque

import msgspec

from .signals import ARTIFACT, REWIND, Violation
from .values import decode_json
from .wire import Logged

_ADVICE = (
    "A handler that is not deterministic must call ctx.resume() to continue after the logged "
    "events, or ctx.rewind() to void them."
)


class Tail(deque[Logged]):
    """Those that the attempt has yet to account for, one event to an item."""

    @classmethod
    def of(cls, batches: list[Logged]) -> "Tail":
        tail = cls()
        for first, name, lines in batches:
            for number, data in enumerate(lines.split(b"\n"), first):
                if name == REWIND:
                    tail._void_from(decode_json(data)["from"])
                else:
                    tail.append((number, name, data))
        return tail

    @property
    def first_id(self) -> int | None:
        return self[0][0] if self else None

    def match(self, name: str, data: bytes) -> None:
        """Drops the next event if this is its duplicate, and fails the run if not."""
        number, logged_name, logged = self[0]
        if name != logged_name or (
            data != logged and _content(name, data) != _content(name, logged)
        ):
            raise Violation(
                "diverged",
                f"after a crash the handler gave {name} {_excerpt(data)} where event {number} is "
                f"{logged_name} {_excerpt(logged)}. {_ADVICE}",
            )
        self.popleft()

    def check_spent(self) -> None:
        if self:
            raise Violation(
                "diverged",
                f"after a crash the handler ended before it repeated event {self.first_id}. "
                + _ADVICE,
            )

    def _void_from(self, number: int) -> None:
        while self and self[-1][0] >= number:
            self.pop()


def _content(name: str, data: bytes) -> bytes:
    """What must be equal: the order of keys is not content, nor is an artifact's address."""
    value = decode_json(data)
    if name == ARTIFACT:
        value.pop("url", None)
    return msgspec.json.encode(value, order="sorted")


def _excerpt(data: bytes) -> str:
    return data[:60].decode(errors="ignore") + ("..." if len(data) > 60 else "")
