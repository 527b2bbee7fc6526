"""Loaded by each Python that a page starts. Notes which of the page's functions are called."""

import os
import sys

_FOLDER, _CALLS = os.environ["MANUAL_FOLDER"], os.environ["MANUAL_CALLS"]
_TOOL = sys.monitoring.COVERAGE_ID


def _note(code, offset):
    folder, _, name = code.co_filename.rpartition("/")
    if folder == _FOLDER:
        with open(_CALLS, "a") as calls:  # noqa: PTH123 (importing pathlib would slow each command)
            calls.write(f"{name}:{code.co_qualname}\n")
    return sys.monitoring.DISABLE


sys.monitoring.use_tool_id(_TOOL, "manual")
sys.monitoring.register_callback(_TOOL, sys.monitoring.events.PY_START, _note)
sys.monitoring.set_events(_TOOL, sys.monitoring.events.PY_START)
