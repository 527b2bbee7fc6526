"""`include`, env files, and the keys that all services share."""

import pytest

from supervisord_lite.supervisor import ConfigError
from supervisord_lite.supervisor.config import find_state_dir, load

PROGRAM = '[program.p]\ncommand = "true"\n'


@pytest.fixture
def read(tmp_path):
    def read(main, files):
        for name, text in {"main.toml": main, **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        return load(tmp_path / "main.toml")

    return read


def test_included_files_are_read_once_each_in_the_order_of_their_names(read):
    config = read(
        'include = ["conf.d/*.toml", "*.toml", "conf.d/a.toml", "empty/*"]\n' + PROGRAM,
        {
            "conf.d/b.toml": '[program.b]\ncommand = "b"\n[group.g]\nmembers = ["a", "p"]',
            "conf.d/a.toml": '\ufeff[program.a]\r\ncommand = "a"\r\ndepends_on = ["b"]',
            "conf.d/.#a.toml": "an editor's lock",
        },
    )
    assert list(config.programs) == ["p", "a", "b"]
    assert config.services_in("g") == ["a", "p"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[program."a.b"]\ncomand = "x"', "program.a.b.comand: unknown key"),
        ('[program.a]\ncommand = "x"\ndepends_on = ["q"]', "program.a.depends_on: nothing is"),
        (PROGRAM, "main.toml has that table too"),
        ('[supervisor]\nlisten = "off"', "supervisor: only the main file"),
        ('include = "*.toml"', "include: only the main file"),
        ("[program.a", "not valid TOML"),
    ],
)
def test_a_mistake_in_an_included_file_names_that_file(read, tmp_path, text, problem):
    with pytest.raises(ConfigError) as caught:
        read('include = "more.toml"\n' + PROGRAM, {"more.toml": text})
    assert caught.value.message.startswith(f"{tmp_path / 'more.toml'}: ")
    assert problem in caught.value.message


@pytest.mark.parametrize("header", ["", "[supervisor]\n"])
def test_a_services_own_keys_win_over_the_shared_ones(read, header):
    shared = 'env_file = "shared.env"\nenv = { B = 2, C = 2, D = 2 }\numask = "027"\n'
    own = 'env_file = ["own.env"]\nenv.D = 4\numask = "000"\non_failure = "own"\n'
    config = read(
        f'{header}{shared}on_failure = "alert"\n{PROGRAM}{own}[worker.w]\nhandler = "m:f"',
        {"shared.env": "A=1\nB=1\nC=1\nD=1\n", "own.env": "C=3\nD=3\n"},
    )
    program, worker = config.programs["p"], config.workers["w"]
    assert program.env == {"A": "1", "B": "2", "C": "3", "D": "4"}
    assert worker.env == {"A": "1", "B": "2", "C": "2", "D": "2"}
    assert (program.umask, program.on_failure) == (0, ("own",))
    assert (worker.umask, worker.on_failure) == (0o27, ("alert",))


ENV_FILE = """\
# A comment
export PLAIN=a b  # another

SPACED = 1
EMPTY=
URL=postgresql://u:p#x@h/db?a=b
LINES="one\\ntwo
three"
LITERAL='${PLAIN} $HOME'
ESCAPED="pa\\$\\$ \\${PLAIN} \\\\${OUTER}"
BUILT="${PLAIN}/${OUTER}/${UNSET:-é}"
"""


@pytest.mark.parametrize("text", [ENV_FILE, "\ufeff" + ENV_FILE.replace("\n", "\r\n").rstrip()])
def test_an_env_file_is_read_as_people_write_it(read, monkeypatch, text):
    monkeypatch.setenv("OUTER", "o")
    assert read(PROGRAM + 'env_file = ".env"', {".env": text}).programs["p"].env == {
        "PLAIN": "a b",
        "SPACED": "1",
        "EMPTY": "",
        "URL": "postgresql://u:p#x@h/db?a=b",
        "LINES": "one\ntwo\nthree",
        "LITERAL": "${PLAIN} $HOME",
        "ESCAPED": "pa$$ ${PLAIN} \\o",
        "BUILT": "a b/o/é",
    }


@pytest.mark.parametrize("line", ["hunter2", "B: hunter2", 'B="hunter2', "B=hunter2${NOT_SET}"])
def test_a_bad_line_of_an_env_file_is_numbered_and_never_quoted(read, line):
    with pytest.raises(ConfigError, match=r"program.p.env_file: .*/\.env, line 3: ") as caught:
        read(PROGRAM + 'env_file = ".env"', {".env": f"A=1\n\n{line}\n"})
    assert "hunter2" not in caught.value.message


def test_variables_come_from_the_shared_keys_and_from_a_services_env_file(read, tmp_path):
    config = read(
        'env_file = ".env"\nenv.HOST = "${NAME}.test"\n[supervisor]\nstate_dir = "${NAME}"\n'
        '[program.p]\ncommand = "serve ${HOST}:${PORT}"\nenv_file = "${NAME}.env"',
        {".env": "NAME=shop", "shop.env": "PORT=81"},
    )
    assert config.programs["p"].command == ("serve", "shop.test:81")
    assert config.state_dir == find_state_dir(config.path) == tmp_path / "shop"


def test_another_user_is_not_given_the_token_of_a_shared_env_file(read):
    config = read(
        'env_file = ".env"\n[supervisor]\ntoken = "${TOKEN}"\n'
        f'{PROGRAM}[program.other]\ncommand = "true"\nuser = "nobody"\n'
        '[program.trusted]\ncommand = "su app"\nenv.TOKEN = "${TOKEN}"',
        {".env": "TOKEN=secret\nMODE=live"},
    )
    assert config.programs["other"].env == {"MODE": "live"}
    assert config.programs["p"].env == config.programs["trusted"].env
    assert config.programs["p"].env == {"TOKEN": "secret", "MODE": "live"}
