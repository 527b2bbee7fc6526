"""The state folder: the paths of its files, and the lock that keeps a second node out of it."""

import contextlib
import fcntl
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

from supervisord_lite.runtime.kernel import socket_address

from .core.errors import StartError
from .forks import withheld


class FolderTaken(StartError):
    """Another node holds the state folder's lock."""


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "store.db"
        self.socket = path / "control.sock"
        self.http_socket = path / "http.sock"
        self.token = path / "token"
        self.register = path / "children"
        self.spool = path / "spool"
        self.schedules = path / "schedules.json"
        self.maps = path / "maps"  # the keys of the `map` commands that have not finished
        self._logs = path / "logs"
        self._histories = path / "history"
        self._lock = path / "lock"
        self._lock_identity = ""  # the `identity_of` the lock file that this process holds
        self._held = contextlib.ExitStack()
        self._repairing = threading.Lock()

    def log(self, service: str) -> Path:
        return self._logs / f"{service}.log"

    def history(self, service: str) -> Path:
        return self._histories / service

    @contextlib.contextmanager
    def locked(self) -> Iterator[str]:
        """Holds the folder's lock for the block, and empties the spool.

        Yields the lock file's identity, which is the same for every node that locks this folder.
        """
        with self._held:
            self.repair()
            for leftover in self.spool.iterdir():
                leftover.unlink()
            try:
                yield self._lock_identity
            finally:
                self._lock_identity = ""

    def repair(self) -> None:
        """Creates any missing folders, and takes the lock unless the present lock file is held.

        So if the lock file has been deleted or replaced, the new one is locked. Any thread may call
        this. Raises StartError, or FolderTaken if another node has the lock.
        """
        with self._repairing:
            try:
                is_new = not self.path.exists()
                self._make_private()
                if is_new:
                    (self.path / ".gitignore").write_text("*\n")  # the folder holds the token
                for folder in (self._logs, self._histories, self.spool):
                    folder.mkdir(mode=0o700, exist_ok=True)
                if identity_of(self._lock) != self._lock_identity:
                    self._take_lock()
            except OSError as error:
                raise self.unusable(error) from None

    @contextlib.contextmanager
    def listening(self, path: Path) -> Iterator[socket.socket]:
        """Binds a Unix socket at `path` for the block, and removes it afterwards.

        Only the holder of the lock may call this, because it replaces whatever is at that path.
        """
        # The address must stay valid throughout, as the event loop looks the socket up by it.
        with socket.socket(socket.AF_UNIX) as listener, socket_address(path) as address:
            try:
                path.unlink(missing_ok=True)
                listener.bind(address)
            except OSError as error:
                raise self.unusable(error) from None
            made = identity_of(path)
            try:
                with withheld(listener.fileno()):
                    yield listener
            finally:
                if identity_of(path) == made:
                    path.unlink(missing_ok=True)

    def own_token(self, in_use: str | None = None) -> str:
        """Returns the node's own token from the token file.

        If the file is missing or empty, it is first written with `in_use`, or with a new token.
        """
        try:
            if not (self.token.exists() and self.token.read_text().strip()):
                self.token.touch(mode=0o600)
                self.token.write_text(in_use or os.urandom(24).hex())
            return self.token.read_text().strip()
        except OSError as error:
            raise self.unusable(error) from None

    def unusable(self, error: OSError) -> StartError:
        return StartError(
            f"can't use {error.filename or self.path}: {error.strerror}. "
            "Fix that, or set supervisor.state_dir to a folder that this user can write to."
        )

    def _make_private(self) -> None:
        """Creates the folder, or restricts an existing one to its owner.

        Refuses to change the mode of a folder that has another use, such as /tmp or a home folder.
        """
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.path.stat().st_mode & 0o777 == 0o700:
            return
        names = {entry.name for entry in self.path.glob("[!.]*")} - {"lost+found"}
        if names and names.isdisjoint({self.database.name, self._histories.name}):
            raise StartError(
                f"the state folder, {self.path}, holds unrelated files and is open to other users. "
                "Set supervisor.state_dir to a folder of its own, such as "
                f"{self.path / 'supervisord-lite'}."
            )
        self.path.chmod(0o700)

    def _take_lock(self) -> None:
        """Uses flock, which the kernel releases when its holder dies, so no lock is ever stale."""
        lock = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        self._held.callback(os.close, lock)
        self._held.enter_context(withheld(lock))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(lock, 20).decode(errors="replace").strip()
            raise FolderTaken(
                f"another supervisor (pid {holder or 'unknown'}) is running on {self.path}. "
                "Stop it, or give this one another state_dir. To serve from several processes, "
                "as with `uvicorn --workers 2`, run one supervisor and reach it with a Client, or "
                "give each its own state_dir and all one PostgreSQL store."
            ) from None
        # If the disk is full, the store reports that with a clearer message.
        with contextlib.suppress(OSError):
            os.write(lock, b"%-19d\n" % os.getpid())
        self._lock_identity = identity_of(lock) or ""


def resolve_state_dir(state_dir: Path, lasting: Path | None) -> Path:
    """Returns the state folder's real path, after moving the folder out of a release if needed.

    `lasting` is where the folder belongs if `state_dir` is inside a release that the next deploy
    would replace (config/releases.py). Otherwise it is None.
    """
    if lasting is None or state_dir.is_symlink():
        return Path(os.path.realpath(state_dir))
    folder = StateFolder(state_dir)
    try:
        lasting.parent.mkdir(parents=True, exist_ok=True)
        if state_dir.exists() and any(state_dir.glob("[!.]*")):
            if lasting.exists():
                raise StartError(
                    f"this release has a state folder of its own, {state_dir.resolve()}, and "
                    f"earlier ones have used {lasting}; move away the one that you don't want"
                )
            with folder.locked():
                state_dir.rename(lasting)
    except OSError as error:
        raise folder.unusable(error) from None
    return lasting


def write_atomically(file: Path, data: bytes) -> None:
    """Replaces the file by a rename, so that a kill leaves either the old content or the new."""
    draft = file.with_name(f".{file.name}")
    draft.write_bytes(data)
    draft.replace(file)


def identity_of(file: Path | int) -> str | None:
    """Returns the file's device and inode, or None if there is no such file.

    This tells a file apart from another that has since taken its name.
    """
    try:
        found = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    except FileNotFoundError:
        return None
    return f"{found.st_dev}:{found.st_ino}"
