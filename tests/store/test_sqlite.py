"""What is particular to a store that is one file."""

import contextlib
import resource
import shutil
import sqlite3
import subprocess
import time

import pytest

from harness import need
from harness.stores import batch, commit, message, open_store
from supervisord_lite.supervisor.sessions.rules import commands as do
from supervisord_lite.supervisor.store import sqlite_clock
from supervisord_lite.supervisor.store.port import StoreError

ECHO = '[worker.echo]\nhandler = "basics:echo"'
FAILING_FSYNC = """
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>
int fdatasync(int fd) { return unlink(FLAG) ? syscall(SYS_fdatasync, fd) : (errno = EIO, -1); }
int fsync(int fd) { return fdatasync(fd); }
"""


@pytest.fixture
def either_store():
    return {}


def test_a_message_that_was_refused_after_a_failed_fsync_stays_away(make_node, tmp_path):
    need(shutil.which("cc"), "a C compiler")
    flag, library = tmp_path / "fail", tmp_path / "failing.so"
    command = ["cc", "-shared", "-fPIC", f'-DFLAG="{flag}"', "-xc", "-", "-o", library]
    subprocess.run(command, input=FAILING_FSYNC, text=True, check=True)
    node = make_node(ECHO, env={"LD_PRELOAD": str(library)}).start()
    node.ask("echo/s", "first")
    flag.touch()
    assert "nothing was changed" in node.post("echo/s", "refused").json()["error"]["message"]
    node.kill()
    node.start()
    assert [run["message"] for run in node.get("echo/s/runs")["runs"]] == ["first"]


def test_a_wal_that_a_reader_let_grow_is_emptied_once_it_has_gone(store, tmp_path):
    wal, ids = tmp_path / "store.db-wal", iter(range(10**6))
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM batches")
        for _ in range(20):
            store.log.append([batch("w/a", next(ids), data=bytes(2**20))])
        assert wal.stat().st_size > 20 * 2**20
        assert store._writer.execute("PRAGMA busy_timeout").fetchone()[0] <= 100

    store._limited_until = 0  # it looks four times a second
    store.log.append([batch("w/a", next(ids))])
    assert wal.stat().st_size < 2**20


def test_a_backup_by_sqlites_own_tool_opens_as_a_store(store, tmp_path):
    commit(store, do.Accept([message("w/a")]))
    (tmp_path / "copy").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as reader:
        reader.execute("VACUUM INTO ?", [str(tmp_path / "copy" / "store.db")])
    with contextlib.closing(open_store({}, tmp_path / "copy")) as copy:
        assert copy.sessions.get(["w/a"]) == store.sessions.get(["w/a"])


def test_a_link_to_a_store_that_is_still_all_in_its_wal_opens(store, tmp_path):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "store.db").symlink_to(tmp_path / "store.db")
    with contextlib.closing(open_store({}, tmp_path / "linked")) as linked:
        assert linked.secret == store.secret


def test_with_no_descriptor_left_commits_go_on_and_a_read_says_why_it_fails(store):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    commit(store, do.Accept([message("w/a")]))
    # Not 0, with which `poll` would fail in other threads, such as the mock models' server.
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        commit(store, do.Accept([message("w/a")]))
        with pytest.raises(StoreError, match="limit on open files"):
            store.sessions.get(["w/a"])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert store.sessions.get(["w/a"])[0].pending == 2


def test_a_pause_between_reading_the_two_clocks_does_not_skew_the_stores(monkeypatch):
    pauses, real = iter([5]), sqlite_clock.seconds_since_boot
    monkeypatch.setattr(sqlite_clock, "seconds_since_boot", lambda: real() + next(pauses, 0))
    before, now = time.time(), sqlite_clock.Clock().now()
    assert now > before - 1
