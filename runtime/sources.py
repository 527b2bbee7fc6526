"""For `run --reload`: records each of the application's source files that a worker loads.

An audit hook sees every file, whether it is imported at the start, during a run or by its path, and
even if it fails to compile. The list is written to a file, so that it survives the process's death.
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
    """Returns the file's mtime and size, which change when it is edited, replaced or deleted."""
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
    """From now on, appends the path and stamp of each loaded source file to `notes`, as JSON."""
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
