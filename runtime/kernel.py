"""The Linux-only system calls, each with a POSIX fallback."""

import contextlib
import fcntl
import os
import resource
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
lazy import ctypes  # lazy, since the command line needs none of these modules
lazy import tempfile

lazy import psutil

LINUX = sys.platform == "linux"

# A process's tag (families.py) is stored in two limits that Linux has not enforced since 2.4:
# RLIMIT_RSS and RLIMIT_LOCKS. Both are used because setting one can fail: gVisor refuses
# RLIMIT_LOCKS, and Linux refuses a value above the hard limit.
_TAG_LIMITS = (5, 10) if LINUX and hasattr(resource, "prlimit") else ()
_TAG_LINES = (b"Max resident set", b"Max file locks")  # their names in /proc/PID/limits
_SYS_PIDFD_OPEN = 434
#: The signal that `signal_thread` sends. On Linux it is a real-time signal that is rarely used.
THREAD_SIGNAL = signal.SIGRTMAX - 3 if LINUX else signal.SIGUSR2
_TICK = 1 / os.sysconf("SC_CLK_TCK")
_LONGEST_ADDRESS = 100  # bytes; a Unix socket's path can have 103 on macOS and 107 on Linux
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_LONGEST_DATAGRAM = 4096
_GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)
_tagging = threading.Lock()  # an application may run a node on each of several threads


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    started: float  # the start time, which together with the pid identifies the process
    is_zombie: bool

    def may_have_started_within(self, seconds: float) -> bool:
        now = seconds_since_boot() if LINUX else time.time()
        return self.started + _TICK >= now - seconds


class Resources(NamedTuple):
    cpu_seconds: float
    children_seconds: float  # the CPU time of the children that it has reaped
    rss_bytes: int
    threads: int


def list_processes() -> dict[int, int | None]:
    """Maps every pid to a number that changes when the pid is reused, or to None if unknown."""
    if not LINUX:
        return dict.fromkeys(psutil.pids())
    with os.scandir("/proc") as entries:
        return {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}


def describe(pid: int) -> Process | None:
    """Looks up a process. Returns None if there is no such process."""
    if LINUX:
        if not (fields := _stat_fields(pid)):
            return None
        parent, session, started = int(fields[1]), int(fields[3]), int(fields[19]) * _TICK
        return Process(pid, parent, session, started, fields[0] in b"ZX")
    with contextlib.suppress(psutil.Error, *_GONE_OR_HIDDEN):
        found = psutil.Process(pid)
        is_zombie = found.status() == psutil.STATUS_ZOMBIE
        return Process(pid, found.ppid(), os.getsid(pid), found.create_time(), is_zombie)
    return None


def resources_of(pid: int) -> Resources | None:
    """Returns a process's resource use, or None if it is gone or hidden or descriptors ran out.

    On Linux this reads /proc directly. psutil takes several times as long, and even an idle node
    calls this regularly.
    """
    with contextlib.suppress(OSError):
        if LINUX:
            if not (fields := _stat_fields(pid)) or not (pages := _read_proc(pid, "statm").split()):
                return None
            user, system, *children = map(int, fields[11:15])
            rss, threads = int(pages[1]) * resource.getpagesize(), int(fields[17])
            return Resources((user + system) * _TICK, sum(children) * _TICK, rss, threads)
        with contextlib.suppress(psutil.Error), (found := psutil.Process(pid)).oneshot():
            cpu, rss, threads = found.cpu_times(), found.memory_info().rss, found.num_threads()
            waited_for = cpu.children_user + cpu.children_system
            return Resources(cpu.user + cpu.system, waited_for, rss, threads)
    return None


def count_descriptors(pid: int) -> int:
    """Returns how many descriptors the process has open, or 0 if that can't be known."""
    with contextlib.suppress(OSError):
        if LINUX:
            # Since Linux 6.2 the folder's size is the count. Using Path would double the time.
            return os.stat(path := f"/proc/{pid}/fd").st_size or len(os.listdir(path))  # noqa: PTH116, PTH208
        with contextlib.suppress(psutil.Error):
            return psutil.Process(pid).num_fds()
    return 0


