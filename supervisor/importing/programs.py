"""Converts one [program:x] section."""

import posixpath
import re
import shlex
from typing import NamedTuple

from ..config import parsers
from ..config.spelling import odd_space
from .draft import MARK, Draft, Table, Value
from .ini import UNCLOSED_QUOTE, Section

_MOST_PROCESSES = 10_000
_STOP_TIMEOUT = 10  # seconds; the default both here and in supervisord


class _Launch(NamedTuple):
    """What may differ between the processes of one section."""

    command: str
    directory: str
    env: dict[str, str]


def convert(section: Section, name: str, group: str, defaults: Table, draft: Draft) -> list[str]:
    """Adds the section's tables to the draft, and returns their names.

    Replicas of a program are identical here, so processes that differ each get their own table.
    """
    section.names = {**section.names, "program_name": section.name, "group_name": group}
    first = section.number("numprocs_start", 0)
    launch, keys = _launch(section, first, 1), _other_keys(section, defaults)
    if launch == _launch(section, first + 1, 2):
        launches = {name: launch}
        count = section.variable_text("numprocs") or section.number("numprocs", 1, _MOST_PROCESSES)
    else:
        total, count = section.number("numprocs", 1, _MOST_PROCESSES), 1
        launches = {
            f"{name}-{number}" if total > 1 else name: _launch(section, number, total)
            for number in range(first, first + total)
        }
        if total != 1:
            section.note("numprocs", f"its processes differ, so it is {total} separate programs")
    if section.keys.get("process_name", "%(program_name)s") != "%(program_name)s":
        section.note("process_name", "a program has its table's name, and replicas are numbered")
    section.unread.pop("process_name", None)
    names = []
    for wanted, one in launches.items():
        given, table = draft.add("program", wanted, section.label)
        table.keys["command"], table.env = _command(section, one.command), one.env
        if directory := _directory(section, one.directory, defaults):
            table.keys["directory"] = directory
        table.keys |= ({} if count == 1 else {"processes": count}) | keys
        names.append(given)
    return names


def umask(section: Section, default: str = "") -> str:
    if text := section.variable_text("umask"):
        return text
    try:
        return f"{parsers.umask(section.text('umask', default)):03o}"
    except ValueError:
        raise section.error("umask", "it is not an octal mask, like 022") from None


def _launch(section: Section, number: int, total: int) -> _Launch:
    names: dict[str, str | int] = {"process_num": number, "numprocs": total}
    env = section.environment(section.text("environment", names=names))
    names |= {f"ENV_{name}": value for name, value in env.items()}
    command = section.text("command", names=names)
    if "SUPERVISOR_PROCESS_NAME" in command:
        own_name = section.text("process_name", "%(program_name)s", names)
        env.setdefault("SUPERVISOR_PROCESS_NAME", own_name)
    if "SUPERVISOR_GROUP_NAME" in command:
        env.setdefault("SUPERVISOR_GROUP_NAME", str(section.names["group_name"]))
    return _Launch(command, section.text("directory", names=names), env)


def _command(section: Section, command: str) -> str | list[str]:
    try:
        words = shlex.split(command)
    except ValueError:
        problem = "it ends with a backslash" if command.endswith("\\") else UNCLOSED_QUOTE
        raise section.error("command", problem) from None
    if not words or not words[0]:
        raise section.error("command", "it is missing or empty")
    if odd := odd_space(command):
        section.note("command", odd)
    if "\\\n" not in command:
        return command
    # A string here would join the lines, as a shell does. supervisord keeps the line feed.
    if any(word.startswith("\n") or word.endswith("\n") for word in words):
        section.note("command", "as under supervisord, a \\ puts its line feed in an argument")
    if MARK in command:
        section.note("command", "it is a list, so a variable's value is not split into words")
    return words


def _directory(section: Section, directory: str, defaults: Table) -> str:
    base = str(defaults.keys.get("directory", ""))
    if base and not directory.startswith(MARK):
        directory = posixpath.join(base, directory) if directory else base
    if not directory.startswith(("/", "~", MARK)):
        section.note("directory", "it is relative to the TOML's folder, not the current one")
    return directory


def _other_keys(section: Section, defaults: Table) -> dict[str, Value]:
    keys: dict[str, Value] = {}
    if user := section.text("user") or defaults.keys.get("user"):
        keys["user"] = user
        section.note("user", "here it also sets HOME, USER and LOGNAME")
    if "umask" in section.keys:
        keys["umask"] = umask(section)
    if (
        autostart := section.variable_text("autostart") or section.flag("autostart", True)
    ) is not True:
        keys["autostart"] = autostart
    if (codes := _exit_codes(section)) != [0]:
        keys["ok_exit_codes"] = codes
    if section.keys.get("redirect_stderr", "").lower() == "true":
        section.unread.pop("redirect_stderr", None)
    return keys | _restart_keys(section) | _stop_keys(section)


def _exit_codes(section: Section) -> list[int]:
    codes = text.split(",") if (text := section.resolved_text("exitcodes", "0")) else []
    if not all(re.fullmatch(r" *[0-9]{1,3} *", code) and int(code) < 256 for code in codes):
        raise section.error("exitcodes", f"{text!r} is not a list of statuses, like 0,2")
    return list(map(int, codes))


def _restart_keys(section: Section) -> dict[str, Value]:
    """Converts the keys about restarts.

    supervisord counts only the exits within `startsecs`, so becoming ready must reset the count.
    """
    keys: dict[str, Value] = {}
    if seconds := section.number("startsecs", 1):
        keys["ready.after"] = f"{seconds}s"
    if section.resolved_text("autorestart", "unexpected").lower() != "unexpected":
        keys["restart.when"] = "always" if section.flag("autorestart", True) else "never"
    retries = section.number("startretries", 3)
    if keys.get("restart.when") == "never":
        if seconds and retries:
            section.note("autorestart", "with false, a start that fails is not tried again either")
    elif not seconds:
        keys["restart.max_restarts"] = "unlimited"
    else:
        keys |= {"restart.max_restarts": max(retries, 1), "restart.backoff.reset_after": 0}
        if not retries:
            section.note("startretries", "0 became 1, since 0 would never restart after a crash")
    return keys


def _stop_keys(section: Section) -> dict[str, Value]:
    keys: dict[str, Value] = {}
    try:
        signal = section.variable_text("stopsignal") or parsers.stop_signal(
            section.text("stopsignal", "TERM")
        ).name.removeprefix("SIG")
    except ValueError as error:
        raise section.error("stopsignal", str(error)) from None
    if signal != "TERM":
        keys["stop.signal"] = signal
    seconds = section.variable_text("stopwaitsecs") or section.number("stopwaitsecs", _STOP_TIMEOUT)
    if seconds != _STOP_TIMEOUT:
        keys["stop.timeout"] = f"{seconds}s"
    if as_group := section.variable_text("stopasgroup") or section.flag("stopasgroup", False):
        keys["stop.group"] = as_group
    if section.variable_text("killasgroup") or not section.flag("killasgroup", True):
        section.note("killasgroup", "all that a program has started always ends with it")
    return keys
