"""The command for a helper process of our own, such as the guardian or a forkserver."""

import sys
from pathlib import Path
from types import ModuleType

_START = """import sys
sys.path[:] = sys.argv[1:]
from {module} import main
main({numbers})"""


def helper_command(module: ModuleType, *numbers: int) -> list[str]:
    """Returns a command that calls the module's `main` with these numbers.

    The helper gets this process's `sys.path`, which an embedding application may have changed.
    """
    script = _START.format(module=module.__name__, numbers=", ".join(map(str, numbers)))
    return [sys.executable, "-P", "-c", script, *map(_absolute, sys.path)]


def _absolute(entry: str) -> str:
    """Makes a `sys.path` entry absolute, without resolving symbolic links.

    Each new worker can then follow a link such as `current` to the latest release.
    """
    try:
        return str(Path(entry).absolute()) if Path(entry).exists() else entry
    except FileNotFoundError:  # our working directory was deleted
        return entry
