"""The bounded multiprocessing queue that feeds one worker process.

The queue has one writer and one reader, so it needs no named semaphores. A kill at the wrong
instant would leave those behind in /dev/shm.

Small frames skip the queue's feeder thread and go straight into its pipe, many in one write. The
writer can take back the frames that the reader has not begun to read. To do so it empties the pipe
with one read, which the kernel never interleaves with the reader's, and writes back the frames that
are to stay.

multiprocessing has no public way to do any of that, to wait for a queue on an event loop, or to
hand one to a process that it did not start. So this module, and no other, uses its private names.
They are listed in `WorkQueue`, and tests/runtime/test_work_queue.py says which one a new Python has
changed.
"""

import contextlib
import os
import pickle
import select
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue
from types import SimpleNamespace
from typing import Self

from .kernel import pipe_size

_PAGE = 4096  # an empty pipe takes this much at least
_HEADER = 4  # bytes that give a frame's length
# The size counted for a frame that goes through the feeder thread. It is huge, so that no later
# frame is written directly and overtakes that one.
_FEEDER_FRAME_SIZE = 2**30


class _PipeSemaphore:
    """Bounds the queue, in place of a semaphore. The reader releases it with a byte on a pipe."""

    def __init__(self, capacity: int) -> None:
        self.returns, self.returning = Pipe(duplex=False)
        os.set_blocking(self.returns.fileno(), False)
        self.capacity = capacity
        self.sizes: deque[int] = deque()  # the sizes of the frames that may be unread, oldest first
        self.size = 0

    def collect(self) -> None:
        """Stops counting the frames that the reader has reported as read."""
        with contextlib.suppress(BlockingIOError):
            for _ in os.read(self.returns.fileno(), self.capacity):
                self.size -= self.sizes.popleft()

    def take(self, size: int) -> None:
        self.sizes.append(size)
        self.size += size

    def acquire(self, *_: object) -> bool:
        self.collect()
        if is_free := len(self.sizes) < self.capacity:
            self.take(_FEEDER_FRAME_SIZE)
        return is_free

    def release(self) -> None:
        os.write(self.returning.fileno(), b".")


class _NoLock(contextlib.nullcontext[None]):
    def acquire(self) -> None:
        pass

    def release(self) -> None:
        pass


class WorkQueue(Queue[bytes]):
    """Each process gets a new queue, since a reader may die with half a frame read."""

    _reader: Connection
    _writer: Connection
    _sem: _PipeSemaphore
    _thread: threading.Thread | None
    _ignore_epipe: bool

    def __init__(self, capacity: int) -> None:
        super().__init__(
            capacity, ctx=SimpleNamespace(Lock=_NoLock, BoundedSemaphore=_PipeSemaphore)
        )
        self._ignore_epipe = True
        os.set_blocking(self._reader.fileno(), False)
        self._reader._recv = partial(self._reader._recv, read=_read)  # type: ignore[attr-defined]
        # A pipe is a ring of pages, which small writes may leave half empty.
        self._room = pipe_size(self._writer.fileno()) // 2 - _PAGE

    def hand_over(self, frames: Sequence[bytes]) -> None:
        """Queues the frames without blocking. Those that don't fit the pipe go to the feeder."""
        for frame in frames[self.write_now(frames) :]:
            self.put_nowait(frame)

    def write_now(self, frames: Iterable[bytes]) -> int:
        """Writes as many of the frames as are sure to fit the pipe, and returns how many."""
        semaphore, written = self._sem, []
        for frame in frames:
            if len(frame) > max(self._room, _PAGE):
                break
            data = pickle.dumps(frame)
            if not self._has_room_for(size := _HEADER + len(data)):
                semaphore.collect()
                if not self._has_room_for(size):
                    break
            semaphore.take(size)
            written.append(len(data).to_bytes(_HEADER) + data)
        if written:
            os.write(self._writer.fileno(), b"".join(written))
        return len(written)

    def take_back(self, most: int) -> int:
        """Removes up to `most` unread frames from the end of the queue, and returns how many.

        The last `most` frames must all have been written by `write_now`.
        """
        try:
            unread = os.read(self.fileno(), self._sem.size)
        except BlockingIOError:
            return 0
        semaphore, left, count = self._sem, len(unread), 0
        while count < most and left and semaphore.sizes[-1] <= left:
            size = semaphore.sizes.pop()
            semaphore.size, left, count = semaphore.size - size, left - size, count + 1
        os.write(self._writer.fileno(), unread[:left])
        return count

    def _has_room_for(self, size: int) -> bool:
        semaphore = self._sem
        if not semaphore.sizes:
            return size <= max(self._room, _PAGE)
        return semaphore.size + size <= self._room and len(semaphore.sizes) < semaphore.capacity

    def fileno(self) -> int:
        return self._reader.fileno()

    @property
    def readers_ends(self) -> tuple[int, int]:
        """The descriptors from which `reading_from` makes the queue in another process."""
        return self._reader.fileno(), self._sem.returning.fileno()

    @classmethod
    def reading_from(cls, frames: int, returning: int) -> Self:
        queue = cls(1)
        for given, own in zip((frames, returning), queue.readers_ends, strict=True):
            os.dup2(given, own, inheritable=False)
            os.close(given)
        queue._writer.close()
        queue._sem.returns.close()
        return queue

    def leave_to_the_child(self) -> None:
        """Closes the parent's copy of the release pipe. The read end stays, for `take_back`."""
        self._sem.returning.close()
        self.cancel_join_thread()

    def close(self) -> None:
        self._sem.returns.close()
        self._reader.close()  # with no reader left, a write fails and frees the feeder thread
        # A feeder thread may be writing. It closes the write end itself when it is done, or after
        # EPIPE leaves that to the garbage collector.
        if self._thread is None:
            self._writer.close()
        super().close()


def _read(fd: int, size: int) -> bytes:
    """Waits with `select`, which unlike a blocking read lets signal handlers and greenlets run."""
    while True:
        try:
            return os.read(fd, size)
        except BlockingIOError:
            select.select([fd], [], [])
