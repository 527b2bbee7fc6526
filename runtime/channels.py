"""The queue that feeds a worker process, and the pipe that it reports on."""

import multiprocessing
import os
import threading
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue

from . import wire


class JobQueue(Queue):  # type: ignore[type-arg]  # not subscriptable before Python 3.12
    """A bounded queue for one process. A reader that is killed keeps the lock: never reuse it."""

    _reader: Connection

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, ctx=multiprocessing.get_context("forkserver"))
        self._ignore_epipe = True

    def fileno(self) -> int:
        return self._reader.fileno()

    def leave_reading_to_the_child(self) -> None:
        """With no reader left, a write to a dead process fails and frees the feeder thread."""
        self._reader.close()
        self.cancel_join_thread()


class Uplink:
    """One write for each frame, so that a crash loses nothing that was already yielded."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()
        self._encoder = wire.Encoder()
        self._use: wire.Use | None = None

    def event(self, use: wire.Use, data: bytes) -> None:
        with self._lock:
            frame = self._encoder.event(data)
            if use is not self._use:
                self._use, frame = use, self._encoder.frame(use) + frame
            if (written := os.write(self._fd, frame)) < len(frame):
                self._write(frame[written:])

    def send(self, frame: wire.Frame) -> None:
        with self._lock:
            self._write(self._encoder.frame(frame))

    def _write(self, data: bytes) -> None:
        while data := data[os.write(self._fd, data) :]:
            pass  # a signal cut the write short
