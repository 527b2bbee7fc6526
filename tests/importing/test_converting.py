"""What `import` writes, lists and refuses."""

import math
import re
import shlex
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st
from supervisor.options import ServerOptions

from harness.damage import examples
from supervisord_lite.supervisor import ConfigError
from supervisord_lite.supervisor.cli import main
from supervisord_lite.supervisor.config import load
from supervisord_lite.supervisor.importing import convert

FILES = Path(__file__).parent / "files"
SAMPLES = sorted([*FILES.glob("*/supervisord.conf"), *FILES.glob("*/Procfile*")])
PROGRAM = "[program:p]\ncommand=run\n"
VARIABLES = {"APP_USER": "u", "QUEUES": "a b", "WORKERS": "2", "PORT": "80", "A": "outer"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (VARIABLES | {"START_SCREEN": "true", "START_RECORDER": "0"}).items():
            patch.setenv(name, value)
        yield tmp_path_factory.mktemp("importing")


def imported(folder, text, name="supervisord.conf"):
    """The configuration, and the notes."""
    (folder / name).write_bytes(text.encode())
    draft = convert(folder / name)
    (folder / "out.toml").write_text(draft.text())
    try:
        return load(folder / "out.toml"), "\n".join(draft.notes)
    except ConfigError as error:
        pytest.fail(f"it wrote a bad file: {error}")


def test_the_policies_are_carried_over(folder):
    config, _ = imported(
        folder,
        f"{PROGRAM}autorestart=TRUE\nstartsecs=5\nstartretries=9\nexitcodes=0,2\nautostart=no\n"
        "stopsignal=2\nstopwaitsecs=%(ENV_PORT)s\nstopasgroup=yes\n"
        "[program:first]\ncommand=run\npriority=-1\nstartsecs=0",
    )
    first, program = config.programs.values()
    assert (first.restart.when, first.restart.max_restarts) == ("on-failure", math.inf)
    assert (program.restart.when, program.restart.max_restarts) == ("always", 9)
    assert (program.ready.after, program.restart.backoff.reset_after) == (5, 0)
    assert (program.ok_exit_codes, program.autostart) == ((0, 2), False)
    assert (program.stop.signal, program.stop.timeout, program.stop.group) == (signal.SIGINT, 80, 1)


@pytest.mark.parametrize(
    ("more", "note"),
    [
        ("stdout_logfile=/var/log/p.log", "[program:p] stdout_logfile: both streams go to"),
        ("autorestrat=true", "[program:p] autorestrat: supervisord ignores it too"),
        ("command=run\u00a0it", "command: it holds a no-break space"),
        ("priority=1", "[program:p] priority: it sets the order"),
        ("killasgroup=false", "killasgroup: all that a program has started"),
        ("startsecs=%(ENV_WORKERS)s", "%(ENV_WORKERS)s can't stay a variable"),
        ("environment=A=b*", "A ends before '*'"),
        ("environment=A=b#c", "a # outside quotes"),
        ("  user=app", "command: as under supervisord, the indented user= is a part of it"),
        ("[eventlistener:mem]\ncommand=memmon", "[eventlistener:mem]: event listeners are not"),
        ("[fcgi-program:f]\n[group:g]\nprograms=f", "[group:g] programs: none of them"),
        ("[inet_http_server]\npassword=hunter2", "[inet_http_server]: set `listen`"),
        ("[Program:q]\ncommand=run", "[Program:q]: supervisord ignores this section"),
        ("[group:p]\nprograms=p", "'p' is taken, so it is 'p-group'"),
        ("[include]\nfiles=none/*.conf", "nothing matches none/*.conf"),
        ("[include]\nfiles=*.conf", "supervisord ignores one in an included file"),
        ("[supervisord]\nnodaemon=true\numask=077", "umask: supervisord ignores it too"),
    ],
)
def test_what_is_not_carried_over_is_listed(folder, more, note):
    _, notes = imported(folder, PROGRAM + more)
    assert note in notes
    assert "hunter2" not in notes


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "nothing to run"),
        ("[supervisord]\n[include]\nfiles=none/*", "no [program:NAME] section; [include] files"),
        ("command=run\n" + PROGRAM, "line 1 of supervisord.conf comes before any [section]"),
        (PROGRAM + "{% if node %}", "line 3 of supervisord.conf can't be read: this is a template"),
        ("[program:p]\nuser=a", "[program:p] command: it is missing"),
        ('[program:p]\ncommand=sh -c "a ; b"', "a ; or # after a space starts a comment"),
        ("[program:p]\ncommand=date +%s", "write %% for a %"),
        ("[program:p]\ncommand=%(there)s", "%(there)s can't be expanded"),
        (PROGRAM + "environment=A=1,URL=a@b/c", "after URL, it is not like"),
        (PROGRAM + "numprocs=two", "numprocs: 'two' is not a whole number"),
        (PROGRAM + "autorestart=%(ENV_NOT_SET)s", "it needs the value of NOT_SET"),
        (PROGRAM + "[group:g]\nprograms=q", "there is no [program:q]"),
        ("services:\n  web: x", "line 1: it is not a Procfile's NAME: COMMAND"),
        ("web: serve \\\n  --port 1", "line 1: a Procfile's command can't span lines"),
        ("web: a\0", "NUL"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(folder, text, problem):
    (path := folder / "supervisord.conf").write_text(text)
    result = CliRunner().invoke(main, ["import", str(path)])
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"error: {path}: ")
    assert problem in result.stderr


