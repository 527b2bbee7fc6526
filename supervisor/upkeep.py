"""Recreates what is deleted from a running node's state folder, as by a cleaner of /tmp.

Once a second it checks the change times of the folder and the token file. If they have changed, it
restores any missing subfolder, lock, token file, socket or link. The store checks its own files,
because it has to do so before each commit is acknowledged.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path

from .core.errors import StartError
from .folder import FolderTaken, StateFolder, identity_of

log = logging.getLogger("supervisord_lite")

_CHECK_EVERY = 1.0  # seconds
_TIMESTAMP_RESOLUTION = 2.0  # seconds; some file systems have timestamps this coarse

type Server = Callable[[], AbstractAsyncContextManager[object]]


class _Socket:
    def __init__(self, path: Path, server: Server) -> None:
        self._path = path
        self._server = server
        self._identity: str | None = ""
        self.serving = AsyncExitStack()

    async def make_if_missing(self) -> None:
        if identity_of(self._path) != self._identity:
            await self.serving.aclose()
            await self.serving.enter_async_context(self._server())
            self._identity = identity_of(self._path)


class Upkeep:
    def __init__(self, folder: StateFolder, usual_place: Path | None) -> None:
        """`usual_place` is given if the state folder is kept outside the releases.

        It is the configured path inside the release, where a link to the folder is maintained.
        """
        self.token: str | None = None  # the node's token, if the folder stores it
        self._folder = folder
        self._usual_place = usual_place
        self._sockets: list[_Socket] = []
        self._lock = asyncio.Lock()
        self._link()

    async def serve(self, path: Path, server: Server) -> None:
        """`server` makes the socket at that path, and serves it while its context lasts."""
        await (socket := _Socket(path, server)).make_if_missing()
        self._sockets.append(socket)

    async def run(self) -> None:
        """Repairs the folder until cancelled. Raises FolderTaken if another node has locked it."""
        is_failing, repaired_at = False, None
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            if (stamps := self._stamps()) and stamps == repaired_at:
                continue
            try:
                await self._repair()
            except FolderTaken:
                raise
            except (StartError, OSError) as error:
                if not is_failing:
                    log.error("can't recreate missing files in the state folder: %s", error)
                is_failing = True
            else:
                is_failing, repaired_at = False, stamps

    async def close(self) -> None:
        async with self._lock, AsyncExitStack() as stack:
            while self._sockets:
                stack.push_async_exit(self._sockets.pop(0).serving)

    def _stamps(self) -> list[tuple[int, float]] | None:
        """Returns the inode and change time of the folder, the token file and the link's target.

        These change whenever a repair could be needed, and are much cheaper to check than the
        files. Returns None if a file is missing, or changed so recently that another change could
        get the same timestamp.
        """
        paths = self._folder.path, self.token and self._folder.token, self._usual_place
        try:
            stamps = [((found := path.stat()).st_ino, found.st_ctime) for path in paths if path]
        except OSError:
            return None
        return stamps if all(time.time() - at > _TIMESTAMP_RESOLUTION for _, at in stamps) else None

    async def _repair(self) -> None:
        async with self._lock:
            self._folder.repair()
            self._link()
            if self.token:
                self._folder.own_token(self.token)
            for socket in self._sockets:
                await socket.make_if_missing()

    def _link(self) -> None:
        if self._usual_place:
            with contextlib.suppress(OSError):  # the link exists, or the release is read-only
                self._usual_place.symlink_to(self._folder.path)
