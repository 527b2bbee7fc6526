"""`check` and `run` agree."""

import json

import pytest
from supervision.tools import puppet, running, worker


def warnings_in(text):
    return [line.partition("warning: ")[2] for line in text.splitlines() if "warning: p" in line]


DOUBTS = {
    "echo --bind :$PORT": "$PORT is passed on as it is; write ${PORT}",
    "echo a 2>/dev/null": "'2>/dev/null' is an argument",
    "echo a && echo b": "'&&' is an argument",
    "echo $(hostname)": "'$(hostname)' is an argument",
    "cat ~/notes": "'~/notes' is an argument",
    "MODE=prod app": "'MODE=prod' sets nothing; move it to `env`",
    "./not-executable": "is not executable",
    "./from-windows": r"can't find '/bin/sh\r'",
    "no-such-tool": "can't find 'no-such-tool'",
}


def test_both_warn_of_a_command_that_will_not_do_what_it_says(make_node):
    config = "".join(
        f"[program.p{number}]\ncommand = {json.dumps(command)}\nautostart = false\n"
        for number, command in enumerate(DOUBTS)
    )
    node = make_node(config + puppet("path", 'env.PATH = "/opt/bin:$PATH:/bin"'))
    (node.folder / "not-executable").write_text("#!/bin/sh\n")
    (node.folder / "from-windows").write_bytes(b"#!/bin/sh\r\n")
    (node.folder / "from-windows").chmod(0o755)
    checked = node.cli("check")
    assert checked.returncode == 0
    expected = [*DOUBTS.values(), "$PATH is passed on as it is; write ${PATH}"]
    for warning, words in zip(warnings_in(checked.stderr), expected, strict=True):
        assert words in warning
    assert warnings_in(node.start().log) == warnings_in(checked.stderr)


@pytest.mark.parametrize(
    "keys",
    [
        "command = \"sh -c 'sleep ${SECONDS:-600} & wait $PID > /dev/null'\"",
        "command = \"env A=1 bash -lc 'exec sleep $((600 + UID))'\"",
        'command = "tool"\nenv.PATH = "bin:/bin"',
    ],
)
def test_neither_warns_of_one_that_will(make_node, keys):
    node = make_node(f"[program.p]\n{keys}")
    (node.folder / "bin").mkdir()
    (node.folder / "bin" / "tool").write_text("#!/bin/sh\nexec sleep 600")
    (node.folder / "bin" / "tool").chmod(0o755)
    assert node.cli("check", "-c", node.folder / "supervisord-lite.toml").stderr == ""
    assert running(node.start(), "/p")
    assert not warnings_in(node.log)


HANDLER = "def handle(ctx, message): return 1\n"


@pytest.mark.parametrize(
    ("module", "code", "loads"),
    [
        ("app", "import os; os.environ['SUPERVISORD_LITE_INDEX']", True),
        ("app", "import sys; 1 / sys.flags.optimize", True),
        ("click", "", True),  # the command line has a module of that name, and workers do not
        ("queue", "", False),
        ("app", "import sys; sys.exit()", False),
    ],
)
def test_a_handler_loads_under_both_or_neither(make_node, module, code, loads):
    config = worker("w", f"{module}:handle", "restart.max_restarts = 0", "env.PYTHONOPTIMIZE = 1")
    node = make_node(config, files={f"{module}.py": HANDLER + code})
    assert node.cli("check").returncode == (0 if loads else 2)
    node.start(ready=False).wait_row("/w", state="running" if loads else "failed")


def test_an_import_that_needs_a_dependency_is_only_a_warning(make_node):
    config = worker("w", "app:handle", 'depends_on = ["p"]') + puppet("p")
    node = make_node(config, files={"app.py": HANDLER + "open('journal').close()"})
    checked = node.cli("check")
    assert (checked.returncode, "it may need its depends_on to be running" in checked.stderr) == (
        0,
        True,
    )
    assert node.start().ask("w/s") == 1
