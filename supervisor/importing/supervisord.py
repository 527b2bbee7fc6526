"""Turns supervisord's sections into tables, and notes each key that it has not used."""

import re
from pathlib import Path
from typing import NamedTuple

from . import advice, ini, programs
from .draft import ConversionError, Draft, Table
from .ini import Section

_USUAL_PRIORITY = 999
_CONVERTED = ("program", "group", "supervisord", "include")
_INDENTED_KEY = re.compile(r"\n([a-z_]+) *=")
_DIFFERENCES = (
    "no SUPERVISOR_* variable is set unless a command names it; programs get "
    "SUPERVISORD_LITE_NAME, SUPERVISORD_LITE_INDEX, PWD and PYTHONUNBUFFERED=1"
)


class _Group(NamedTuple):
    """A group as supervisord sees it: a program in no [group:x] is a group of its own."""

    section: Section
    members: list[Section]


def convert(path: Path, text: str, draft: Draft) -> None:
    sections = ini.read(path, text, draft)
    main = next((section for section in sections if section.label == "[supervisord]"), None)
    defaults = _convert_main(main, draft) if main else Table()
    for section in sections:
        section.shared_env = draft.shared.env
    groups = _groups(sections)
    if not any(group.members for group in groups):
        reasons = "".join(f"; {note}" for note in draft.notes if note.startswith("[include]"))
        raise ConversionError(f"it has no [program:NAME] section{reasons}")
    _convert_groups(groups, defaults, draft)
    for section in sections:
        _note_the_rest(section, draft)
    draft.note("", "variables", _DIFFERENCES)


def _convert_main(main: Section, draft: Draft) -> Table:
    """Converts [supervisord] to shared keys, and returns the program defaults that have none."""
    defaults = Table()
    # supervisord expands this key twice.
    draft.shared.env = main.environment(main.expand("environment", main.text("environment")))
    if (user := main.text("user")) in ("root", "0"):
        main.note("user", "start the supervisor as root")
    elif user:
        defaults.keys["user"] = user
    if main.flag("nodaemon", False):
        for key in ("umask", "directory"):
            if key in main.keys:
                main.note(key, "supervisord ignores it too, with nodaemon=true")
    else:
        main.note("nodaemon", "the supervisor never daemonizes; run it under systemd or Docker")
        draft.shared.keys["umask"] = programs.umask(main, "022")
        if directory := main.text("directory"):
            defaults.keys["directory"] = directory
    return defaults


def _groups(sections: list[Section]) -> list[_Group]:
    """Returns the groups, in the order in which supervisord starts them."""
    by_label = {section.label: section for section in sections}
    groups = []
    for section in sections:
        if section.kind == "group":
            members = []
            for name in filter(None, map(str.strip, section.resolved_text("programs").split(","))):
                if member := by_label.get(f"[program:{name}]"):
                    members.append(member)
                elif f"[fcgi-program:{name}]" not in by_label:
                    raise section.error("programs", f"there is no [program:{name}]")
            groups.append(_Group(section, sorted(dict.fromkeys(members), key=_priority)))
    grouped = {member for group in groups for member in group.members}
    groups += [_Group(s, [s]) for s in sections if s.kind == "program" and s not in grouped]
    return sorted(groups, key=lambda group: _priority(group.section))


def _priority(section: Section) -> int:
    priority = section.number("priority", _USUAL_PRIORITY, least=-(10**9))
    if "priority" in section.keys:
        section.note("priority", "it sets the order of the tables; to wait, add depends_on")
    return priority


def _convert_groups(groups: list[_Group], defaults: Table, draft: Draft) -> None:
    """Adds the programs and then the groups, so a program keeps a name that its group shares."""
    converted, to_name = set[Section](), list[tuple[Section, list[str]]]()
    for group, members in groups:
        names = []
        for member in members:
            name = f"{group.name}-{member.name}" if member in converted else member.name
            if member in converted:
                member.note(
                    "", f"supervisord runs it once for each group; in {group.name}, it is {name}"
                )
            converted.add(member)
            names += programs.convert(member, name, group.name, defaults, draft)
        if group.kind == "group" or len(names) > 1:
            to_name.append((group, names))
    for group, names in to_name:
        if names:
            draft.add("group", group.name, group.label)[1].keys["members"] = names
        else:
            group.note("programs", "none of them is carried over, so the group is left out")


def _note_the_rest(section: Section, draft: Draft) -> None:
    if section.kind not in _CONVERTED:
        draft.note(section.label, "", advice.about_section(section.kind))
        return
    for key in list(section.unread):
        section.note(key, advice.about_key(key))
    for key, value in section.keys.items():
        if key != "environment" and (found := _INDENTED_KEY.search(value)):
            section.note(key, f"as under supervisord, the indented {found[1]}= is a part of it")
