"""Finds likely mistakes in a configuration's services. Both `check` and `run` warn of them.

They are not errors: a dependency may create a missing file before the program starts, and an
argument that looks like shell syntax may be meant literally.
"""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..config import Config, Program
from ..config.environments import find_user
from ..config.spelling import odd_space

_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)\b")
_SHELL_SYNTAX = re.compile(r"&&?$|\|\|?$|;$|<$|[0-9&]?>|\$\(|`|~/")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SCRIPT_FOLLOWS = re.compile(r"-[a-z]*c|--command")
_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "su", "runuser", "flock"}


def warnings_about(config: Config) -> Iterator[str]:
    for name, program in config.programs.items():
        for warning in itertools.chain(_missing(config, program), _meant_for_a_shell(program)):
            yield f"program.{name}.{warning}"
        if odd := odd_space("".join(program.command)):
            yield f"program.{name}.command: {odd}"
    for section, services in (("program", config.programs), ("worker", config.workers)):
        for name, service in services.items():
            for variable, value in service.env.items():
                if (found := _VARIABLE.search(value)) and found[1] in os.environ:
                    yield f"{section}.{name}.env.{variable}: {_needs_braces(found)}"


def _missing(config: Config, program: Program) -> Iterator[str]:
    directory, executable = config.resolve(program.directory), program.command[0]
    if not os.path.isdir(directory):  # noqa: PTH112 (Path raises for a name that is too long)
        yield f"directory: there is no folder {directory}"
    # Resolve relative paths from the program's directory, as the launch does.
    folders = (directory / folder for folder in os.get_exec_path(os.environ | program.env))
    path = str(directory / executable) if "/" in executable else executable
    if _ASSIGNMENT.match(executable):
        yield f"command: there is no shell, so {executable!r} sets nothing; move it to `env`"
    elif not (found := next(filter(_can_run, (folder / path for folder in folders)), None)):
        is_there = "/" in path and os.path.exists(path)  # noqa: PTH110
        yield (
            f"command: {path!r} is not executable" if is_there else f"command: can't find {path!r}"
        )
    elif interpreter := _missing_interpreter(found, directory):
        yield f"command: can't find {interpreter!r}, which the first line of {path!r} names"
    try:
        if program.user and os.geteuid() not in (0, find_user(program.user).pw_uid):
            yield f"user: only root can run a program as {program.user}"
    except OSError as error:
        yield f"user: {error}"


def _can_run(file: Path) -> bool:
    """Whether the file is executable.

    Importing `shutil.which` would load four compression modules.
    """
    return os.path.isfile(file) and os.access(file, os.X_OK)  # noqa: PTH113


def _missing_interpreter(script: Path, directory: Path) -> str | None:
    try:
        with script.open("rb") as file:
            found = re.match(rb"#![ \t]*([^ \t\n\0]+)", file.read(256))
    except OSError:
        return None
    interpreter = os.fsdecode(found[1]) if found else None
    return interpreter if interpreter and not (directory / interpreter).exists() else None


def _meant_for_a_shell(program: Program) -> Iterator[str]:
    has_shell = False
    for word in program.command:
        has_shell |= Path(word).name in _SHELLS
        if has_shell and _SCRIPT_FOLLOWS.fullmatch(word):
            return
        if found := _VARIABLE.search(word):
            yield f"command: there is no shell, so {_needs_braces(found)}, or use sh -c '...'"
        elif _SHELL_SYNTAX.match(word):
            yield f"command: there is no shell, so {word!r} is an argument; write sh -c '...'"
            return


def _needs_braces(found: re.Match[str]) -> str:
    return f"{found[0]} is passed on as it is; write ${{{found[1]}}}"
