"""A supervisor in a folder of its own, started by the real launcher."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import httpx_sse

from .support import free_port, wait_for

ROOT = Path(__file__).parents[2]
LAUNCHER = ROOT / "bin" / "supervisord-lite"
TOKEN = "test-token"
ENV = {"SUPERVISORD_LITE_VENV": sys.prefix, "PYTHONPATH": str(ROOT / "tests" / "handlers")}


class Sse(NamedTuple):
    id: int
    event: str
    data: Any


def run_cli(*args, cwd, env=None, timeout=60, **options):
    return subprocess.run(
        [LAUNCHER, *map(str, args)],
        cwd=cwd,
        env=os.environ | ENV | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **options,
    )


def parse_events(response):
    for event in httpx_sse.EventSource(response).iter_sse():
        yield Sse(int(event.id), event.event, json.loads(event.data))


def shown(events):
    """The data that a client who obeys rewinds has, without the terminal event's."""
    kept = []
    for event in list(events)[:-1]:
        if event.event == "rewind":
            kept = [one for one in kept if one.id < event.data["from"]]
        else:
            kept.append(event)
    return [event.data for event in kept]


class Node:
    """`config` is the TOML after [supervisor], and `settings` the keys of that table.

    Modules in tests/handlers can be imported. `files` are written beside the configuration.
    """

    handlers = ENV["PYTHONPATH"]

    def __init__(
        self, folder, config, *, settings=None, files=None, env=None, wrapper=(), host="127.0.0.1"
    ):
        self.folder = folder
        self.env = env or {}
        self.wrapper = wrapper  # a command that runs the launcher, such as faketime
        self.process = None
        self.url = f"http://{host}:{free_port()}"
        self.settings = {"token": TOKEN, **(settings or {})}
        if "[worker" in config:
            self.settings.setdefault("listen", self.url.removeprefix("http://"))
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {TOKEN}"},
            timeout=60,
            trust_env=False,
            verify=False,  # there is no TLS here, and loading certificates is slow
            limits=httpx.Limits(max_connections=None),
        )
        folder.mkdir(parents=True, exist_ok=True)
        self.configure(config)
        for name, text in (files or {}).items():
            (folder / name).write_text(textwrap.dedent(text))

    def configure(self, config):
        settings = {key: value for key, value in self.settings.items() if value is not None}
        head = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        text = f"[supervisor]\n{head}\n{textwrap.dedent(config)}"
        (self.folder / "supervisord-lite.toml").write_text(text)

    def launch(self):
        """Starts its process, and does not wait."""
        with (self.folder / "supervisor.log").open("ab") as log:
            self.process = subprocess.Popen(
                [*self.wrapper, LAUNCHER, "run"],
                cwd=self.folder,
                env=os.environ | ENV | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def start(self, ready=True):
        """Waits until it has started and, if `ready`, until /readyz says so."""
        starts = self.log.count("try: ")
        self.launch()
        wait_for(lambda: self.log.count("try: ") > starts or self.process.poll() is not None)
        assert self.process.poll() is None or self.log.count("try: ") > starts, self.log
        if ready and self.settings.get("listen") not in (None, "off"):
            wait_for(lambda: self.http.get("/readyz").is_success, what="/readyz")
        return self

    def stop(self, number=signal.SIGTERM):
        """Returns its exit status."""
        self.process.send_signal(number)
        return self.process.wait(60)

    def step_clock(self, seconds):
        """From its next start on, its wall clock is off by that much."""
        skewed = f"import time; real = time.time; time.time = lambda: real() + {seconds}"
        (self.folder / "sitecustomize.py").write_text(skewed)
        self.env["PYTHONPATH"] = f"{self.folder}:{self.handlers}"

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        self.http.close()
        if self.process and self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    @property
    def log(self):
        path = self.folder / "supervisor.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def cli(self, *args, **options):
        return run_cli(*args, cwd=self.folder, env=self.env, **options)

    def rows(self, name=None):
        """`status`, by path. It asks the control socket, which is quicker than the command."""
        from supervisord_lite.supervisor.cli.remote import call

        config = self.folder / "supervisord-lite.toml"
        return {row["path"]: row for row in call(config, "status", name=name, history=bool(name))}

    def wait_row(self, path, **fields):
        """Waits until the row has these values, or values that pass these functions."""

        def matching():
            row = self.rows().get(path)
            ok = row and all(w(row[k]) if callable(w) else row[k] == w for k, w in fields.items())
            return ok and row

        return wait_for(matching, what=f"{path} to have {fields}")

    def post(self, session, message=None, headers=None, **params):
        """`session` is "worker/name"."""
        content = json.dumps(message)
        return self.http.post(
            f"/sessions/{session}", content=content, headers=headers, params=params
        )

    def send(self, session, message=None, **params):
        """Returns the run's id."""
        response = self.post(session, message, **params)
        assert response.status_code == 202, response.text
        return response.json()["run"]

    def ask(self, session, message=None, **params):
        response = self.post(session, message, wait=1, **params)
        assert response.status_code == 200, response.text
        return response.json()["result"]

    def get(self, path, **params):
        """The JSON at /sessions/PATH."""
        response = self.http.get(f"/sessions/{path}", params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, session, message=None, **params):
        """Sends a message, and yields the run's events as they come."""
        return self._events("POST", f"/sessions/{session}", {}, params, json.dumps(message))

    def events(self, session, after=None, **params):
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        return self._events("GET", f"/sessions/{session}/events", headers, params, None)

    def signal(self, session, name, value=None, **params):
        url = f"/sessions/{session}/signals/{name}"
        return self.http.post(url, content=json.dumps(value), params=params)

    def wait_run(self, session, run, status):
        """The run, once it has that status."""

        def matching():
            found = self.get(f"{session}/runs/{run}")
            assert found["status"] == status or found["last_id"] is None, found
            return found["status"] == status and found

        return wait_for(matching, what=f"the run to be {status}")

    def lines(self, name):
        """Those that handlers have noted in the file."""
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def touch(self, name):
        """Opens a gate that a handler waits at."""
        (self.folder / name).touch()

    def wait_file(self, name):
        """Its text, once it has some."""
        path = self.folder / name
        return wait_for(lambda: path.exists() and path.read_text(), what=name)

    def _events(self, method, path, headers, params, content):
        headers["Accept"] = "text/event-stream"
        with self.http.stream(method, path, headers=headers, params=params, content=content) as r:
            assert r.is_success, r.read()
            if r.status_code != 204:
                yield from parse_events(r)
