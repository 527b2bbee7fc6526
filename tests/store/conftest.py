import contextlib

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
