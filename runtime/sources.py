"""For `run --reload`: a worker process notes each file of the application's that it loads.

An audit hook sees them all, whether they are imported at the start, during a run or by a path, and
also one that fails to compile. The notes go to a file, so that a process that dies leaves them.
"""

import contextlib
import json
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

type Stamp = tuple[int, int] | None

_LIBRARIES = tuple(
    spelling + os.sep
    for folder in (sysconfig.get_path("stdlib"), str(Path(__file__).parent))
    for spelling in (folder, os.path.realpath(folder))
)


def stamp_of(path: str) -> Stamp:
    """It differs once the file has been edited, replaced or deleted."""
    try:
        found = Path(path).stat()
    except OSError, ValueError:
        return None
    return found.st_mtime_ns, found.st_size


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_application_file(path: str) -> bool:
    return not path.startswith(_LIBRARIES) and not is_installed(path)


def note_in(notes: str) -> None:
    """From now on, adds a line of JSON to that file for each source: its path and its stamp."""
    seen = set[str]()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "compile":
            path = arguments[1]
        elif event == "exec":  # a module whose bytecode is cached is not compiled
            path = getattr(arguments[0], "co_filename", None)
        else:
            return
        if not isinstance(path, str) or path in seen or not path.endswith(".py"):
            return
        seen.add(path)
        if not is_application_file(path):
            return
        with contextlib.suppress(OSError), Path(notes).open("a") as file:
            file.write(json.dumps([str(Path(path).absolute()), stamp_of(path)]) + "\n")

    sys.addaudithook(audit)
