"""Messages that a handler has sent, and that wait for the commit that delivers them.

Sends outside steps are delivered when a wait begins, though the code that made them will run again
in the next pass. So a digest of each send is stored. The next pass compares its sends with those
digests, in order, and drops each send that was already delivered.
"""

import hashlib
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec

from .errors import Violation
from .values import Codec, check_name, decode_json
from .wire import Send, Step

_DIGEST = 8  # bytes
_ADVICE = "Code outside steps runs again, so whatever varies belongs in a ctx.step()."


class Outbox:
    def __init__(self, codec: Codec, delivered: Iterable[Step] = ()) -> None:
        self.sends: list[Send] = []
        self.totals = 0, 0  # the number of messages and of bytes in the next commit
        self._codec = codec
        self._delivered = deque(
            (record.name, digests[start : start + _DIGEST])
            for record in sorted(delivered, key=lambda record: record.number)
            if (digests := record.result)
            for start in range(0, len(digests), _DIGEST)
        )

    def add(self, send: Send) -> None:
        if self._delivered:
            if self._delivered.popleft()[1] != digest_of(send):
                sent = f"a message to {send[0]}/{send[1]}" if send[0] else f"unsend({send[4]!r})"
                problem = f"when it ran again, the handler gave {sent} in place of another"
                raise Violation("diverged", f"{problem} that was delivered. {_ADVICE}")
            return
        count, size = self.totals[0] + 1, self.totals[1] + len(send[2])
        what, advice = "the run's sends since its last commit", "call ctx.checkpoint() between them"
        self._codec.check_sends(count, size, what, advice)
        self.totals = count, size
        self.sends.append(send)

    def take(self) -> list[Send]:
        sends, self.sends, self.totals = self.sends, [], (0, 0)
        return sends

    def records_ahead(self) -> set[str]:
        """Returns the names of the records whose delivered sends this pass has yet to repeat."""
        return {name for name, _ in self._delivered}

    def check_all_matched(self) -> None:
        if self._delivered:
            problem = "when it ran again, the handler ended before it repeated a send"
            raise Violation("diverged", f"{problem}. {_ADVICE}")


def encoded(codec: Codec, worker: str, session: str | None, message: Any) -> bytes:
    """Checks the names of the worker and the session, and returns the message as JSON."""
    if not (isinstance(worker, str) and re.fullmatch(r"[\w.-]{1,100}", worker, re.ASCII)):
        raise Violation("unknown_worker", f"{worker!r} is not a worker's name")
    if session is not None:
        codec.check_session_name(session)
    return codec.json(message, "message", codec.message)


def checked_key(key: str) -> str:
    return check_name(key, "key", 200)


def digest_of(send: Send) -> bytes:
    """Hashes a send, without its delay and traceparent, which often differ between passes."""
    worker, session, body, _, key, _ = send
    content = msgspec.json.encode((worker, session, decode_json(body or b"0"), key), order="sorted")
    return hashlib.blake2b(content, digest_size=_DIGEST).digest()
