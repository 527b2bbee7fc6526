"""What supervisor/http/protocol.py needs of uvicorn beyond its public API.

If one of these fails after an upgrade of uvicorn, change that module to suit, and then this list.
"""

import asyncio
import inspect
import pkgutil
import re

import pytest
import uvicorn

from harness import ROOT

MODULE = "uvicorn.protocols.http.httptools_impl"
#: The methods that are overridden or called, with the parameters that they must be given.
METHODS = {
    "__init__": "config server_state app_state",
    "connection_lost": "exc",
    "connection_made": "transport",
    "data_received": "data",
    "on_body": "body",
    "on_headers_complete": "",
    "on_message_complete": "",
    "on_response_complete": "",
    "resume_writing": "",
    "shutdown": "",
}
#: The attributes that are read or set. Setting one that has gone would raise nothing.
ATTRIBUTES = {
    f"{MODULE}:HttpToolsProtocol": (
        "access_log app config cycle expect_100_continue flow headers logger loop parser "
        "server_state transport url"
    ),
    f"{MODULE}:RequestResponseCycle": (
        "chunked_encoding disconnected expected_content_length keep_alive message_event "
        "more_body response_started"
    ),
    "uvicorn.server:ServerState": "default_headers tasks",
    "uvicorn:Config": "loaded_app",
}


def changed(what):
    return f"uvicorn {uvicorn.__version__} has changed {what}; see supervisor/http/protocol.py"


def find(name):
    try:
        return pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        pytest.fail(changed(f"{name}, which is gone"))


@pytest.mark.parametrize("name", METHODS)
def test_its_protocol_has_the_method(name):
    parameters = inspect.signature(find(f"{MODULE}:HttpToolsProtocol.{name}")).parameters.values()
    required = [one.name for one in parameters if one.default is one.empty]
    assert required == ["self", *METHODS[name].split()], changed(f"the parameters of {name}")


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_its_classes_have_the_attributes(owner):
    missing = set(ATTRIBUTES[owner].split()) - set(find(owner).__static_attributes__)
    assert not missing, changed(f"{owner}, which no longer has {sorted(missing)}")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_no_data_stops_its_keep_alive_timer():
    config = uvicorn.Config(lambda: None, log_config=None)
    protocol = find(f"{MODULE}:HttpToolsProtocol")(config, find("uvicorn.server:ServerState")(), {})
    protocol.timeout_keep_alive_task = timer = asyncio.get_running_loop().call_later(60, print)
    protocol.data_received(b"")
    assert timer.cancelled(), changed("what data_received does with its keep-alive timer")


def test_no_other_module_imports_it():
    sources = [*ROOT.glob("supervisor/**/*.py"), *ROOT.glob("runtime/**/*.py")]
    importers = [p for p in sources if re.search(r"(import|from) uvicorn\b", p.read_text())]
    assert importers == [ROOT / "supervisor/http/protocol.py"]
