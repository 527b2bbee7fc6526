"""Reads the text of the configuration, and finds the files that it includes."""

import glob
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..core.errors import ConfigError
from .problems import DEEPEST, BadKey, abridge
from .variables import expand

_LARGEST_FILE = 2**24
_LONG_KEY = re.compile(rf"((?:\.[\w-]++){{{DEEPEST + 1}}})(?:\.[\w-]++)+")


def read_text(path: Path, if_missing: str) -> str:
    """Reads a UTF-8 file, dropping any byte order mark and normalising line endings.

    `if_missing` is the advice to give if the file can't be opened.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}; {if_missing}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8; save it as UTF-8") from None
    if len(text) > _LARGEST_FILE:
        raise ConfigError(f"{path}: it is past the limit of {_LARGEST_FILE:,} characters")
    if "\0" in text:
        raise ConfigError(f"{path}: it holds a NUL character; save it as plain text in UTF-8")
    return text


def matching(directory: Path, pattern: str) -> list[Path]:
    """Returns the matching files, sorted. As in a shell, `*` skips hidden files."""
    names = glob.glob(os.path.expanduser(pattern), root_dir=directory)  # noqa: PTH111, PTH207
    return [directory / name for name in sorted(names)]


def included_by(path: Path, patterns: Iterable[str]) -> list[Path]:
    """Returns the files that the patterns match, each once, and never `path` itself.

    A pattern without a wildcard must match a file.
    """
    found = {os.path.realpath(path): path}
    for pattern in patterns:
        files = matching(path.parent, pattern)
        if not files and glob.escape(pattern) == pattern:
            raise BadKey("include", f"there is no file {path.parent / pattern}")
        for file in files:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())[1:]


def parse(path: Path, if_missing: str = "name the file with -c FILE") -> dict[str, Any]:
    text = read_text(path, if_missing)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{path}: {_nesting_problem(text)}") from None
    except ValueError as error:
        problem = f"it is not valid TOML: {abridge(str(error))}{_syntax_hint(text, str(error))}"
        raise ConfigError(f"{path}: {problem}") from None


def _nesting_problem(text: str) -> str:
    """Describes a file that is nested too deeply, naming the key if possible.

    tomllib refuses a key of 1,000 parts without naming it. So long keys are truncated, the text is
    parsed again, and `expand` reports the key.
    """
    try:
        for key, value in tomllib.loads(_LONG_KEY.sub(r"\1", text)).items():
            expand(value, key, os.environ)
    except BadKey as error:
        return str(error)
    except RecursionError, ValueError:
        pass
    return f"its values are nested past {DEEPEST} levels; flatten them"


def _syntax_hint(text: str, error: str) -> str:
    """Suggests a fix for the bad line. It quotes no value, as that may be a password."""
    if not (found := re.search(r"at line (\d+)", error)):
        return ""
    line = text.split("\n")[int(found[1]) - 1].strip(" \t")
    if re.match(r"\[\w+:|;", line):
        return ": that is supervisord's syntax; `supervisord-lite import FILE` converts it"
    key = re.match(r"([\w.-]++)\s*+=", line)
    what = repr(abridge(key[1])) if key else "that line"
    if odd := next((char for char in line if not char.isascii()), None):
        return f": check {what}, which holds a {unicodedata.name(odd, ascii(odd)).lower()}"
    if re.search(r"=\s*(True|False)\s*($|[,}#])", line):
        return f": check {what}; true and false are in lower case"
    if "=" in line:
        return f': check {what}; text, durations and sizes need quotes, like "5s"'
    return ""
