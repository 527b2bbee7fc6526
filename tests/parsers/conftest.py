import contextlib

import pytest

from harness import Node

_CONFIG = '[worker.echo]\nhandler = "echo:echo"\nconcurrency = 4'
_HANDLER = """
from supervisord_lite.runtime import chat

def echo(ctx, request):
    yield chat.conversation.as_text(chat.messages(request))
"""


@pytest.fixture(scope="package", params=["sqlite", "postgres"])
def node(request, tmp_path_factory):
    """Its worker `echo` answers with the conversation that it was sent, as JSON."""
    settings = request.getfixturevalue("postgres").settings() if request.param == "postgres" else {}
    node = Node(tmp_path_factory.mktemp("node"), _CONFIG, settings=settings)
    (node.folder / "echo.py").write_text(_HANDLER)
    with contextlib.closing(node):
        yield node.start()
    assert "Traceback" not in node.log, node.log[-6000:]
