"""Checks the rules that involve several keys, such as references from one table to another."""

import graphlib
from collections.abc import Iterable, Mapping

from .problems import DEEPEST, BadKey
from .schedules import schedule_problems
from .schema import Config
from .spelling import no_such_name


def cross_check(config: Config) -> None:
    settings = config.settings
    if settings.token is False and settings.listen and not settings.listen.is_loopback:
        raise BadKey("supervisor.token", "false is for loopback only; set a token, or remove it")
    if settings.lease < 1:
        raise BadKey("supervisor.lease", 'it must be "1s" at least')
    for name, program in config.programs.items():
        if program.ready == "exit" and program.restart.when == "always":
            problem = '"exit" is for a job that ends; remove it, or restart.when = "always"'
            raise BadKey(f"program.{name}.ready", problem)
    keys: dict[str, str] = {}
    sections: dict[str, Iterable[str]] = {
        "worker": config.workers,
        "program": config.programs,
        "group": config.groups,
    }
    for section, names in sections.items():
        for name in names:
            if keys.setdefault(name, f"{section}.{name}") != f"{section}.{name}":
                raise BadKey(f"{section}.{name}", f"[{keys[name]}] has that name; rename one")
    members = {name: group.members for name, group in config.groups.items()}
    needs = {name: service.depends_on for name, service in config.services.items()}
    for links, label in ((members, "members"), (needs, "depends_on")):
        for name, others in links.items():
            for other in others:
                if other not in keys:
                    raise BadKey(f"{keys[name]}.{label}", no_such_name(other, keys))
    _check_no_cycle({**members, **needs}, keys)
    _check_groups(config)
    _check_tokens(config)
    for key, problem in schedule_problems(config):
        raise BadKey(key, problem)


def _check_tokens(config: Config) -> None:
    owners = {config.settings.token: "supervisor.token"}
    for name, token in config.tokens.items():
        key = f"token.{name}"
        if config.settings.token is False:
            raise BadKey(key, "with supervisor.token = false anyone may do anything; remove one")
        if (owner := owners.setdefault(token.value, key)) != key:
            raise BadKey(f"{key}.value", f"{owner} has the same value; give each token its own")
        for worker in token.workers or ():
            if worker not in config.workers:
                raise BadKey(f"{key}.workers", no_such_name(worker, config.workers))


def _check_groups(config: Config) -> None:
    groups: dict[str, str] = {}
    for name, group in config.groups.items():
        for member in group.members:
            if member in groups:
                problem = f"{member!r} is in [group.{groups[member]}] already; list it once"
                raise BadKey(f"group.{name}.members", problem)
            groups[member] = name
    level = [name for name in config.groups if name not in groups]
    for _ in range(DEEPEST):
        level = [m for name in level for m in config.groups[name].members if m in config.groups]
    if level:
        raise BadKey(f"group.{level[0]}", f"groups are nested past {DEEPEST} levels; flatten them")


def _check_no_cycle(links: Mapping[str, Iterable[str]], keys: dict[str, str]) -> None:
    try:
        graphlib.TopologicalSorter(links).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        key = keys[cycle[0]] + (".members" if keys[cycle[0]].startswith("group") else ".depends_on")
        raise BadKey(key, f"{' -> '.join(cycle)} is a cycle; remove one link") from None
