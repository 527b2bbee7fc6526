"""Validates idempotency keys. The node and its clients apply the same rule."""

from .errors import BadRequest

_LONGEST = 255


def check_idempotency_key(key: str) -> None:
    if not (0 < len(key) <= _LONGEST and key.isprintable() and key == key.strip()):
        problem = f"1 to {_LONGEST} printable characters, with no space at either end"
        raise BadRequest("bad_idempotency_key", f"an idempotency key is {problem}")
