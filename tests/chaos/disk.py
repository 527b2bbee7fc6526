"""A disk whose power can be cut: a real ext4 on a loop device, in the test's own mount namespace.

The cut is ext4's shutdown call, which the kernel's own crash tests use. It stops the file system
without flushing its journal or its cache. The next mount recovers from what had reached the device.
"""

import contextlib
import fcntl
import mmap
import os
import struct
import tempfile
from pathlib import Path

from harness import need, wait_for
from harness.namespaces import need_tools, own_namespace, run

_SIZE = 8 * 2**30  # the image is sparse
_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH


@contextlib.contextmanager
def own_disk():
    need_tools("mkfs.ext4", "mount", "umount")
    with own_namespace("mnt"), tempfile.TemporaryDirectory(prefix="disk-") as folder:
        need(os.access("/dev/loop-control", os.W_OK), "loop devices")
        Path(folder).chmod(0o755)  # PostgreSQL runs as another user
        disk = Disk(Path(folder))
        try:
            yield disk
        finally:
            run("umount", "--lazy", "--quiet", disk.path)


class Disk:
    def __init__(self, folder):
        self.path = folder / "mounted"
        self.path.mkdir()
        self._image = folder / "image"
        with self._image.open("wb") as image:
            image.truncate(_SIZE)
        run("mkfs.ext4", "-q", "-N", 20_000, "-E", "lazy_journal_init=1", self._image)
        self._mount()

    def sync(self):
        run("sync", "--file-system", self.path)

    def write_back_some(self, random):
        """Writes a few stretches of each file, as the kernel may at any time and in any order."""
        for path in sorted(self.path.rglob("*")):
            if path.is_file() and (pages := path.stat().st_size // mmap.PAGESIZE):
                with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
                    for first in random.sample(range(pages), min(pages, 8)):
                        count = random.randint(1, max((pages - first) // 4, 1))
                        mapped.flush(first * mmap.PAGESIZE, count * mmap.PAGESIZE)

    def cut_power(self):
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            # On any other file system, this call would bring the machine down.
            assert self._is_on_the_image(descriptor), f"{self.path} is not the test's own disk"
            fcntl.ioctl(descriptor, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(descriptor)

    def restore_power(self):
        """It waits for the processes that had files open to be gone."""
        wait_for(
            lambda: run("umount", self.path, check=False, capture_output=True), what="the unmount"
        )
        self._mount()

    def _mount(self):
        run("mount", "-t", "ext4", "-o", "loop,noinit_itable", self._image, self.path)

    def _is_on_the_image(self, descriptor):
        device = os.fstat(descriptor).st_dev
        source = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/loop/backing_file")
        return source.exists() and source.read_text().strip() == str(self._image)
