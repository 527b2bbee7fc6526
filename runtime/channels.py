"""The queue that feeds a worker process, and the pipe that it reports on."""

import contextlib
import multiprocessing
import os
import pickle
import threading
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue
from multiprocessing.synchronize import BoundedSemaphore

from . import kernel, wire

_SMALL = 4000  # a pipe holds a page at least


class JobQueue(Queue):  # type: ignore[type-arg]  # not subscriptable before Python 3.12
    """A bounded queue for one process. A reader that is killed keeps the lock: never reuse it."""

    _reader: Connection
    _writer: Connection
    _sem: BoundedSemaphore
    _thread: threading.Thread | None

    def __init__(self, capacity: int, tag: int) -> None:
        settings = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        usual, settings["semprefix"] = settings["semprefix"], kernel.semaphore_prefix(tag)
        try:
            super().__init__(capacity, ctx=multiprocessing.get_context("forkserver"))
        finally:
            settings["semprefix"] = usual
        self._ignore_epipe = True

    def hand_over(self, job: bytes) -> None:
        """Never waits. An empty pipe takes a small job at once, which spares waking the feeder."""
        if len(job) > _SMALL or self.qsize():
            return self.put_nowait(job)
        self._sem.acquire(False)
        with contextlib.suppress(BrokenPipeError):
            self._writer.send_bytes(pickle.dumps(job))
        return None

    def fileno(self) -> int:
        return self._reader.fileno()

    def leave_reading_to_the_child(self) -> None:
        """With no reader left, a write to a dead process fails and frees the feeder thread."""
        self._reader.close()
        self.cancel_join_thread()

    def close(self) -> None:
        if self._thread is None:  # else the feeder closes it, as it ends
            self._writer.close()
        super().close()


class Uplink:
    """One write for each frame, so that a crash loses nothing that was already yielded."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()
        self._encoder = wire.Encoder()
        self._use: wire.Use | None = None
        self.forked = False
        os.register_at_fork(after_in_child=self._disown)

    def event(self, use: wire.Use, data: bytes) -> None:
        with self._lock:
            frame = self._encoder.event(data)
            if use is not self._use:
                self._use, frame = use, self._encoder.frame(use) + frame
            if (written := os.write(self._fd, frame)) < len(frame):
                self._write(frame[written:])

    def send(self, frame: wire.Frame) -> None:
        if self.forked:
            raise RuntimeError("ctx works only in the handler's own process, not in one it forks")
        with self._lock:
            self._write(self._encoder.frame(frame))

    def _disown(self) -> None:
        """Two processes' writes would mix."""
        self.forked, self._fd, self._lock = True, -1, threading.Lock()

    def _write(self, data: bytes) -> None:
        while data := data[os.write(self._fd, data) :]:
            pass  # a signal cut the write short
