"""Keeps the idempotency key of each unfinished `map` command in a file of the state folder.

Root may run the command on another user's node. The folder and files are then given to that user,
whose own maps need the folder too. That user could have planted a symlink there, so none is
followed.
"""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from ..core.errors import Error, NotFound
from .text import say

_KEY_LENGTH = 32


@contextmanager
def saved_key(folder: Path, worker: str, identity: bytes, *, fresh: bool) -> Iterator[str]:
    """Yields the key of an interrupted map of that input, or a new key. Success deletes the key."""
    name = hashlib.sha256(b"%b/%b" % (os.fsencode(worker), identity)).hexdigest()[:32]
    with ExitStack() as opened:
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            opened.callback(os.close, within := os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW))
            name, file = _lock_first_free(within, name)
            opened.callback(os.close, file)
            owner = folder.parent.stat()
            for made in (within, file):
                with suppress(PermissionError):  # only root may chown, and not on every file system
                    os.fchown(made, owner.st_uid, owner.st_gid)
            key = _key_in(file, fresh=fresh)
        except OSError as error:
            raise Error("bad_folder", f"can't keep the map's key in {folder}: {error}") from None
        try:
            yield key
        except NotFound:  # there is no such worker, so there is no map to resume
            (folder / name).unlink(missing_ok=True)
            raise
        (folder / name).unlink(missing_ok=True)


def _key_in(file: int, *, fresh: bool) -> str:
    if not fresh and (key := os.read(file, _KEY_LENGTH).decode(errors="replace")):
        say("going on with an interrupted map of this input; --fresh would run every line anew")
        return key
    os.pwrite(file, (key := secrets.token_hex(_KEY_LENGTH // 2)).encode(), 0)
    os.fsync(file)
    return key


def _lock_first_free(folder: int, stem: str) -> tuple[str, int]:
    """Locks and returns the first key file that no other command holds, as its name and fd.

    So commands that map the same input at the same time each get a key of their own.
    """
    numbers = count()
    while True:
        name = f"{stem}.{next(numbers)}"
        file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder)
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file).st_nlink:  # the lock's previous holder may have just deleted the file
                return name, file
        os.close(file)
