"""Formats text safely for a terminal or a log."""

import re
import sys

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Removes colours and escapes control characters, except for line feeds and tabs."""
    text = _COLOUR.sub("", text.replace("\r\n", "\n")) if "\x1b" in text or "\r" in text else text
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def describe_changes(changes: dict[str, list[str]]) -> str:
    parts = [f"{what} {', '.join(names)}" for what, names in changes.items() if names]
    return "; ".join(parts) or "nothing changed"
