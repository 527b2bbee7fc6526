"""Converts a Procfile, whose lines each have a name and a shell command, as in Heroku."""

import os
import re
from pathlib import Path

from ..config.spelling import odd_space
from .draft import ConversionError, Draft, Table, variable

_ENTRY = re.compile(r"([\w.-]+)\s*:\s*(\S.*)")
_PLAIN_WORDS = re.compile(r"[\w./-]+( +[\w@%+=:,./-]+)*", re.ASCII)
_BUILT_IN = re.compile(r"(exec|cd|eval|command|exit|ulimit|umask|export|\.)( |$)")
_NEEDS_BASH = re.compile(r"(^|[;&|(]\s*)source\s|\[\[\s|<\(|&>")
_FIRST_PORT, _PORT_STEP = 5000, 100  # as under foreman


def convert(path: Path, text: str, draft: Draft) -> None:
    commands = _commands(path, text, draft)
    folder = path.absolute().parent
    # The TOML is most likely saved in the current folder.
    elsewhere = "" if os.path.realpath(folder) == os.path.realpath(".") else f"{folder}/"
    if (folder / ".env").is_file():
        draft.shared.keys["env_file"] = f"{elsewhere}.env"
    ports = 0
    for name, command in commands.items():
        _, table = draft.add("program", name, name)
        _set_command(table, command)
        if odd := odd_space(command):
            draft.note("", name, odd)
        if elsewhere:
            table.keys["directory"] = str(folder)
        if name == "release":
            table.keys |= {"ready": "exit", "restart.when": "never"}
            draft.note(
                "", name, "it runs at each start of the supervisor, and the rest wait for it"
            )
        else:
            table.keys["restart.when"] = "always"
            if "release" in commands:
                table.keys["depends_on"] = ["release"]
        if name == "web":
            table.env["PORT"] = variable(f"PORT:-{_FIRST_PORT}")
        elif re.search(r"\$\{?PORT\b", command):
            ports += 1
            table.env["PORT"] = str(_FIRST_PORT + ports * _PORT_STEP)
    advice = "it is set only for web, and for commands that use it; replicas would share it"
    draft.note("", "PORT", advice)


def _commands(path: Path, text: str, draft: Draft) -> dict[str, str]:
    commands: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if line.endswith("\\"):
            problem = "a Procfile's command can't span lines; join them"
            raise ConversionError(f"line {number}: {problem}")
        if entry := _ENTRY.fullmatch(line):
            if entry[1] in commands:
                draft.note(f"line {number}", entry[1], "it replaces an earlier line of that name")
            commands[entry[1]] = entry[2]
        elif "procfile" in path.name.lower():
            draft.note(f"line {number}", repr(line), "it is not NAME: COMMAND, and is left out")
        else:
            problem = "it is not a Procfile's NAME: COMMAND, and the file has no [program:NAME]"
            raise ConversionError(f"line {number}: {problem}")
    if not commands:
        raise ConversionError("it has nothing to run: no [program:NAME], and no NAME: COMMAND")
    return commands


def _set_command(table: Table, command: str) -> None:
    if _PLAIN_WORDS.fullmatch(command) and not _BUILT_IN.match(command):
        table.keys["command"] = command
    else:
        table.keys["command"] = ["bash" if _NEEDS_BASH.search(command) else "sh", "-c", command]
        table.keys["stop.group"] = True  # the shell would not pass the signal on