def command_line(pid: int) -> bytes:
    if LINUX:
        return _read_proc(pid, "cmdline")
    with contextlib.suppress(psutil.Error):
        return os.fsencode(" ".join(psutil.Process(pid).cmdline()))
    return b""


def output_pipes(pid: int) -> Iterator[int]:
    """Yields the inodes of the process's standard output and error, if they are pipes."""
    for fd in (1, 2) if LINUX else ():
        with contextlib.suppress(*_GONE_OR_HIDDEN):
            if (target := str(Path(f"/proc/{pid}/fd/{fd}").readlink())).startswith("pipe:["):
                yield int(target[6:-1])


def open_descriptors() -> dict[int, str]:
    """Maps each open descriptor of this process to its file's name, if that can be known."""
    found = {}
    for entry in list(Path("/proc/self/fd" if LINUX else "/dev/fd").iterdir()):
        with contextlib.suppress(OSError):  # the descriptor used for the listing is closed by now
            os.fstat(fd := int(entry.name))
            found[fd] = str(entry.readlink()) if LINUX else f"descriptor {fd}"
    return found


def set_tag(tag: int) -> None:
    """Tags this process and its future descendants, as far as the system allows."""
    for limit in _TAG_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (tag, resource.getrlimit(limit)[1]))


@contextlib.contextmanager
def tagging(tag: int) -> Iterator[None]:
    """Processes that are started inside the `with` block inherit the tag."""
    with _tagging:
        before = {limit: resource.getrlimit(limit) for limit in _TAG_LIMITS}
        set_tag(tag)
        try:
            yield
        finally:
            for limit, values in before.items():
                if resource.getrlimit(limit) != values:
                    resource.setrlimit(limit, values)


def tags_of(pid: int) -> list[int]:
    """Returns the process's values of the resource limits that can hold a tag."""
    try:
        return [resource.prlimit(pid, limit)[0] for limit in _TAG_LIMITS]
    except ProcessLookupError:
        return []
    except PermissionError:  # in a container, root may kill another user's process and not query it
        lines = _read_proc(pid, "limits").splitlines()
        soft = (line.split()[3] for line in lines if line.startswith(_TAG_LINES))
        return [int(value) for value in soft if value.isdigit()]


def die_with(lifeline: int) -> None:
    """Has the kernel kill this process, as `die_now` does, when the pipe's other end closes.

    No thread is involved, so this works even while C code holds the GIL.
    """
    if LINUX and hasattr(fcntl, "F_SETSIG"):
        _signal_on_close(lifeline, os.getpid(), signal.SIGKILL)
        with contextlib.suppress(OSError):
            again = os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY | os.O_NONBLOCK)
            _signal_on_close(again, -os.getpgrp(), signal.SIGTERM)
    closed = select.poll()
    closed.register(lifeline)
    if closed.poll(0):
        die_now()


def die_now() -> None:
    """Kills this process, and sends TERM to the rest of its process group.

    Resource trackers ignore TERM, so they survive to clean up.
    """
    os.killpg(0, signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGKILL)


def open_exit_watch(pid: int) -> int | None:
    """Returns a descriptor that is readable once the process ends. If None, the caller polls."""
    if not LINUX:
        return None
    # Not os.pidfd_open, which is missing from builds for an old C library, such as conda's.
    fd: int = ctypes.pythonapi.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    return None if fd < 0 else fd


