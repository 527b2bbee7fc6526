"""Configuration files, as people write them and get them wrong."""

import math
import signal

import pytest

from harness import ROOT
from supervisord_lite.supervisor import ConfigError, NotFound
from supervisord_lite.supervisor.config import Program, Worker, find_state_dir, load

WORKER = '[worker.w]\nhandler = "m:f"\n'
PROGRAM = '[program.p]\ncommand = "true"\n'


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "app.toml"


@pytest.fixture(scope="module")
def read(path):
    def read(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(path)

    return read


def test_the_defaults_are_the_documented_ones(read, path):
    config = read(WORKER + PROGRAM)
    worker, program = config.workers["w"], config.programs["p"]
    assert str(config.listen) == "127.0.0.1:9911"
    assert config.state_dir == path.parent / ".supervisord-lite"
    assert (worker.processes, worker.spares, worker.mailbox, worker.window) == (1, 0, 64, 64)
    assert (worker.restart.when, worker.restart.max_restarts) == ("on-failure", 5)
    assert (worker.keep_events, worker.stop.timeout) == (7 * 86400, 10)
    assert (program.ok_exit_codes, program.stop.signal) == ((0,), signal.SIGTERM)


def test_programs_alone_open_no_port_unless_it_is_asked_for(read):
    assert read(PROGRAM).listen is None
    assert read('[supervisor]\nlisten = "[::1]:80"\n' + PROGRAM).listen == ("::1", 80)


@pytest.mark.parametrize(
    "example",
    sorted(ROOT.glob("examples/*/supervisord-lite.toml")),
    ids=lambda path: path.parent.name,
)
def test_every_example_is_valid(example, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://localhost/app")
    assert load(example).services


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('watchdog = "250ms"', 0.25),
        ('watchdog = " 1.5 m "', 90),
        ('watchdog = "7d"', 604800),
        ("watchdog = 2.5", 2.5),
        ('max_memory = "512MB"', 512_000_000),
        ('max_memory = "1.5 gib"', 3 * 2**29),
        ("max_memory = 1_000", 1000),
        ('processes = "${COUNT}"', 4),
        ('autostart = "${UNSET:-false}"', False),
        ('directory = "${EMPTY:-a}/${COUNT}/$${COUNT}/$COUNT"', "a/4/${COUNT}/$COUNT"),
        ('directory = "${NESTED}"', "${COUNT}"),
        ("user = 33", "33"),
        ('umask = "027"', 0o27),
        ('umask = "0002"', 0o2),
        ("umask = 0o027", 0o27),
        ('env = { A = 1, B = true, C = "é" }', {"A": "1", "B": "true", "C": "é"}),
    ],
)
def test_values_are_read_as_written(read, monkeypatch, line, expected):
    for name, value in {"COUNT": "4", "EMPTY": "", "NESTED": "${COUNT}"}.items():
        monkeypatch.setenv(name, value)
    assert getattr(read(PROGRAM + line).programs["p"], line.split()[0]) == expected


@pytest.mark.parametrize(
    "command",
    [
        """'run "a b" 7'""",
        '["run", "a b", 7]',
        "'''\n  run \\\n    a\\ b \\\n    7\n'''",
        "'''\r\n  run \\\r\n    'a b' 7\r\n'''",
    ],
)
def test_a_command_is_split_as_a_shell_would(read, command):
    assert read(f"[program.p]\ncommand = {command}").programs["p"].command == ("run", "a b", "7")


def test_the_restart_table_takes_its_words(read):
    policy = read(PROGRAM + 'restart = { max_restarts = "unlimited", on_exhausted = "5m" }')
    assert policy.programs["p"].restart.max_restarts == math.inf
    assert policy.programs["p"].restart.on_exhausted == 300


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(("\ufeff" + WORKER).replace("\n", "\r\n")) == read(WORKER)


def test_the_home_of_an_unknown_user_is_a_plain_name(read, path):
    config = read('[supervisor]\nstate_dir = "~no-such-user/x"\n' + PROGRAM)
    assert config.state_dir == find_state_dir(path) == path.parent / "~no-such-user/x"


