"""Reads env files, and decides which environment variables a service may have."""

import io
import os
import pwd
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
lazy from urllib.parse import unquote

lazy import dotenv.parser

from ..core.errors import ConfigError
from .files import read_text
from .problems import BadKey
from .schema import Config, Program, Service, resolve
from .variables import expand

_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_IN_SINGLE_QUOTES = re.compile(r"[^=]*=\s*'")
_IN_DOUBLE_QUOTES = re.compile(r'[^=]*=\s*"')
_PASSWORD = re.compile(r"://[^:@/]*:([^@/]+)@|[?&]password=([^&]+)")  # in a URL
_CHANGE_USER = {"su", "runuser", "sudo", "doas", "setpriv", "gosu", "su-exec", "chpst", "setuidgid"}


def read_env_files(
    directory: Path, files: Iterable[str], key: str, variables: Mapping[str, str]
) -> dict[str, str]:
    """Returns the variables that the files set. A later line overrides an earlier one.

    A `${NAME}` in a value may refer to an earlier line, or to any of `variables`.
    """
    found: dict[str, str] = {}
    known = dict(variables)
    for file in files:
        path = resolve(directory, file)
        try:
            text = read_text(path, "create it, or remove it from env_file")
            for line in dotenv.parser.parse_stream(io.StringIO(text)):
                if line.error or line.key is not None:
                    name, value = _assignment(path, line, known)
                    found[name] = known[name] = value
        except (ConfigError, BadKey) as error:
            raise BadKey(key, str(error)) from None
    return found


def _assignment(
    path: Path, line: dotenv.parser.Binding, variables: Mapping[str, str]
) -> tuple[str, str]:
    """Returns one line's name and value. Errors never quote the line: it may hold a password."""
    text, number = line.original
    # The text includes any empty lines before the assignment.
    number += text.removesuffix(text.lstrip()).count("\n")
    where = f"{path}, line {number}"
    if line.key is None or line.value is None or not _NAME.fullmatch(line.key):
        raise BadKey(where, 'write NAME=value or NAME="value", and # before a comment')
    if _IN_SINGLE_QUOTES.match(text):
        return line.key, line.value
    parts = _between_escaped_dollars(text) if _IN_DOUBLE_QUOTES.match(text) else [line.value]
    return line.key, "$".join(expand(part, where, variables) for part in parts)


def _between_escaped_dollars(assignment: str) -> list[str]:
    r"""Splits a double-quoted value at each "\$".

    A shell and foreman read that as a literal dollar, but python-dotenv would keep the backslash.
    """
    marked = re.sub(r"\\.", lambda found: "\0" if found[0] == r"\$" else found[0], assignment)
    return (next(dotenv.parser.parse_stream(io.StringIO(marked))).value or "").split("\0")


def find_user(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except KeyError, OverflowError, ValueError:
        raise OSError(f"there is no user {user!r}") from None


def allowed_for(service: Service, env: Mapping[str, str], config: Config) -> dict[str, str]:
    """Returns `env`, less the tokens and store credentials if the service is another user's."""
    if not (isinstance(service, Program) and _changes_user(service)):
        return dict(env)
    tokens = (token.value for token in config.tokens.values())
    store = config.settings.store or config.moved_to
    passwords = [found[1] or found[2] for found in _PASSWORD.finditer(store or "")]
    values = config.settings.token, store, *tokens, *passwords, *map(unquote, passwords)
    names = config.secret_variables | ({"PGPASSWORD"} if store else set())
    return {name: value for name, value in env.items() if name not in names and value not in values}


def withheld_since(before: Config, after: Config) -> dict[str, list[str]]:
    """Returns the variables that each program gets under `before` but not under `after`.

    This assumes that the node has the same environment as this process.
    """

    def given(program: Program, config: Config) -> set[str]:
        return {*allowed_for(program, os.environ, config), *program.env}

    return {
        name: sorted(lost)
        for name, program in after.programs.items()
        if name in before.programs
        and (lost := given(before.programs[name], before) - given(program, after))
    }


def _changes_user(program: Program) -> bool:
    words = (Path(word).name for part in program.command for word in part.split())
    if not _CHANGE_USER.isdisjoint(words):
        return True
    try:
        return program.user is not None and find_user(program.user).pw_uid != os.geteuid()
    except OSError:
        return True  # the user does not exist now, but may by the time of the launch
