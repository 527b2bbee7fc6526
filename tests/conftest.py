import contextlib
import itertools
import shutil
import signal

import pytest
from hypothesis import settings

from harness import ROOT, Node, need
from harness.postgres import Postgres, find_binaries

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
# For `bin/chaos parsers`, which gives it a seed.
settings.register_profile("long", deadline=None, database=None, max_examples=2000)
settings.load_profile("seeded")
# A shell's background job ignores INT, and so would every command that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

_SIGNS_OF_A_BUG = (
    "internal error",
    "Exception in callback",
    "never retrieved",
    "Exception in ASGI",
)


@pytest.fixture
def make_node(tmp_path):
    """Makes a Node that is not started yet. It is killed after the test, and its log checked."""
    nodes, numbers = [], itertools.count()

    def make(config, folder=None, **options):
        nodes.append(Node(folder or tmp_path / f"node{next(numbers)}", config, **options))
        return nodes[-1]

    yield make
    for node in nodes:
        node.close()
        print(f"--- {node.folder}\n{node.log[-6000:]}")
    for node in nodes:
        assert not [sign for sign in _SIGNS_OF_A_BUG if sign in node.log], node.log[-6000:]


@pytest.fixture
def launch(make_node):
    """Makes a Node and starts it."""
    return lambda config, ready=True, **options: make_node(config, **options).start(ready)


@pytest.fixture
def example(make_node):
    """Starts a copy of a folder of examples/, on its own configuration."""

    def start(name):
        node = make_node("[worker.placeholder]")
        ignored = shutil.ignore_patterns(".*")
        shutil.copytree(ROOT / "examples" / name, node.folder, dirs_exist_ok=True, ignore=ignored)
        node.env["PORT"] = str(node.http.base_url.port)
        node.start()
        token = (node.folder / ".supervisord-lite" / "token").read_text()
        node.http.headers["Authorization"] = f"Bearer {token}"
        return node

    return start


@pytest.fixture(scope="session")
def postgres():
    """Shared between tests, so never stop it: make a Postgres of your own for that."""
    with contextlib.closing(Postgres(need(find_binaries(), "PostgreSQL's initdb"))) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def either_store(request):
    """Settings for a node, once for each store."""
    return request.getfixturevalue("postgres").settings() if request.param == "postgres" else {}
