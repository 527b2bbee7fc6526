"""The supervisor's end of a pipe that carries frames to a worker process."""

import asyncio
import os

from supervisord_lite.runtime import wire


class Downlink:
    """Writes frames without blocking, and buffers whatever the pipe has no room for."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._loop = asyncio.get_running_loop()
        self._encoder = wire.Encoder()
        self._unsent = bytearray()

    def send(self, frame: wire.Control) -> None:
        is_waiting = bool(self._unsent)
        self._unsent += self._encoder.frame(frame)
        if not is_waiting and not self._write():
            self._loop.add_writer(self._fd, self._on_writable)

    def close(self) -> None:
        self._loop.remove_writer(self._fd)

    def _on_writable(self) -> None:
        if self._write():
            self._loop.remove_writer(self._fd)

    def _write(self) -> bool:
        """Returns True if nothing is left to send."""
        try:
            del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent.clear()
        return not self._unsent
