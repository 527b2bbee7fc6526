"""Distinguishes a HUP caused by the terminal closing from a HUP that asks for a reload."""

import asyncio
import os
import signal

_POLL_INTERVAL = 2.0  # seconds


class Terminal:
    """Tracks whether the controlling terminal has closed.

    Create it before installing a handler for HUP, so that it can see whether HUP was ignored. Under
    `nohup` it is, and then the terminal does not matter.
    """

    def __init__(self) -> None:
        self._is_tracked = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN and _has_terminal()

    @property
    def has_just_closed(self) -> bool:
        return self._is_tracked and not _has_terminal()

    async def watch(self) -> None:
        """Stops tracking soon after the terminal closes, so that any later HUP means a reload.

        This is for a job that was disowned, which gets no HUP when its terminal closes.
        """
        while self._is_tracked:
            has_closed = self.has_just_closed
            await asyncio.sleep(_POLL_INTERVAL)
            self._is_tracked = not has_closed


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
