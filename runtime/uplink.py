"""The pipe that a worker process reports on."""

import os
import threading

from . import wire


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
