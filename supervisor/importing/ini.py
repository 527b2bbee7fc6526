"""Reads supervisord's files as supervisord does: its includes, `%(name)s` and `environment`.

supervisord's quirks are reproduced, since the programs have been running with them. A `Section`
remembers which keys were read, so that all the others can be listed as not carried over.
"""

import configparser
import os
import platform
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from ..config.files import matching, read_text
from ..config.problems import abridge
from .draft import MARK, ConversionError, Draft, variable

UNCLOSED_QUOTE = "a quote is not closed; a ; or # after a space starts a comment, even in quotes"

_EXPANSION = re.compile(r"%(?:%|\(([^()]*)\)([-#0 +]*\d{0,3}(?:\.\d{1,3})?[sdiuoxXf]))?")
_VARIABLE = re.compile(r"ENV_([A-Za-z_]\w*)", re.ASCII)
_MARKED = re.compile(f"{MARK}(\\w+){MARK}")
_BOOLEANS = configparser.RawConfigParser.BOOLEAN_STATES

type Names = Mapping[str, str | int]  # what `%(name)s` can stand for


class Section:
    def __init__(self, title: str, keys: Mapping[str, str], here: Path, draft: Draft) -> None:
        self.label = f"[{title}]"
        self.kind, _, name = title.partition(":")
        self.name = name.strip()
        self.keys = dict(keys)
        self.unread = dict.fromkeys(keys)
        self.names: Names = {"here": str(here), "host_node_name": platform.node()}
        self.shared_env: Mapping[str, str] = {}  # the `environment` of the [supervisord] section
        self._draft = draft

    def error(self, key: str, problem: str) -> ConversionError:
        return ConversionError(f"{abridge(self.label)} {key}: {abridge(problem)}")

    def note(self, key: str, advice: str) -> None:
        self.unread.pop(key, None)
        self._draft.note(self.label, key, advice)

    def text(self, key: str, default: str = "", names: Names = frozendict()) -> str:
        """Returns the key's expanded value.

        A `%(ENV_X)s` stays a variable, for the node to read.
        """
        self.unread.pop(key, None)
        return self.expand(key, self.keys.get(key, default), names)

    def resolved_text(self, key: str, default: str = "") -> str:
        """Like `text`, but substitutes variables now, for a key that can't have one in the TOML."""
        return self._resolve_variables(key, self.text(key, default))

    def number(self, key: str, default: int, most: int = 10**9, least: int = 0) -> int:
        text = self.resolved_text(key, str(default))
        if not re.fullmatch(r"[-+]?[0-9]{1,18}", text) or not least <= int(text) <= most:
            raise self.error(key, f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    def flag(self, key: str, default: bool) -> bool:
        if (text := self.resolved_text(key, str(default))).lower() not in _BOOLEANS:
            raise self.error(key, f"{text!r} is not true or false")
        return _BOOLEANS[text.lower()]

    def variable_text(self, key: str) -> str | None:
        """Returns the key's value if it has a variable for the node to expand, or else None."""
        return text if key in self.keys and MARK in (text := self.text(key)) else None

    def expand(self, key: str, text: str, names: Names = frozendict()) -> str:
        known = {**self.names, **names}

        def substitute(found: re.Match[str]) -> str:
            name, form = found.groups()
            if found[0] == "%%":
                return "%"
            if name is None:
                raise self.error(key, "a % must begin a name like %(here)s; write %% for a %")
            if name == "host_node_name":
                self.note(key, "%(host_node_name)s is written out, as this machine's name")
            if name in known:
                value = known[name]
            elif in_environment := _VARIABLE.fullmatch(name):
                value = variable(in_environment[1])
            else:
                raise self.error(key, f"{found[0]} can't be expanded here")
            if form != "s" and isinstance(value, str):
                value = self._resolve_variables(key, value)
            try:
                return f"%{form}" % value
            except TypeError, ValueError:
                raise self.error(key, f"{found[0]} is not a valid format; end it with s") from None

        return _EXPANSION.sub(substitute, text)

    def environment(self, text: str) -> dict[str, str]:
        """Parses the expanded value of the `environment` key, such as `A=1,B="x,y"`."""
        words = self._words(text)
        if any(MARK in word for place, word in enumerate(words) if place % 4 != 2):
            # A variable stands for whole NAME=value pairs, so its value is needed now.
            words = self._words(self._resolve_variables("environment", text))
        found = {}
        for start in range(0, len(words), 4):
            match words[start : start + 4]:
                case [name, "=", value, *separator] if "=" not in name:
                    found[name] = value.strip("'\"")
                    if separator not in ([], [","]):
                        lost = f"as under supervisord, {name} ends before {separator[0]!r}"
                        self.note("environment", f"{lost}; quote the value if that belongs to it")
                case _:
                    after = f"after {next(reversed(found))}, " if found else ""
                    raise self.error("environment", f'{after}it is not like A="1",B="2"')
        return found

    def _words(self, text: str) -> list[str]:
        try:
            words = _split(text)
        except ValueError:
            raise self.error("environment", UNCLOSED_QUOTE) from None
        if text.count("#") > sum(word.count("#") for word in words):
            self.note("environment", "as under supervisord, a # outside quotes ends its line")
        return words

    def _resolve_variables(self, key: str, text: str) -> str:
        def from_ours(found: re.Match[str]) -> str:
            if (name := found[1]) not in os.environ:
                raise self.error(key, f"it needs the value of {name}; set that, and import again")
            self.note(key, f"%(ENV_{name})s can't stay a variable, so its value now is written out")
            return os.environ[name]

        text = _MARKED.sub(lambda found: self.shared_env.get(found[1], found[0]), text)
        return _MARKED.sub(from_ours, text)


def read(path: Path, text: str, draft: Draft) -> list[Section]:
    """Returns the sections of the file and of those that it includes.

    Later files add to the sections of earlier ones, and a repeated key has its last value.
    """
    here, merged = Path(os.path.abspath(path.parent)), _parser()  # noqa: PTH100 (links stay)
    _merge(merged, _parse(path, text), here)
    if merged.has_section("include"):
        include = Section("include", merged["include"], here, draft)
        for file in _included(include, here):
            more = _parse(file, read_text(file, "fix it, or remove it from [include]"))
            if more.remove_section("include"):
                draft.note("[include]", f"in {file}", "supervisord ignores one in an included file")
            _merge(merged, more, file.parent)
        merged.remove_option("include", "files")
    sections = [Section(title, merged[title], here, draft) for title in merged.sections()]
    for section in sections:
        for key in merged.defaults() if section.kind != "program" else ():
            # A [DEFAULT] key is meant for the programs, and is reported with them.
            section.unread.pop(key)
    return sections


def _included(include: Section, here: Path) -> list[Path]:
    files = []
    for pattern in include.resolved_text("files").split():
        if not (found := [file for file in matching(here, pattern) if file.is_file()]):
            include.note("files", f"nothing matches {pattern}, so no program is taken from there")
        files += [Path(os.path.abspath(file)) for file in found]  # noqa: PTH100
    return files


def _parser(defaults: str = "DEFAULT") -> configparser.RawConfigParser:
    return configparser.RawConfigParser(
        inline_comment_prefixes=(";", "#"), strict=False, default_section=defaults
    )


def _parse(path: Path, text: str) -> configparser.RawConfigParser:
    parser = _parser(defaults="")  # [DEFAULT] applies once all files are merged
    try:
        parser.read_string(text)
    except configparser.MissingSectionHeaderError as error:
        raise ConversionError(
            f"line {error.lineno} of {path.name} comes before any [section]"
        ) from None
    except configparser.ParsingError as error:
        number, line = error.errors[0][0], text.split("\n")[error.errors[0][0] - 1]
        fix = "write KEY=VALUE, and indent a line that continues a value"
        if "{%" in line or "{{" in line:
            fix = "this is a template; import the file that is made from it"
        raise ConversionError(f"line {number} of {path.name} can't be read: {fix}") from None
    return parser


def _merge(
    merged: configparser.RawConfigParser, one: configparser.RawConfigParser, here: Path
) -> None:
    """Adds one file's sections to `merged`, replacing `%(here)s` with that file's folder."""

    def located(found: re.Match[str]) -> str:
        return str(here).replace("%", "%%") if found[0] == "%(here)s" else found[0]

    merged.read_dict(
        {
            title: {key: _EXPANSION.sub(located, value) for key, value in one[title].items()}
            for title in one.sections()
        }
    )


def _split(text: str) -> list[str]:
    lexer = shlex.shlex(text)
    lexer.wordchars += f"/.+-():{MARK}"
    return list(lexer)
