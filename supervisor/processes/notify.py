"""systemd's sd_notify protocol, from both ends."""

import asyncio
import contextlib
import os
import secrets
import socket
import struct
from collections.abc import Callable, Collection

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class NotifySocket:
    """Hears one program. The address is abstract, so that one run as another user can reach it."""

    def __init__(self, users: Collection[int], hear: Callable[[bytes], None]) -> None:
        self.address = f"@supervisord-lite-{secrets.token_hex(8)}"
        self._users = users
        self._hear = hear
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        self._socket.bind(_native(self.address))
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._read)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data, ancillary, *_ = self._socket.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
            if ancillary and _CREDENTIALS.unpack(ancillary[0][2])[1] in self._users:
                for line in data.splitlines():
                    self._hear(line)


class ServiceManager:
    """Tells systemd, if it is there. Takes its variables, so that children don't speak for us."""

    def __init__(self) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", None)
        self._watchdog = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6
        os.environ.pop("WATCHDOG_PID", None)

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