NESTED_GROUPS = "".join(f'[group.g{n}]\nmembers = ["g{n + 1}"]\n' for n in range(2000))
MISTAKES = [
    (WORKER + "proceses = 2", "worker.w.proceses", "nearest is 'processes'"),
    (WORKER + "restart.backoff.intial = 2", "worker.w.restart.backoff.intial", "'initial'"),
    (WORKER + 'stop.signal = "INT"', "worker.w.stop.signal", "unknown key"),
    (WORKER + 'listen = "off"', "worker.w.listen", "belongs directly under [supervisor]"),
    (WORKER + 'command = "true"', "worker.w.command", "under [program.NAME]"),
    ("processes = 2\n" + WORKER, "processes", "under [worker.NAME] or [program.NAME]"),
    (WORKER + "max_restarts = 3", "worker.w.max_restarts", "restart.max_restarts?"),
    (WORKER + "timeout = 3", "worker.w.timeout", "'run_timeout'"),
    (PROGRAM + "zzz = 3", "program.p.zzz", "ready, stop"),
    ("[supervisor]\nport = 9000", "supervisor.port", "the keys here are listen, "),
    ('[workers.w]\nhandler = "m:f"', "workers", "nearest is 'worker'"),
    ('[worker]\nhandler = "m:f"', "worker", "[worker.NAME]"),
    ('[[worker]]\nhandler = "m:f"', "worker", "[worker.NAME]"),
    ("[worker.w]", "worker.w.handler", "add it"),
    ('[worker.w]\nhandler = "chat.py:f"', "worker.w.handler", '"chat:reply"'),
    ('[worker."a/b"]\nhandler = "m:f"', "worker.'a/b'", "letters, digits"),
    (WORKER + "processes = -1", "worker.w.processes", ">= 0"),
    (WORKER + "processes = true", "worker.w.processes", "whole number"),
    (WORKER + 'watchdog = "5 minutes"', "worker.w.watchdog", '"5s"'),
    (WORKER + "watchdog = nan", "worker.w.watchdog", '"5s"'),
    (WORKER + 'max_memory = "1G"', "worker.w.max_memory", '"2GiB"'),
    (WORKER + 'restart = "always"', "worker.w.restart", "when, max_restarts"),
    (WORKER + 'restart.when = "on_failure"', "worker.w.restart.when", "'on-failure'"),
    (WORKER + "restart.max_attempts = 0", "worker.w.restart.max_attempts", '"unlimited"'),
    (WORKER + "restart.max_restarts = -1", "worker.w.restart.max_restarts", '"unlimited"'),
    (WORKER + 'env.A = "${NOT_SET}"', "worker.w.env.A", "${NOT_SET:-default}"),
    (WORKER + 'env.A = "${oops"', "worker.w.env.A", "$${"),
    (WORKER + 'env = "A=1"', "worker.w.env", 'NAME = "value"'),
    (WORKER + "env.PYTHON = 3.10", "worker.w.env", "quotes"),
    (WORKER + 'env."\\u0000" = "x"', "worker.w.env", "not a variable"),
    (PROGRAM + "numprocs = 2", "program.p.numprocs", "is processes here"),
    (
        PROGRAM + "autorestart = true",
        "program.p.autorestart",
        "key; supervisord's autorestart is restart.when here (by spelling, the nearest is",
    ),
    (PROGRAM + 'ready = { log = ["up"] }', "program.p.ready.log", "in quotes"),
    (PROGRAM + 'ready = { log = "(" }', "program.p.ready.log", "regular expression"),
    (PROGRAM + "ready = { port = 1, after = 1 }", "program.p.ready", "port, http, log or after"),
    (PROGRAM + 'ready = "exit"\nrestart.when = "always"', "program.p.ready", "job that ends"),
    (PROGRAM + 'stop.signal = "TREM"', "program.p.stop.signal", '"TERM"'),
    (PROGRAM + 'depends_on = "q"', "program.p.depends_on", "a list"),
    (PROGRAM + 'depends_on = ["q"]', "program.p.depends_on", "nothing is named 'q'"),
    (PROGRAM + 'depends_on = ["p"]', "program.p.depends_on", "p -> p is a cycle"),
    (PROGRAM + 'depends_on = ["g"]\n[group.g]\nmembers = ["p"]', "group.g.members", "cycle"),
    (PROGRAM + '[group.g]\nmembers = ["p", "p"]', "group.g.members", "list it once"),
    (PROGRAM + '[group.p]\nmembers = ["p"]', "group.p", "rename one"),
    ('[program.p]\ncommand = "echo \'a"', "program.p.command", "closing quotation"),
    ('[program.p]\ncommand = ["sleep", 0.5]', "program.p.command", "list of strings"),
    ("[supervisor]\nlisten = 9911", "supervisor.listen", '"127.0.0.1:9911"'),
    ('[supervisor]\nlisten = "0.0.0.0:1"\ntoken = false', "supervisor.token", "loopback"),
    ('[supervisor]\ntoken = "$API_TOKEN"', "supervisor.token", '"${TOKEN}"'),
    (
        '[supervisor]\nlisten = "0.0.0.0:1"\ntoken = "${UNSET:-false}"',
        "supervisor.token",
        "loopback",
    ),
    ('[supervisor]\ntoken = "${UNSET:-true}"', "supervisor.token", "a secret string"),
    (WORKER + '[schedule.s]\nworker = "w"\nevery = "9999999d"', "schedule.s.every", "100 years"),
    ("[supervisor]\nlogs.max_size = 10", "supervisor.logs.max_size", "bytes"),
    ("", "", "[worker.NAME]"),
    ("[program:web]\ncommand=run", "line 1", "supervisord's syntax"),
    (WORKER + "autostart = False", "line 3", "lower case"),
    (WORKER + "watchdog = 5s", "line 3", "need quotes"),
    (WORKER + "watchdog =\u00a05", "line 3", "no-break space"),
    ("[worker.w]\nhandler = “m:f”", "line 2", "left double quotation mark"),
    (PROGRAM + "umask = 27", "program.p.umask", '"027"'),
    (PROGRAM + 'umask = "089"', "program.p.umask", "octal"),
    (PROGRAM + 'env_file = "none.env"', "program.p.env_file", "none.env: No such file"),
    (PROGRAM + "env_file = 1", "program.p.env_file", "a path in quotes"),
    (PROGRAM + 'include = "*.toml"', "program.p.include", "before any table"),
    ('include = "none.toml"', ": include: ", "there is no file"),
    ('umask = "0"\n[supervisor]\numask = "0"', "supervisor.umask", "keep one"),
    (WORKER.encode("utf-16"), "", "save it as UTF-8"),
    ("#" * (2**24 + 1), "", "past the limit"),
    (WORKER + f'watchdog = "{"x" * 100_000}"', "worker.w.watchdog", '"5s"'),
    (WORKER + "options.a = " + "[" * 300 + "]" * 300, "worker.w.options.a", "nested"),
    (WORKER + "options.a = " + "[" * 50_000 + "]" * 50_000, "", "nested"),
    (WORKER + "options" + ".a" * 1000 + " = 1", "worker.w.options.a", "nested"),
    (NESTED_GROUPS + '[program.g2000]\ncommand = "true"', "group.g100", "nested"),
]


