"""systemd's sd_notify protocol: receiving it from programs, and sending it to systemd."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

from supervisord_lite.runtime import kernel

_FOR_EVER = 10 * 365 * 86400  # seconds; a cap that is small enough for any timer


class NotifySocket:
    """The `NOTIFY_SOCKET` of one program, which runs as the user `uid`.

    `on_message` is called with the `NAME=value` assignments of each datagram.
    """

    def __init__(
        self,
        uid: int,
        is_descendant: Callable[[int], bool],
        on_message: Callable[[dict[str, str]], None],
    ) -> None:
        self._users = {0, os.geteuid(), uid}
        self._is_descendant = is_descendant
        self._on_message = on_message
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            self._socket.setblocking(False)
            self.address = stack.enter_context(kernel.bound_for(self._socket, uid))
            loop = asyncio.get_running_loop()
            loop.add_reader(self._socket.fileno(), self._read)
            stack.callback(loop.remove_reader, self._socket.fileno())
            self.close = stack.pop_all().close

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data, sender = kernel.receive(self._socket)
            if not sender or sender[1] in self._users or self._is_descendant(sender[0]):
                lines = data.decode(errors="replace").split("\n")
                self._on_message(dict(line.partition("=")[::2] for line in lines))


def seconds_in(microseconds: str | None) -> float | None:
    """Converts microseconds to seconds. Like systemd, ignores what is not a 64-bit number."""
    if microseconds and microseconds.isdecimal() and len(microseconds) <= 20:
        return min(int(microseconds) / 1e6, _FOR_EVER)
    return None


class ServiceManager:
    """Sends notifications to systemd, or does nothing if `NOTIFY_SOCKET` is not set."""

    def __init__(self) -> None:
        self._address = os.environ.get("NOTIFY_SOCKET")
        self._watchdog = seconds_in(os.environ.get("WATCHDOG_USEC"))

    def tell(self, message: str) -> None:
        if self._address:
            with (
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
                contextlib.suppress(OSError),
            ):
                sender.sendto(message.encode(), socket.MSG_DONTWAIT, _native(self._address))

    async def feed_watchdog(self) -> None:
        while self._watchdog:
            self.tell("WATCHDOG=1")
            await asyncio.sleep(self._watchdog / 3)


def _native(address: str) -> str:
    return "\0" + address[1:] if address.startswith("@") else address
