"""Starts a command as a service's user, with its variables and its umask."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from typing import Any

from supervisord_lite.runtime import kernel

from ..config import Config, Program, Worker
from ..config.environments import allowed_for, find_user
from .environment import inherited
from .lineage import Lineage


class Launcher:
    """Starts a service's commands. Any failure is an OSError with a message for the user."""

    def __init__(self, service: Worker | Program, node: Config, directory: str) -> None:
        self._service = service
        # Resolve links once, so that all these commands run in the release that is current now.
        self._directory = os.path.realpath(node.resolve(directory))
        if not os.path.isdir(self._directory):  # noqa: PTH112 (Path raises for a name that is too long)
            raise OSError(f"its directory, {self._directory}, does not exist")
        # A Python program would otherwise buffer its output, including the line that says it is
        # ready and the last lines before a crash.
        self._env = {"PYTHONUNBUFFERED": "1"} | allowed_for(service, inherited(), node)
        self._env["PWD"] = self._directory
        self._user = service.user if isinstance(service, Program) else None
        self._credentials = _credentials_for(self._user, self._env) if self._user else {}
        self.uid: int = self._credentials.get("user", os.geteuid())

    def start(
        self, command: Sequence[str], env: dict[str, str], output: int, lineage: Lineage, tag: int
    ) -> subprocess.Popen[bytes]:
        """Starts the command as the leader of a new session, and so of a new process group."""
        umask = self._service.umask
        try:
            with contextlib.suppress(OSError):
                # Only the pipe's owner can reopen it as /dev/stdout.
                os.fchown(output, self.uid, -1)
            with kernel.tagging(tag):  # setting the tag after the fork would rule out vfork
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=self._directory,
                    env=self._env | env | self._service.env,
                    umask=-1 if umask is None else umask,
                    start_new_session=True,
                    **self._credentials,
                )
        except OSError as error:
            who = f" as {self._user}" if self._user else ""
            raise OSError(f"can't run {command[0]!r}{who}: {error.strerror}") from None
        lineage.enter(tag, process.pid, output)
        return process


def _credentials_for(user: str, env: dict[str, str]) -> dict[str, Any]:
    """Returns Popen's arguments for running as `user`, and adds HOME, USER and LOGNAME to `env`."""
    entry = find_user(user)
    env.update(HOME=entry.pw_dir, USER=entry.pw_name, LOGNAME=entry.pw_name)
    if entry.pw_uid == os.geteuid():
        return {}
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": groups}
