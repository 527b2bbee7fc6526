"""Linux namespaces of a test's own, so that its mounts, links and firewall never touch the host's.

They have no names. The kernel removes each, with all that is in it, once its last user has gone.
So even a test that is killed leaves nothing behind.
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from .support import need

_FLAGS = {"mnt": "CLONE_NEWNS", "net": "CLONE_NEWNET"}


def need_tools(*programs):
    for program in programs:
        need(shutil.which(program), program)


def run(*command, check=True, **options):
    """Returns True if it succeeded."""
    return not subprocess.run(list(map(str, command)), check=check, text=True, **options).returncode


@contextlib.contextmanager
def own_namespace(kind):
    """Moves this thread into a new "mnt" or "net" namespace, and gives the path of its file.

    The threads and processes that it starts meanwhile are there too.
    """
    need_tools("unshare")
    option = {"mnt": "--mount", "net": "--net"}[kind]
    is_allowed = run("unshare", option, "true", capture_output=True, check=False)
    need(is_allowed, f"root, to make a {kind} namespace")
    current, folder = Path("/proc/thread-self/ns", kind), Path.cwd()
    with current.open("rb") as before:
        os.unshare(getattr(os, _FLAGS[kind]))
        try:
            if kind == "mnt":
                run("mount", "--make-rprivate", "/")  # or new mounts could spread to the host
            else:
                run("ip", "link", "set", "lo", "up")
            yield current
        finally:
            os.unshare(os.CLONE_FS)  # a thread that shares its working directory may not leave
            os.setns(before)
            os.chdir(folder)
