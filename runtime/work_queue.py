"""The bounded multiprocessing queue that feeds one worker process.

It has one writer and one reader, so it does without named semaphores. A kill at the wrong instant
would leave those behind in /dev/shm.
"""

import contextlib
import os
import pickle
import threading
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue
from types import SimpleNamespace

_SMALL = 4000  # bytes; a pipe holds a page at least


class _Places:
    """The queue's bound. The reader gives each place back as a byte on a pipe."""

    def __init__(self, capacity: int) -> None:
        self.returns, self.returning = Pipe(duplex=False)
        os.set_blocking(self.returns.fileno(), False)
        self._capacity = capacity
        self._taken = 0

    def taken(self) -> int:
        with contextlib.suppress(BlockingIOError):
            self._taken -= len(os.read(self.returns.fileno(), self._capacity))
        return self._taken

    def acquire(self, *_: object) -> bool:
        free = self._taken < self._capacity or self.taken() < self._capacity
        self._taken += free
        return free

    def release(self) -> None:
        os.write(self.returning.fileno(), b".")


class _NoLock(contextlib.nullcontext[None]):
    def acquire(self) -> None:
        pass

    def release(self) -> None:
        pass


class WorkQueue(Queue[bytes]):
    """A reader may die with half a frame read, so each process gets a new one."""

    _reader: Connection
    _writer: Connection
    _sem: _Places
    _thread: threading.Thread | None

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, ctx=SimpleNamespace(Lock=_NoLock, BoundedSemaphore=_Places))
        self._ignore_epipe = True

    def hand_over(self, frame: bytes) -> None:
        """Never waits. An empty pipe takes a small frame at once, without the feeder thread."""
        if self._sem.taken() or len(frame) > _SMALL:
            return self.put_nowait(frame)
        self._sem.acquire()
        with contextlib.suppress(BrokenPipeError):
            self._writer.send_bytes(pickle.dumps(frame))
        return None

    def fileno(self) -> int:
        return self._reader.fileno()

    def leave_to_the_child(self) -> None:
        """With no reader left, a write to a dead process fails and frees the feeder thread."""
        self._reader.close()
        self._sem.returning.close()
        self.cancel_join_thread()

    def keep_from_grandchildren(self) -> None:
        for end in (self._reader, self._writer, self._sem.returns, self._sem.returning):
            os.set_inheritable(end.fileno(), False)

    def close(self) -> None:
        self._sem.returns.close()
        # A feeder may be writing. It closes its end when done, or on EPIPE leaves it to be freed.
        if self._thread is None:
            self._writer.close()
        super().close()
