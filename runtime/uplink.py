"""A worker process's end of the pipe to the supervisor."""

import os
import threading
from typing import NoReturn

from .exiting import exit_at_once
from .wire import Encoder, Frame, Use


class Uplink:
    """Writes each frame at once, with no buffering, so that a crash loses nothing yielded.

    A signal handler can raise in the middle of a write. It is then unknown how much of the frame
    was written, so the process exits.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lock = threading.Lock()
        self._encoder = Encoder()
        self._use: Use | None = None
        self.forked = False
        os.register_at_fork(after_in_child=self._disconnect_in_fork)

    def event(self, use: Use, data: bytes) -> None:
        try:
            with self._lock:
                frame = self._encoder.event(data)
                if use is not self._use:
                    self._use, frame = use, self._encoder.frame(use) + frame
                if (written := os.write(self._fd, frame)) < len(frame):
                    self._write(frame[written:])
        except BaseException as error:
            self.abort(error)

    def send(self, frame: Frame) -> None:
        try:
            with self._lock:
                self._write(self._encoder.frame(frame))
        except BaseException as error:
            self.abort(error)

    def abort(self, error: BaseException) -> NoReturn:
        if self.forked:
            problem = "ctx works only in the handler's own process, not in one it forks"
            raise RuntimeError(problem) from None
        exit_at_once(error)

    def _disconnect_in_fork(self) -> None:
        """Disables the pipe in a forked child, since two processes' writes would be interleaved."""
        self.forked, self._fd, self._lock = True, -1, threading.Lock()

    def _write(self, data: bytes) -> None:
        while data := data[os.write(self._fd, data) :]:
            pass  # a signal cut the write short
