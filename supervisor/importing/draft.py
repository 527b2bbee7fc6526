"""The TOML that an import writes, and its notes on what is not in it.

A variable that is to be read when the node starts has to survive being split into words, and must
not be confused with a `${` that is plain text. So until it is written out, it is its name between
two NUL characters, which no input can hold.
"""

import itertools
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from ..config.variables import escape

MARK = "\0"
_LONGEST_NAME = 90  # leaves room for a suffix
_WIDTH = 100

type Value = str | int | bool | list[str] | list[int]


class Refusal(Exception):
    """The input can't be converted. The message says where, and what to do."""


def variable(name: str) -> str:
    """`name` may end with `:-default`."""
    return f"{MARK}{name}{MARK}"


class Table:
    def __init__(self, header: str = "") -> None:
        self.header = header
        self.keys: dict[str, Value] = {}  # by their dotted names
        self.env: dict[str, str] = {}

    def lines(self) -> Iterator[str]:
        if self.header:
            yield f"[{self.header}]"
        for key, value in self.keys.items():
            yield f"{key} = {_toml(value)}"
        for name, text in self.env.items():
            yield f"env.{_key(name)} = {_toml(text)}"


class Draft:
    def __init__(self) -> None:
        self.shared = Table()
        self._tables = [self.shared]
        self._names: set[str] = set()
        self._notes: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)

    def add(self, section: str, wanted: str, where: str) -> tuple[str, Table]:
        """A new table and its name, which is `wanted` unless that is taken or is not allowed."""
        base = re.sub(r"^[.-]|^$|[^\w.-]", "_", wanted, flags=re.ASCII)[:_LONGEST_NAME]
        others = (f"{base}-{section}{number or ''}" for number in itertools.count())
        name = next(one for one in itertools.chain([base], others) if one not in self._names)
        if name != wanted:
            why = "is taken" if base == wanted else "is not a valid name here"
            self.note(where, "name", f"{wanted!r} {why}, so it is {name!r}")
        self._names.add(name)
        self._tables.append(table := Table(f"{section}.{_key(name)}"))
        return name, table

    def note(self, where: str, what: str, advice: str) -> None:
        """Says that `what`, in that section or line, is not carried over as it was."""
        self._notes[where, advice][what] = None

    @property
    def notes(self) -> list[str]:
        """One for each piece of advice, with all the places that it is for."""
        places = defaultdict(list)
        for (where, advice), things in self._notes.items():
            places[", ".join(things), advice].append(where)
        return [
            one_line(f"{' '.join([*filter(None, where), what]).strip()}: {advice}")
            for (what, advice), where in places.items()
        ]

    def text(self) -> str:
        blocks = ["\n".join(table.lines()) for table in self._tables]
        comments = [
            textwrap.fill(
                note,
                _WIDTH,
                initial_indent="# - ",
                subsequent_indent="#   ",
                break_long_words=False,
                break_on_hyphens=False,
            )
            for note in self.notes
        ]
        if comments:
            blocks.append("\n".join(["# Not carried over, or different here:", *comments]))
        return "\n\n".join(filter(None, blocks)) + "\n"


def one_line(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _quoted(name)


def _toml(value: Value) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return _quoted(_with_variables(value)) if isinstance(value, str) else json.dumps(value)


def _with_variables(value: str) -> str:
    *parts, last = value.split(MARK)
    written = ""
    for text, name in itertools.batched(parts, 2, strict=True):
        # `$` and then `${NAME}` would read as an escaped `${`, so such dollars are a default.
        dollars = text[len(plain := text.rstrip("$")) :]
        written += escape(plain) + (dollars and f"${{_DOLLAR:-{dollars}}}") + f"${{{name}}}"
    return written + escape(last)


def _quoted(text: str) -> str:
    if ('"' in text or "\\" in text) and "'" not in text and text.isprintable():
        return f"'{text}'"
    # JSON's escapes are TOML's too. It leaves out these controls, which a terminal would obey.
    written = json.dumps(text, ensure_ascii=False)
    return re.sub(r"[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", written)
