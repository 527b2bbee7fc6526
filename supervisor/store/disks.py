"""File system helpers: tells whether a path is on a local disk, and replaces a file durably."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

# File systems on which all processes that map a file into memory are known to see the same bytes.
_LOCAL = frozenset({
    "apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "jfs", "overlay", "ramfs",
    "tmpfs", "ufs", "xfs", "zfs",
})  # fmt: skip


def is_local(path: Path) -> bool:
    """Whether the path is on a known local file system.

    Returns False for NFS, SMB, FUSE, 9p and virtiofs, and whenever the type can't be determined.
    """
    try:
        mounts = psutil.disk_partitions(all=True)
    except OSError:
        return False
    # If two mounts have the same mount point, the later one hides the earlier.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in mounts}
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), "") in _LOCAL


def put_in_place(draft: Path, path: Path) -> None:
    """Renames `draft` to `path` atomically and durably.

    After a crash or a power cut, `path` is either unchanged or the whole draft.
    """
    sync(draft)
    draft.replace(path)
    sync(path.parent)
    if os.access(path.parent.parent, os.R_OK):
        sync(path.parent.parent)  # the folder may be new too


@contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """Yields an empty, private file on the same disk as `path`, for the caller to fill and rename.

    The file is in a locked folder, which is deleted afterwards. The folder has a fixed name, so the
    next command cleans up after a command that was killed.
    """
    folder = path.with_name(f".{path.name}.partial")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid not in (os.geteuid(), 0) and is_local(folder):
        raise PermissionError(errno.EACCES, f"{folder} belongs to another user")
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(errno.EBUSY, "another command is writing it") from None
        try:
            for leftover in folder.glob("draft*"):
                leftover.unlink()
            (folder / "draft").touch(mode=0o600)
            yield folder / "draft"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems can't sync a folder.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)):
            raise
    finally:
        os.close(descriptor)
