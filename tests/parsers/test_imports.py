"""`import`, on files that are made up. tests/importing has the properties of real ones."""

import shlex

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from supervisor.options import ServerOptions

from harness.damage import examples, no_hang, stretched
from supervisord_lite.supervisor import ConfigError
from supervisord_lite.supervisor.config import load
from supervisord_lite.supervisor.importing import convert

CONF = """[supervisord]
environment=A="1"
[program:web]
command=serve "%(here)s" $HOME ; why
environment=B=2,C="%(program_name)s"
exitcodes=0,2
[group:all]
programs=web
"""
PROCFILE = "# why\nweb: serve --port $PORT; source x\nrelease: migrate now\n"

NAMES = st.from_regex(r"[a-z][a-z0-9_-]{0,8}", fullmatch=True)
COMMANDS = st.text("ab /.-=$#{}'\"\\%;|&é\t\x1b\x7f\u2028", min_size=1, max_size=20)
FLAGS = st.sampled_from(["true", "False", "yes", "OFF", "1", "0", "maybe", ""])
NUMBERS = st.integers(-1, 300).map(str) | st.sampled_from(["007", "1.5", "ten", ""])
POLICIES = st.fixed_dictionaries(
    {},
    optional={
        "autostart": FLAGS,
        "autorestart": FLAGS | st.just("Unexpected"),
        "stopasgroup": FLAGS,
        "startsecs": NUMBERS,
        "stopwaitsecs": NUMBERS,
        "exitcodes": st.lists(NUMBERS, max_size=3).map(",".join),
        "stopsignal": st.sampled_from(["TERM", "int", "SIGQUIT", "9", "USR1", "NOPE", "0"]),
        "umask": st.sampled_from(["022", "77", "0", "0o27", "0027", "999"]),
    },
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("imports")


def programs_in(path, content):
    """None if the file is refused, which must be in one line that names it."""
    path.write_bytes(content)
    try:
        path.with_name("out.toml").write_text(convert(path).text())
    except ConfigError as error:
        assert error.message.startswith(f"{path}: ") and "\n" not in error.message
        return None
    return load(path.with_name("out.toml")).programs


@given(st.dictionaries(NAMES, COMMANDS, min_size=1, max_size=3), st.sampled_from(["\n", "\r\n"]))
def test_a_procfiles_commands_reach_the_shell_as_they_were_written(folder, commands, newline):
    commands = {name: f"run {command}".strip() for name, command in commands.items()}
    text = newline.join(f"{name}: {command}" for name, command in commands.items())
    programs = programs_in(folder / "Procfile", text.encode())
    if any(command.endswith("\\") for command in commands.values()):
        assert programs is None
        return
    assert list(programs) == list(commands)
    for name, command in commands.items():
        words = programs[name].command
        assert words[1:] == ("-c", command) or words == tuple(shlex.split(command))


@examples(2)
@given(POLICIES)
@example({"umask": "0027"})
@example({"stopwaitsecs": "0", "startsecs": "0"})
def test_a_policy_that_supervisord_takes_is_carried_over(folder, keys):
    lines = "".join(f"{key}={value}\n" for key, value in keys.items())
    path = folder / "supervisord.conf"
    ours = programs_in(path, f"[supervisord]\n[program:p]\ncommand=run\n{lines}".encode())
    try:
        [[theirs]] = (
            g.process_configs for g in ServerOptions().read_config(str(path)).process_group_configs
        )
    except ValueError:
        return
    if theirs.startsecs < 0 or theirs.stopwaitsecs < 0 or theirs.stopsignal == 0:
        assert ours is None  # supervisord takes these, though they mean nothing
        return
    ours = ours["p"]
    when = {"RestartUnconditionally": "always", "RestartWhenExitUnexpected": "on-failure"}
    assert ours.restart.when == when.get(getattr(theirs.autorestart, "__name__", ""), "never")
    assert (ours.autostart, ours.ready.after or 0) == (theirs.autostart, theirs.startsecs)
    assert (ours.stop.signal, ours.stop.timeout) == (theirs.stopsignal, theirs.stopwaitsecs)
    assert (ours.stop.group, list(ours.ok_exit_codes)) == (theirs.stopasgroup, theirs.exitcodes)
    assert theirs.umask in (None, ours.umask)


@given(st.sampled_from([CONF, PROCFILE]), st.binary(max_size=8), st.integers(0, len(CONF)))
@example(CONF, b" more", len(CONF))  # an indented line becomes a part of a name
def test_a_file_with_stray_bytes_is_refused_or_has_programs(folder, text, stray, place):
    content = text[:place].encode() + stray + text[place:].encode()
    assert programs_in(folder / "file", content) != {}


@examples(0.1)
@given(stretched(st.sampled_from([CONF, PROCFILE]), extra=' \n%(;,"$a'))
def test_no_long_file_makes_it_hang(folder, text):
    with no_hang():
        assert programs_in(folder / "file", text.encode()) != {}
