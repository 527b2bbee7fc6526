"""Builds the TOML that `import` prints, with notes on what could not be carried over.

A reference to a variable that the node is to expand when it starts must survive being split into
words, and must not be confused with a literal `${`. So until the TOML is written, the reference is
held as the variable's name between two NUL characters (`MARK`), which no input can contain.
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


class ConversionError(Exception):
    """The input can't be converted. The message says where, and what to do."""


def variable(name: str) -> str:
    """Returns a marked reference to a variable. `name` may end with `:-default`."""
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
        """Adds a table, named `wanted` if that is valid and free. Returns the name and table."""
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
        """Notes that `what`, in the section or line `where`, was changed or left out."""
        self._notes[where, advice][what] = None

    @property
    def notes(self) -> list[str]:
        """The notes as text: one for each piece of advice, with all the places it applies to."""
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
        # A `$` before `${NAME}` would read as an escaped `${`. So write such dollars as the default
        # value of a variable that is never set.
        dollars = text[len(plain := text.rstrip("$")) :]
        written += escape(plain) + (dollars and f"${{_DOLLAR:-{dollars}}}") + f"${{{name}}}"
    return written + escape(last)


def _quoted(text: str) -> str:
    if ('"' in text or "\\" in text) and "'" not in text and text.isprintable():
        return f"'{text}'"
    # JSON's escapes are valid in TOML. JSON does not escape these control characters, which a
    # terminal would act on.
    written = json.dumps(text, ensure_ascii=False)
    return re.sub(r"[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", written)