@pytest.mark.parametrize(("text", "key", "fix"), MISTAKES, ids=lambda value: ascii(value[-30:]))
def test_a_mistake_gets_one_short_message_with_file_key_and_fix(read, path, text, key, fix):
    with pytest.raises(ConfigError) as caught:
        read(text)
    message = caught.value.message
    assert message.startswith(f"{path}: ")
    assert key in message
    assert fix in message
    assert "\n" not in message
    assert len(message) < 1000


ODD_VALUES = (
    *("0", "-1", "1e400", "nan", "9" * 30, "true", "''", "' '", "'null'", "'²'", "2020-01-01"),
    *(
        "[]",
        "[[]]",
        "[1.5]",
        "{}",
        "{ a = [] }",
        "{ http = 'http://[' }",
        "{ log = 'a{9999999999}' }",
    ),
)
KEYS = [("worker", key) for key in Worker.__struct_fields__] + [
    ("program", key)
    for key in (*Program.__struct_fields__, "restart.max_restarts", "restart.on_exhausted")
]


@pytest.mark.parametrize(("kind", "key"), KEYS)
def test_any_value_of_any_key_is_taken_or_refused_by_name(read, kind, key):
    table = {"worker": WORKER, "program": PROGRAM}[kind]
    table = table.partition(f"{key} =")[0]
    for value in ODD_VALUES:
        try:
            assert read(f"{table}{key} = {value}").services
        except ConfigError as error:
            assert key in error.message


def test_a_running_node_stays_in_reach_while_its_file_is_wrong(path):
    path.write_text('[supervisor]\nstate_dir = "s"\n[worker.w]\nhandlr = "${NOT_SET}"')
    assert find_state_dir(path) == path.parent / "s"


def test_a_file_that_cannot_be_parsed_never_leads_to_another_nodes_folder(tmp_path):
    (default := tmp_path / ".supervisord-lite").mkdir()
    (tmp_path / "main.toml").write_text("[worker.w")
    (tmp_path / "staging.toml").write_text('[supervisor]\nstate_dir = "s"\n[worker.w')
    assert find_state_dir(tmp_path / "main.toml") == default
    assert find_state_dir(tmp_path / "supervisord-lite.toml") == default
    for name, problem in (("staging.toml", "not valid TOML"), ("stagng.toml", "No such file")):
        with pytest.raises(ConfigError, match=problem):
            find_state_dir(tmp_path / name)


def test_a_release_whose_state_is_linked_to_an_empty_folder_uses_that_folder(tmp_path):
    (release := tmp_path / "releases" / "1").mkdir(parents=True)
    (shared := tmp_path / "shared").mkdir()
    (release / ".supervisord-lite").symlink_to(shared)
    (release / "app.toml").write_text(WORKER)
    (tmp_path / "current").symlink_to(release)
    assert find_state_dir(tmp_path / "current" / "app.toml") == shared


@pytest.mark.parametrize(
    "line",
    [
        "store = postgresql://app:hunter2@db/app",
        'store = "postgresql://db"\nstore = "postgresql://app:hunter2@db"',
        'token = "hunter2',
        "token = “hunter2”",
        "; token=hunter2",
        "token: hunter2",
    ],
)
def test_a_syntax_error_shows_no_secret(read, line):
    with pytest.raises(ConfigError, match=r"at line \d") as caught:
        read(f"[supervisor]\n{line}\n{WORKER}")
    assert "hunter2" not in caught.value.message


def test_a_relative_path_in_a_deleted_folder_is_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(ConfigError, match="current folder was deleted"):
        load("supervisord-lite.toml")


def test_a_command_that_names_a_schedule_is_told_what_to_do(read):
    config = read(WORKER + '[schedule.nightly]\nevery = "1d"\nworker = "w"\n')
    with pytest.raises(NotFound, match="a schedule; to do its work now, send a message to 'w'"):
        config.named("nightly")
