"""A throw-away PostgreSQL on a loopback port."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import psycopg

from .support import alive, free_port, signal_all, wait_for


def find_binaries():
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self, binaries, *options, host="127.0.0.1", parent=None, standby_of=None):
        """Its files are kept under `parent`. Another `host` is for a network of the test's own."""
        self.host, self.port = host, free_port()
        self.url = f"postgresql://tester@{host}:{self.port}/postgres"
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-", dir=parent))
        self._binaries = binaries
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self._options = [f"-h {host} -p {self.port} -k ''", *options]
        if self._user:
            shutil.chown(self.folder, self._user)
        if standby_of:
            self.follow(standby_of)
            return
        self._run("initdb", "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        with (self.folder / "data" / "pg_hba.conf").open("a") as rules:
            rules.write(f"host all all {host}/24 trust\n")
        self.start()

    def settings(self):
        """For a node's [supervisor] table: a fresh schema, which nodes with these share."""
        return {"store": self.url, "schema": f"test_{uuid.uuid4().hex}"}

    def new_database(self, options=""):
        """Returns its URL."""
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def execute(self, sql):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def reconfigure(self, name, value):
        self.execute(f"ALTER SYSTEM SET {name} = '{value}'")
        self.execute("SELECT pg_reload_conf()")
        wait_for(lambda: self.execute(f"SHOW {name}") == [(value,)])

    def dump(self, schema):
        command = self._binaries / "pg_dump", "--schema", schema, self.url
        lines = subprocess.check_output(command, text=True).splitlines()
        return [line for line in lines if not line.startswith("\\")]  # those hold a random key

    def start(self):
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", " ".join(self._options))

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    def crash(self):
        """As `stop`, though some of its processes are frozen. They do nothing more."""
        postmaster, *others = processes = self.processes()
        signal_all(processes, signal.SIGSTOP)
        signal_all(others, signal.SIGKILL)
        postmaster.send_signal(signal.SIGQUIT)  # so that it frees its shared memory
        postmaster.resume()
        wait_for(lambda: not alive(postmaster.pid), what="PostgreSQL's end")

    def follow(self, primary):
        """Throws its data away, and starts as a standby of that server."""
        shutil.rmtree(self.folder / "data", ignore_errors=True)
        self._run("pg_basebackup", "-d", primary.url, "-R", "--checkpoint=fast", "--no-sync")
        self.start()
        streaming = "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"
        wait_for(lambda: primary.execute(streaming), what="the standby to catch up")

    def promote(self):
        self._run("pg_ctl", "promote", "-w")

    def processes(self):
        """The postmaster comes first."""
        postmaster = psutil.Process(self.pid)
        return [postmaster, *postmaster.children()]

    @property
    def pid(self):
        return int((self.folder / "data" / "postmaster.pid").read_text().split()[0])

    @property
    def is_gone(self):
        return not (self.folder / "data" / "postmaster.pid").exists()

    def close(self):
        if not self.is_gone:
            self.stop()
        shutil.rmtree(self.folder)

    def _run(self, program, *args):
        subprocess.run(
            [self._binaries / program, "-D", "data", *args],
            cwd=self.folder,
            user=self._user,
            check=True,
            stdout=subprocess.DEVNULL,
        )
