"""Reads the configuration: the main file, the files that it includes, and their env files.

The shared keys are read first, since any `${NAME}` may use the variables that they set. They are
then merged into each worker and program. So a service's struct has everything that the service is
launched with, and a reload finds a change in any of the files by comparing structs.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..core.errors import ConfigError
from .files import included_by, parse
from .problems import BadKey
from .releases import DEFAULT_STATE_DIR, find_state, through_links
from .variables import expand, names_in
lazy from .cross_checks import cross_check
lazy from .environments import allowed_for, read_env_files
lazy from .schedules import with_scheduled_defaults

# `status` and the like need only `find_state_dir`, and start much sooner without these.
lazy from .schema import (
    Config,
    Group,
    Program,
    Schedule,
    Service,
    Settings,
    Shared,
    Token,
    Worker,
    resolve,
)
lazy from .tables import TABLES, check_known, read_table

DEFAULT_FILE = "supervisord-lite.toml"
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


def load(path: str | os.PathLike[str], moved_to: str | None = None) -> Config:
    """Reads and validates the configuration, or raises ConfigError.

    `moved_to` is the store's URL that `store copy` has recorded in the state folder, if any.
    """
    reader = _Reader(path := _absolute(path))
    try:
        return reader.read(parse(path), moved_to)
    except BadKey as error:
        raise ConfigError(f"{reader.file_with(error.key)}: {error}") from None


def find_state_dir(path: str | os.PathLike[str]) -> Path:
    """Returns the state folder, reading only the `state_dir` key.

    Other keys are not validated, so commands can reach a running node while its file is being
    edited.
    """
    path = _absolute(path)
    default = find_state(path.parent, path.parent / DEFAULT_STATE_DIR)
    try:
        settings = (raw := parse(path)).get("supervisor")
        given = settings.get("state_dir") if isinstance(settings, dict) else None
        if not isinstance(given, str):
            return default
        variables = os.environ | (_take_shared(path.parent, raw).env if names_in(given) else {})
        state_dir = resolve(path.parent, expand(given, "supervisor.state_dir", variables))
        return find_state(path.parent, state_dir)
    except BadKey as error:
        raise ConfigError(f"{path}: {error}") from None
    except ConfigError:
        if default.is_dir() and _means_the_default(path):
            return default
        raise


def _means_the_default(path: Path) -> bool:
    """Whether a file that can't be parsed is sure to use the default state folder.

    If it is not, that folder may be another node's, which must not get the command.
    """
    try:
        return b"state_dir" not in path.read_bytes()
    except OSError:
        return path.name == DEFAULT_FILE


def _absolute(path: str | os.PathLike[str]) -> Path:
    try:
        return through_links(Path(path))
    except FileNotFoundError:
        raise ConfigError(f"{path}: the current folder was deleted; give the full path") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._variables = dict(os.environ)
        self._tables: dict[str, dict[str, Any]] = {section: {} for section in _sections()}
        # The file that defines each table, by a key like "program.web".
        self._files: dict[str, Path] = {}

    def file_with(self, key: str) -> Path:
        tables = (table for table in self._files if f"{key}.".startswith(f"{table}."))
        return self._files.get(max(tables, key=len, default=""), self._path)

    def read(self, raw: dict[str, Any], moved_to: str | None) -> Config:
        check_known(raw, _top_keys(), "")
        shared = _take_shared(self._path.parent, raw)
        self._variables |= shared.env
        self._collect(self._path, raw)
        for file in included_by(self._path, shared.include):
            self._include(file)
        settings = raw.get("supervisor", {})
        config = Config(
            self._path,
            read_table(Settings, expand(settings, "supervisor", self._variables), "supervisor"),
            self._named(Worker, "worker"),
            self._named(Program, "program"),
            self._named(Group, "group"),
            self._named(Schedule, "schedule"),
            self._named(Token, "token"),
            listen_given="listen" in settings,
            secret_variables=_secret_variables(settings, self._tables["token"]),
            moved_to=moved_to,
        )
        if not (config.services or config.listen_given):
            problem = "it has nothing to run; add a [worker.NAME] or [program.NAME]"
            raise ConfigError(f"{self._path}: {problem}")
        config = with_scheduled_defaults(_with_shared(config, shared), self._tables["program"])
        cross_check(config)
        return config

    def _include(self, file: Path) -> None:
        raw = parse(file, 'include takes files, like "conf.d/*.toml"')
        try:
            check_known(raw, _top_keys(), "")
            for key in raw:
                if key not in _sections():
                    raise BadKey(key, f"only the main file can have it; move it to {self._path}")
            self._collect(file, raw)
        except BadKey as error:
            raise ConfigError(f"{file}: {error}") from None

    def _collect(self, file: Path, raw: dict[str, Any]) -> None:
        for section, name, table in _tables_in(raw):
            if (first := self._files.setdefault(key := f"{section}.{name}", file)) != file:
                raise BadKey(key, f"{first} has that table too; rename or remove one")
            self._tables[section][name] = table

    def _named[Table: Struct](self, kind: type[Table], section: str) -> dict[str, Table]:
        tables = self._tables[section].items()
        return {name: self._table(kind, raw, f"{section}.{name}") for name, raw in tables}

    def _table[Table: Struct](self, kind: type[Table], raw: dict[str, Any], key: str) -> Table:
        if issubclass(kind, Service):
            return _with_env_files(kind, raw, key, self._path.parent, self._variables)
        return read_table(kind, expand(raw, key, self._variables), key)


def _tables_in(raw: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for section in _sections():
        tables = raw.get(section, {})
        if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
            raise BadKey(section, f"each one needs a table with a name; write [{section}.NAME]")
        for name, table in tables.items():
            if not NAME.fullmatch(name):
                problem = "a name is 1 to 100 letters, digits, _, - and ."
                raise BadKey(f"{section}.{name!r}", problem)
            yield section, name, table


def _take_shared(directory: Path, raw: dict[str, Any]) -> Shared:
    """Removes the shared keys from the top of the file, and from under [supervisor]."""
    found = {key: raw.pop(key) for key in Shared.__struct_fields__ if key in raw}
    settings = raw.get("supervisor")
    for key in Shared.__struct_fields__:
        if isinstance(settings, dict) and key in settings:
            if key in found:
                raise BadKey(f"supervisor.{key}", "it is at the top of the file too; keep one")
            found[key] = settings.pop(key)
    return _with_env_files(Shared, found, "", directory, os.environ)


def _with_env_files[Table: Struct](
    kind: type[Table], raw: dict[str, Any], key: str, directory: Path, variables: Mapping[str, str]
) -> Table:
    """Reads a table. The variables in its `env_file` join its `env`, and `${NAME}` sees them."""
    files_key = f"{key}.env_file"
    files = expand({"env_file": raw.get("env_file", [])}, key, variables)
    names = read_table(Shared, files, key).env_file
    from_files = read_env_files(directory, names, files_key, variables)
    table: Any = read_table(kind, expand(raw, key, {**variables, **from_files}), key)
    return replace(table, env=from_files | table.env)  # type: ignore[no-any-return]


def _with_shared(config: Config, shared: Shared) -> Config:
    def completed[Kind: Service](service: Kind) -> Kind:
        return replace(
            service,
            env=allowed_for(service, shared.env, config) | service.env,
            umask=shared.umask if service.umask is None else service.umask,
            on_failure=service.on_failure or shared.on_failure,
        )

    return replace(
        config,
        workers={name: completed(worker) for name, worker in config.workers.items()},
        programs={name: completed(program) for name, program in config.programs.items()},
    )


def _secret_variables(settings: dict[str, Any], tokens: dict[str, Any]) -> frozenset[str]:
    values = [token.get("value") for token in tokens.values()]
    return frozenset(names_in(f"{settings.get('token')} {settings.get('store')} {values}"))


def _top_keys() -> dict[str, Any]:
    return TABLES | dict.fromkeys(Shared.__struct_fields__)


def _sections() -> list[str]:
    return [section for section in TABLES if section != "supervisor"]
