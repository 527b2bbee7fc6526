import contextlib
import sqlite3

import pytest

from harness.stores import open_store


@pytest.fixture
def reopen(either_store, tmp_path):
    """Opens the same store each time it is called."""
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(open_store(either_store, tmp_path)))


@pytest.fixture
def store(reopen):
    return reopen()


@pytest.fixture
def steps(monkeypatch):
    """Gets an item for each 100 steps of SQLite's virtual machine."""
    steps = []

    class Counting(sqlite3.Connection):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.set_progress_handler(lambda: steps.append(1), 100)

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Counting))
    return steps
