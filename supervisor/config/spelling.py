"""Suggests what a mistyped name may have been meant as."""

import unicodedata
from collections.abc import Collection, Iterable
lazy import difflib


def no_such_name(name: str, known: Collection[str], what: str = "nothing") -> str:
    """Returns the error message for an unknown worker, program or group."""
    close = nearest(name, known)
    return f"{what} is named {name!r}; {close or 'there are: ' + (', '.join(known) or 'none')}"


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    close = difflib.get_close_matches(name.lower(), list(known), 1, likeness)
    return f"the nearest is {close[0]!r}" if close else None


def odd_space(command: str) -> str | None:
    """Returns a warning if the command has a non-ASCII space, as when copied from a web page."""
    for char in command:
        if char.isspace() and not char.isascii():
            name = unicodedata.name(char, ascii(char)).lower()
            return f"it holds a {name}, which does not separate words; retype it if it should"
    return None