def test_a_procfiles_odd_lines_are_listed(folder):
    config, notes = imported(folder, "web: old\nweb = typo\nweb: new", "Procfile")
    assert (config.programs["web"].command, config.programs["web"].env) == (
        ("new",),
        {"PORT": "80"},
    )
    assert config.programs["web"].directory == str(folder)
    assert "line 2 'web = typo': it is not NAME: COMMAND" in notes
    assert "line 3 web: it replaces an earlier line" in notes


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.parent.name)
def test_a_file_saved_on_windows_gives_the_same(folder, sample):
    text = sample.read_text().replace("conf.d/*", f"{sample.parent}/conf.d/*")
    text = text.replace(f"%(here)s/{sample.parent}", str(sample.parent))
    saved = "\ufeff" + text.rstrip().replace("\n", "\r\n")
    assert imported(folder, saved, sample.name) == imported(folder, text, sample.name)


def test_what_is_not_carried_over_also_goes_to_standard_error(folder):
    (path := folder / "supervisord.conf").write_text(
        "[program:p]\ncommand=p\nstdout_logfile=/p.log"
    )
    result = CliRunner().invoke(main, ["import", str(path)])
    assert result.stderr.count("note: ") == result.stdout.count("# - ") == 3


PIECES = st.sampled_from(
    [
        *("a", "b1", " ", " ", "é", "=", ",", '"', "'", "\\", "$", "${", "}", ";", "#", "\n  "),
        *("%%", "%", "%(here)s", "%(program_name)s", "%(process_num)02d", "%(ENV_PORT)s"),
        *("%(ENV_A)s", '"x y"', "\x7f", "\x1b"),
    ]
)
TEXT = st.lists(PIECES, max_size=6).map("".join)


def as_supervisord_reads(path):
    options = ServerOptions()
    options.here = str(path.parent)
    try:
        groups = options.read_config(str(path)).process_group_configs
        found = [one for group in groups for one in group.process_configs]
        return [(tuple(shlex.split(one.command)), one.environment) for one in found]
    except ValueError:
        return None


@examples(4)
@given(command=TEXT, value=TEXT, quote=st.sampled_from(['"', "'", ""]), count=st.integers(1, 2))
@example(command="", value="$$%(ENV_PORT)s", quote='"', count=1)
def test_any_command_and_environment_are_refused_or_read_as_supervisord_does(
    folder, command, value, quote, count
):
    text = (
        f"[supervisord]\n[program:p]\ncommand=run {command}\nenvironment=A={quote}{value}{quote}\n"
        f"numprocs={count}\nprocess_name=p%(process_num)d\n"
    )
    try:
        config, _ = imported(folder, text)
    except ConfigError:
        # supervisord takes a stray % for a format, and puts all its variables there.
        has_stray_percent = "%" in re.sub(r"%%|%\(\w+\)(s|02d)", "", text)
        assert has_stray_percent or as_supervisord_reads(folder / "supervisord.conf") is None
    else:
        ours = [(p.command, p.env) for p in config.programs.values() for _ in range(p.processes)]
        assert as_supervisord_reads(folder / "supervisord.conf") in (ours, None)


@examples(2)
@given(sample=st.sampled_from(SAMPLES), data=st.data())
def test_a_damaged_file_is_refused_or_gives_a_valid_configuration(folder, sample, data):
    text = sample.read_text()
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.integers(0, 30))
    damage = data.draw(st.text("[]:=%-09 \n\t\x0c\u2028²", max_size=3))
    (path := folder / sample.name).write_text(text[:start] + damage + text[end:])
    try:
        (folder / "out.toml").write_text(convert(path).text())
    except ConfigError as error:
        assert re.fullmatch(rf"{path}: [^\n]+", error.message)
        return
    try:
        assert load(folder / "out.toml").programs
    except ConfigError as error:  # only at the start is it known what a variable holds
        assert "${" in (folder / "out.toml").read_text()
        assert re.search(r"is not set|\.(processes|autostart): ", error.message)
