"""Every table and key, with its default. A function in an annotation is the key's parser."""

import os
import signal as signals
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from supervisord_lite.runtime.values import Codec

from ..core.errors import NotFound
from ..core.recurrence import Cron, Every, Rule
from ..core.restarts import Restart, Strategy, WorkerRestart
from ..core.rights import Right
from ..core.units import duration, positive_duration, size
from . import parsers, timing
from .releases import DEFAULT_STATE_DIR
from .spelling import no_such_name

Count = Annotated[int, Meta(ge=0, le=10_000)]
Positive = Annotated[int, Meta(ge=1, le=2**62)]
Size = Annotated[int, size]
Timeout = Annotated[float | None, positive_duration]
Command = Annotated[tuple[str, ...] | None, parsers.command]
Environment = Annotated[dict[str, str], parsers.environment]
Paths = Annotated[tuple[str, ...], parsers.paths]
Umask = Annotated[int | None, parsers.umask]

ALL = "all"  # in a command, this means every worker and program, unless something has that name

_CODEC = Codec()
_LARGEST_VALUE = 900 * 10**6  # neither SQLite nor PostgreSQL can hold a value over a gigabyte


def _value_size(value: object) -> int:
    if size(value) > _LARGEST_VALUE:
        raise ValueError('the store can\'t hold a value past "900MB"; use artifacts for more')
    return size(value)


def _log_size(value: object) -> int:
    if size(value) < 1000:
        raise ValueError('it must be "1KB" at least; a bare number is bytes')
    return size(value)


def resolve(directory: Path, path: str) -> Path:
    return directory / os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user)


class Limits(Struct, frozen=True):
    message: Annotated[int, _value_size] = _CODEC.message
    event: Annotated[int, _value_size] = _CODEC.event
    state: Annotated[int, _value_size] = _CODEC.state
    artifact: Size = _CODEC.artifact
    nesting: Annotated[int, Meta(ge=1, le=400)] = _CODEC.nesting
    session_name: Annotated[int, Meta(ge=1, le=500)] = _CODEC.session_name
    waiting_messages: Positive = 100_000
    waiting_bytes: Size = 4 * 2**30
    sends: Positive = _CODEC.sends
    send_bytes: Annotated[int, _value_size] = _CODEC.send_bytes
    deliveries: Positive = 1_000_000
    delivery_bytes: Size = 4 * 2**30
    steps: Positive = _CODEC.steps
    step_result: Annotated[int, _value_size] = _CODEC.step_result
    signals: Positive = 10_000
    timers: Positive = 100_000
    run_events: Size = 4 * 2**30
    connections: Positive = 20_000
    dead_letters: Positive = 10_000

    @property
    def codec(self) -> Codec:
        return Codec(*(getattr(self, name) for name in Codec.__struct_fields__))


class Logs(Struct, frozen=True):
    format: Literal["text", "json"] = "text"
    max_size: Annotated[int, _log_size] = 10 * 2**20
    backups: Count = 3


class Settings(Struct, frozen=True):
    listen: Annotated[parsers.Listen | None, parsers.listen] = parsers.Listen("127.0.0.1", 9911)
    state_dir: Annotated[str, Meta(min_length=1)] = DEFAULT_STATE_DIR
    store: Annotated[str | None, parsers.store] = None
    schema: Annotated[str, Meta(pattern="^[a-z_][a-z0-9_]{0,62}$")] = "supervisord_lite"
    lease: Annotated[float, positive_duration] = 10
    sync: Literal["disk", "os"] = "disk"
    token: Annotated[str | bool, parsers.token] = True  # True: generate a random token
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: Annotated[tuple[str, ...], parsers.origins] = ()
    node: str = field(default_factory=socket.gethostname)
    limits: Limits = Limits()
    logs: Logs = Logs()


class Shared(Struct, frozen=True):
    """The keys at the top of the main file."""

    include: Paths = ()
    env: Environment = {}
    env_file: Paths = ()
    umask: Umask = None
    on_failure: Command = None


class Stop(Struct, frozen=True):
    timeout: Annotated[float, duration] = 10


class ProgramStop(Stop, frozen=True):
    signal: Annotated[signals.Signals, parsers.stop_signal] = signals.SIGTERM
    group: bool = False


class Service(Struct, frozen=True, kw_only=True):
    """What workers and programs have in common."""

    processes: Count = 1
    env: Environment = {}  # after loading, this includes the shared variables and the env files
    env_file: Paths = ()
    umask: Umask = None
    on_failure: Command = None
    autostart: bool = True
    depends_on: tuple[str, ...] = ()
    start_timeout: Timeout = None
    watchdog: Timeout = None
    max_memory: Annotated[int | None, size] = None
    restart: Restart = Restart()


