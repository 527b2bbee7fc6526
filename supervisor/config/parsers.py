"""Parsers for the values that have a syntax of their own. Each error says what to write."""

import re
import shlex
import signal
from typing import NamedTuple
lazy import ipaddress
lazy from urllib.parse import urlsplit

from ..core.rights import RIGHTS


class Listen(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def listen(value: object) -> Listen | None:
    if value == "off":
        return None
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", str(value).strip())
    if not found or int(found[3]) > 65535:
        raise ValueError(f'{value!r} is not an address; write like "127.0.0.1:9911", or "off"')
    return Listen(found[1] or found[2], int(found[3]))


def store(value: object) -> str:
    if not str(value).startswith(("postgresql://", "postgres://")):
        raise ValueError('it must begin with "postgresql://"; leave it out for SQLite')
    return str(value)


def token(value: object) -> str | bool:
    """A variable gives text, so the text "false" counts too."""
    return False if value is False or value == "false" else secret(value, ", or false")


def secret(value: object, or_else: str = "") -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[!-~]+", value)):
        raise ValueError(f"write a string of ASCII characters with no spaces{or_else}")
    if value.lower() in ("true", "false"):
        raise ValueError(f"{value!r} would be the token itself; write a secret string{or_else}")
    if re.fullmatch(r"\$[A-Z_][A-Z0-9_]*", value):
        raise ValueError('a variable needs braces, or it is taken literally; write like "${TOKEN}"')
    return value


def rights(value: object) -> frozenset[str]:
    given = frozenset(_strings(value))
    if not given or given.difference(RIGHTS):
        raise ValueError(f"write a list of one or more of {', '.join(map(repr, RIGHTS))}")
    return given


def origins(value: object) -> tuple[str, ...]:
    found = tuple(item.lower().removesuffix("/") for item in _strings(value))
    for item in found:
        if item != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*]+", item):
            raise ValueError(f'{item!r} is not an origin; write like "https://example.com"')
    return found


def handler(value: object) -> str:
    module, _, name = str(value).strip().partition(":")
    if module.endswith(".py") or not all(map(str.isidentifier, f"{module}.{name}".split("."))):
        raise ValueError(f'{value!r} is not "module:name"; for reply() in chat.py, "chat:reply"')
    return f"{module}:{name}"


def modules(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError('write a list of modules, like ["langgraph", "numpy"]')
    for name in (names := [item.strip() for item in value]):
        if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
            raise ValueError(f'{name!r} is not a module; write it as after `import`, like "a_b.c"')
    return tuple(dict.fromkeys(names))


def command(value: object) -> tuple[str, ...]:
    try:
        words = shlex.split(value.replace("\\\n", "")) if isinstance(value, str) else None
    except ValueError as error:
        raise ValueError(f"it can't be split into words: {str(error).lower()}") from None
    words = _strings(value) if words is None else words
    if not words or not words[0]:
        raise ValueError("it is empty; name the program to run")
    return tuple(words)


def environment(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError('write a table, like { NAME = "value" }')
    for name, item in value.items():
        if not name or "=" in name or "\0" in name:
            raise ValueError(f'{name!r} is not a variable; write like NAME = "value"')
        if not isinstance(item, str | int):  # refuse floats, since 3.10 would become "3.1"
            raise ValueError(f'{name} needs a string; put it in quotes, like {name} = "value"')
    return {
        name: str(item).lower() if isinstance(item, bool) else str(item)
        for name, item in value.items()
    }


def paths(value: object) -> tuple[str, ...]:
    found = [value] if isinstance(value, str) else value
    if not isinstance(found, list) or not all(isinstance(item, str) and item for item in found):
        raise ValueError("write a path in quotes, or a list of them")
    return tuple(found)


def umask(value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"(0o?)?[0-7]{1,3}", value.strip()):
        return int(value, 8)
    # TOML's 0o027 arrives as the int 23, but a decimal 27 would mean 0o033. So an int is accepted
    # only if its octal digits are the usual 0, 2 and 7.
    if type(value) is int and re.fullmatch(r"[027]{1,3}", f"{value:o}"):
        return value
    raise ValueError('write up to three octal digits in quotes, like "027"')


def user(value: object) -> str:
    if type(value) not in (str, int) or value == "":
        raise ValueError('write a name or a number, like "www-data" or 33')
    return str(value)


def stop_signal(value: object) -> signal.Signals:
    try:
        if str(value).isdecimal():
            return signal.Signals(int(str(value)))
        return signal.Signals["SIG" + str(value).upper().removeprefix("SIG")]
    except KeyError, ValueError:
        raise ValueError(f'{value!r} is not a signal; write like "TERM", "INT" or "QUIT"') from None


def url(value: object) -> str:
    parts = urlsplit(str(value))
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError('write a URL like "http://127.0.0.1:8000/health"')
    return str(value)


def pattern(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError('write a regular expression in quotes, like "listening on"')
    try:
        return re.compile(value).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None


def _strings(value: object) -> list[str]:
    if not isinstance(value, list) or not all(type(item) in (str, int) for item in value):
        raise ValueError("it must be a list of strings")
    return [str(item) for item in value]