def signal_thread(pid: int, thread: int) -> bool:
    """Sends THREAD_SIGNAL to one thread, by its native id. POSIX can only send it to the process.

    Returns False, and sends nothing, if the process is stopped or would die of the signal.
    """
    if LINUX:
        lines = _read_proc(pid, f"task/{thread}/status").splitlines()
        status = dict(line.partition(b":\t")[::2] for line in lines)
        # GVisor has no SigCgt, so assume that the signal is caught.
        caught = int(status.get(b"SigCgt", b"-1"), 16)
        if status.get(b"State", b"T")[:1] in b"Tt" or not caught >> (THREAD_SIGNAL - 1) & 1:
            return False
    with contextlib.suppress(*_GONE_OR_HIDDEN):
        os.kill(thread if LINUX else pid, THREAD_SIGNAL)  # Linux wakes the thread that is named
        return True
    return False


def seconds_since_boot() -> float:
    """Reads a clock that, unlike Linux's monotonic one, advances while the machine is suspended."""
    if hasattr(time, "CLOCK_BOOTTIME"):
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


def boot_id() -> str:
    """Returns an id that differs after each boot, or "" if the system has none."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def mount_of(path: Path) -> tuple[int, bytes]:
    """Returns a value that identifies the path's mount. On Linux, two mounts of a disk differ."""
    if not LINUX:
        return path.lstat().st_dev, b""
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        lines = _read_proc(os.getpid(), f"fdinfo/{fd}").splitlines()
        return os.fstat(fd).st_dev, b"".join(line for line in lines if line.startswith(b"mnt_id"))
    finally:
        os.close(fd)


def allocate(fd: int, size: int) -> None:
    """Gives an empty file `size` bytes of disk space."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size)
    else:
        os.write(fd, bytes(size))


def widen_pipe(fd: int, size: int) -> None:
    if hasattr(fcntl, "F_SETPIPE_SZ"):
        with contextlib.suppress(PermissionError):  # this user's pipes are at their quota
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


def pipe_size(fd: int) -> int:
    """Returns the pipe's capacity in bytes, or 0 if this system does not report it."""
    return fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) if hasattr(fcntl, "F_GETPIPE_SZ") else 0


@contextlib.contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yields a name for `path` that is short enough for a Unix socket's address."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
    elif LINUX:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{folder}/{path.name}"
        finally:
            os.close(folder)
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as short:
            Path(short, "link").symlink_to(path.parent)
            yield f"{short}/link/{path.name}"


@contextlib.contextmanager
def bound_for(receiver: socket.socket, uid: int) -> Iterator[str]:
    """Binds a datagram socket to a new address that the user `uid` can reach, and yields that.

    An abstract address starts with "@". Any user can reach one, so `receive` reports the sender of
    each datagram.
    """
    with contextlib.ExitStack() as stack:
        try:
            receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
            receiver.bind("\0" + (name := f"supervisord-lite-{os.urandom(8).hex()}"))
            address = f"@{name}"
        except AttributeError, OSError:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
            receiver.bind(address := f"{folder}/notify")
            for path in (address, folder):
                os.chown(path, uid, -1)
        yield address


def receive(receiver: socket.socket) -> tuple[bytes, tuple[int, int] | None]:
    """Returns a datagram, and its sender's pid and uid if known. Closes attached descriptors."""
    room = socket.CMSG_SPACE(_CREDENTIALS.size) if LINUX else 0
    data, ancillary, *_ = receiver.recvmsg(_LONGEST_DATAGRAM, room)
    return data, _CREDENTIALS.unpack(ancillary[0][2])[:2] if ancillary else None


def _signal_on_close(fd: int, owner: int, number: int) -> None:
    fcntl.fcntl(fd, fcntl.F_SETOWN, owner)
    fcntl.fcntl(fd, fcntl.F_SETSIG, number)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)


def _stat_fields(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat after the name, which may hold spaces and brackets."""
    return _read_proc(pid, "stat").rpartition(b") ")[2].split()


def _read_proc(pid: int, name: str) -> bytes:
    """Reads a file in /proc/PID, or returns b"" if the process has gone.

    This avoids the slower built-in `open`, because every restart goes through here.
    """
    try:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(fd, 4096)
        finally:
            os.close(fd)
    except _GONE_OR_HIDDEN:
        return b""