class Worker(Service, frozen=True, kw_only=True):
    handler: Annotated[str, parsers.handler]
    options: dict[str, Any] = {}
    preload: Annotated[tuple[str, ...] | None, parsers.modules] = None
    concurrency: Annotated[int, Meta(ge=1, le=30_000)] | None = None
    spares: Count = 0
    mailbox: Positive = 64
    chat: bool = True
    slow_readers: Literal["lag", "pace"] = "lag"
    window: Positive = 64
    keep_events: Annotated[float, duration] = 7 * 86400
    keep_failed: Annotated[float, duration] = 90 * 86400
    keep_sessions: Timeout = None
    run_timeout: Timeout = None
    max_runs: Positive | None = None
    on_exception: Literal["replace", "keep"] | None = None
    start_timeout: Timeout = 600
    stop: Stop = Stop()
    restart: WorkerRestart = WorkerRestart()


class Ready(Struct, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    http: Annotated[str | None, parsers.url] = None
    log: Annotated[str | None, parsers.pattern] = None
    after: Annotated[float | None, duration] = None
    command: Command = None


class Program(Service, frozen=True, kw_only=True):
    command: Annotated[tuple[str, ...], parsers.command]
    directory: str = "."
    user: Annotated[str | None, parsers.user] = None
    ok_exit_codes: tuple[Annotated[int, Meta(ge=0, le=255)], ...] = (0,)
    ready: Ready | Literal["notify", "exit"] = Ready()
    stop: ProgramStop = ProgramStop()


class Group(Struct, frozen=True):
    members: Annotated[tuple[str, ...], Meta(min_length=1)]
    strategy: Strategy = "one_for_one"
    restart: Restart | None = None


class Schedule(Struct, frozen=True):
    cron: Annotated[str | None, timing.cron] = None
    every: Annotated[float | None, timing.interval] = None
    timezone: Annotated[str, timing.timezone] = "UTC"
    worker: str | None = None
    message: Any = None
    session: str | None = None
    program: str | None = None

    @property
    def rule(self) -> Rule:
        return Every(float(self.every)) if self.every else Cron(self.cron or "", self.timezone)

    @property
    def target(self) -> str:
        return self.worker or self.program or ""


class Token(Struct, frozen=True):
    value: Annotated[str, parsers.secret]
    allow: Annotated[frozenset[Right], parsers.rights]
    workers: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None  # None: all workers


class Config(Struct, frozen=True):
    path: Path
    settings: Settings
    workers: dict[str, Worker]
    programs: dict[str, Program]
    groups: dict[str, Group]
    schedules: dict[str, Schedule]
    tokens: dict[str, Token]
    listen_given: bool
    # The names of the variables used in the tokens and the store's URL.
    secret_variables: frozenset[str]
    moved_to: str | None = None  # the store's URL as `store copy` recorded it in the state folder

    @property
    def directory(self) -> Path:
        return self.path.parent

    @property
    def state_dir(self) -> Path:
        """The state folder as configured. `releases.find_state` says where it really is."""
        return self.resolve(self.settings.state_dir)

    @property
    def services(self) -> dict[str, Worker | Program]:
        return {**self.programs, **self.workers}

    @property
    def listen(self) -> parsers.Listen | None:
        return self.settings.listen if self.workers or self.listen_given else None

    def resolve(self, path: str) -> Path:
        return resolve(self.directory, path)

    def services_in(self, name: str) -> list[str]:
        """The workers and programs that a name stands for, in start order."""
        if name not in self.groups:
            return [name]
        return [leaf for member in self.groups[name].members for leaf in self.services_in(member)]

    def means_all(self, name: str) -> bool:
        return name == ALL and name not in (*self.services, *self.groups)

    def named(self, *names: str) -> list[str]:
        """The workers and programs that names in a command stand for, each once."""
        known, found = [*self.services, *self.groups], list[str]()
        for name in names:
            if name not in (*known, ALL):
                if schedule := self.schedules.get(name):
                    what = "send a message to" if schedule.worker else "start"
                    advice = f"to do its work now, {what} {schedule.target!r}"
                    raise NotFound("unknown_name", f"{name!r} is a schedule; {advice}")
                raise NotFound("unknown_name", no_such_name(name, known))
            found += self.services if self.means_all(name) else self.services_in(name)
        return list(dict.fromkeys(found))

    def needs(self, name: str) -> list[str]:
        """The workers and programs that must be ready before this one starts."""
        service = self.workers.get(name) or self.programs[name]
        return [leaf for other in service.depends_on for leaf in self.services_in(other)]

    def schedules_of(self, service: str) -> dict[str, Schedule]:
        return {name: one for name, one in self.schedules.items() if one.target == service}

    def group_of(self, name: str) -> str | None:
        return next((found for found, group in self.groups.items() if name in group.members), None)
