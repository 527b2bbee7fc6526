"""Follows a page of the manual as a reader would: in one folder, with one shell.

Every code block must be one of two things.

A *file* has its name in a comment on its first line, such as `# agent.py`. It is saved under that
name, or appended to the file if the comment is `# add to NAME`.

A *transcript* is a `console` block. Each command after `$ ` is typed, and must succeed unless it
ends with `# fails`. The lines below it are all that may then appear in the terminal: its own, and
then those of background jobs. In them, `...` stands for any text, a time for any time, and a run's
id for the real one, also in later commands. An `sh` block is commands whose output is not read.

A reader takes time to type, and a test does not. So a server that is started as `... > x.log &` is
waited for, and a command that only looks is repeated until it shows what the page says.

At the end, every function in the page's Python files must have been called, and every other file
must have been used. So an example can't be added without being run.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import CodeType

from markdown_it import MarkdownIt

from .node import ROOT
from .support import free_port, wait_for

CONFIG = "supervisord-lite.toml"
_FILE = re.compile(r"(?:#|//|;|<!--) (add to )?([\w./-]*\.\w+|Dockerfile)(?: -->)?\n")
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_SERVER = re.compile(r"> (\S+\.log) &$")
_HAS_STARTED = re.compile("try: |Uvicorn running")
_ONLY_LOOKS = re.compile(r"cat |supervisord-lite (status|logs|stack|events|runs (list|show))\b")
_OWN_PORTS = re.compile(r"\b(?:8000|9911|9912)\b")
_RUN_ID, _TIME = r"\b[0-9a-f]{32}\b", r"\d{4}-\d\d-\d\d\s\d\d:\d\d:\d\dZ"
#: Whether these appear, and when, depends on the machine's speed.
_NOTICE = re.compile(r"(?m)^(bash: line \d+: +\d+ (Killed|Terminated)|the message is queued: ).*\n")


def blocks(page):
    return [
        one for one in MarkdownIt().parse(page.read_text()) if one.type in ("fence", "code_block")
    ]


class _Output:
    """Commands and background jobs each have one, so that their lines come in a fixed order."""

    def __init__(self, path):
        self.path = path
        path.touch()
        self._skipped = self._read = 0

    def unread(self):
        text = _NOTICE.sub("", self.path.read_text())
        self._read = len(text)
        return text[self._skipped :]

    def skip(self):
        """Moves past what `unread` last gave."""
        self._skipped = self._read


class Reader:
    """`venv` is where supervisord-lite is installed."""

    def __init__(self, scratch, env=None, venv=sys.prefix):
        self.folder = scratch / "project"
        self.folder.mkdir()
        self.files = {}  # by name, as the page has them
        self._unused, self._functions = set(), set()
        self._ports, self._ids = {}, {}
        self._status, self._calls = scratch / "status", scratch / "calls"
        self._calls.touch()
        self._foreground, self._background = _Output(scratch / "out"), _Output(scratch / "jobs")
        self.patience = 45  # seconds for which output may differ from the page's
        tools = Path(__file__).with_name("reader")
        self.env = os.environ | {
            "PATH": f"{venv}/bin:{os.environ['PATH']}",
            "PYTHONPATH": str(tools),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "SUPERVISORD_LITE_VENV": str(venv),
            "MANUAL_FOLDER": str(self.folder),
            "MANUAL_CALLS": str(self._calls),
            "CLONE": str(ROOT),
            "PORT": self.local("9911"),
            **(env or {}),
        }
        (self.folder / ".venv").symlink_to(venv)
        self._shell = subprocess.Popen(
            ["bash"],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.PIPE,
            text=True,
            bufsize=1,
            start_new_session=True,
        )
        print(f". '{tools}/stand_ins.sh'", file=self._shell.stdin)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()
        for log in self.folder.glob("*.log"):
            print(f"--- {log}\n{log.read_text()[-4000:]}")

    def local(self, text):
        """With this test's own ports, folder and runs in place of the page's."""

        def port(found):
            return self._ports.get(found[0]) or self._ports.setdefault(found[0], str(free_port()))

        text = _OWN_PORTS.sub(port, text).replace("0.0.0.0", "127.0.0.1")
        text = re.sub(_RUN_ID, lambda found: self._ids.get(found[0], found[0]), text)
        return text.replace("/srv/app", str(self.folder))

    def follow(self, page):
        for block in blocks(page):
            where = f"{page.name}, line {block.map[0] + 1}"
            if block.info == "console":
                assert block.content.startswith("$ "), f"{where} does not start with a command"
                for command, shown in _COMMAND.findall(block.content):
                    self.type(command, shown)
            elif block.info == "sh":
                for command in block.content.splitlines():
                    self.type(command)
            else:
                heading = _FILE.match(block.content)
                assert heading, f"{where} is neither a transcript nor a file with its name"
                self._save(heading[2], block.content, append=bool(heading[1]))

    def use(self, name):
        """The path of a file that no command uses, for a test that does."""
        self._unused.discard(name)
        return self.folder / name

    def untested(self):
        return self._unused | (self._functions - set(self._calls.read_text().splitlines()))

    def type(self, command, shown="..."):
        self._unused -= {name for name in self._unused if name in command}
        if command.startswith(("supervisord-lite", "python", "uvicorn")) or " run " in command:
            self._unused -= {CONFIG, *re.findall(r'"(.*?)"', self.files.get(CONFIG, ""))}
        if command.startswith("bin/supervisord-lite run"):
            self._run_until_ctrl_c(command)
            return
        if server := _SERVER.search(command):
            (log := self.folder / server[1]).write_text("")
        pattern, placeholders = self._pattern(shown)
        status, give_up_at = self._execute(command), time.monotonic() + self.patience
        while True:
            screen = self._foreground.unread() + self._background.unread()
            match, is_as_meant = (
                pattern.fullmatch(screen),
                bool(status) == command.endswith("# fails"),
            )
            if (match and is_as_meant) or time.monotonic() > give_up_at:
                break
            if _ONLY_LOOKS.match(command):
                self._foreground.skip()
                status = self._execute(command)
            elif not is_as_meant:
                break
            time.sleep(0.02)
        self._foreground.skip()
        self._background.skip()
        assert is_as_meant, f"$ {command}\n{screen}\nexit status {status}"
        assert match, f"$ {command}\n{screen}\nbut the page has\n{shown}"
        self._ids |= {name: match[f"id{name}"] for name in placeholders}
        if server:
            wait_for(lambda: _HAS_STARTED.search(log.read_text()), what=command)

    def _run_until_ctrl_c(self, command):
        """In a copy of the clone's launcher and examples."""
        self.type('ln -s "$CLONE/bin" . && cp -r "$CLONE/examples" .')
        self.type(f"exec {command} > example.log &")
        self.type("kill -INT $! && wait $!")

    def _save(self, name, text, *, append):
        text = self.files[name] = self.files[name] + "\n" + text if append else text
        if name == CONFIG and "[worker." in text and "[supervisor]" not in text:
            # It would listen on the default port. This table goes first, as pages append keys.
            text = text.replace("[worker.", '[supervisor]\nlisten = "127.0.0.1:9911"\n[worker.', 1)
        (self.folder / name).write_text(self.local(text))
        if name.endswith(".py"):
            self._functions |= {f"{name}:{one}" for one in _functions(compile(text, name, "exec"))}
        else:
            self._unused.add(name)

    def _execute(self, command):
        """Returns its exit status."""
        self._status.write_text("")
        if command.startswith("uvicorn"):
            command = command.replace("uvicorn", "uvicorn --port 8000")
        output = self._background if command.endswith("&") else self._foreground
        line = f"{{ {self.local(command)}\n}} < /dev/null &>> '{output.path}'"
        print(f"{line}; echo $? > '{self._status}'", file=self._shell.stdin)
        return int(wait_for(self._status.read_text, 90, what=command))

    def _pattern(self, shown):
        """Also gives the page's ids whose real ones are not yet known."""
        parts, placeholders = [], []
        for piece in re.split(rf"(\s*\.\.\.\s*|{_TIME}|{_RUN_ID}|\s+)", self.local(shown).strip()):
            if piece.strip() == "...":
                parts.append(".*")
            elif re.fullmatch(_TIME, piece):
                parts.append(_TIME)
            elif piece in placeholders:
                parts.append(f"(?P=id{piece})")
            elif re.fullmatch(_RUN_ID, piece) and piece not in self._ids.values():
                placeholders.append(piece)
                parts.append(f"(?P<id{piece}>{_RUN_ID})")
            else:
                parts.append(r"\s+" if piece.isspace() else re.escape(piece))
        return re.compile(rf"\s*{''.join(parts)}\s*", re.DOTALL), placeholders


def _functions(code):
    if not code.co_name.startswith("__annotate"):
        yield code.co_qualname
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _functions(inner)
