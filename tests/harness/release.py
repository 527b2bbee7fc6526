"""The first release, from the checkout's history."""

import io
import subprocess
import tarfile

from .node import ROOT
from .support import need

RELEASE = "10a9e9d"


def extract(folder, *paths):
    command = ["git", "archive", RELEASE, *paths]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False).stdout
    need(archive, f"the commit {RELEASE} in the checkout's history")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder)


def install(folder):
    """With that folder first in PYTHONPATH, the launcher runs the release's code."""
    extract(package := folder / "supervisord_lite", "runtime", "supervisor")
    (package / "__init__.py").touch()
    return folder
