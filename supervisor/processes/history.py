"""Each process's exits and resource use: bounded, and kept across restarts of the node."""

import asyncio
import contextlib
import logging
import time
from array import array
from collections import Counter, deque
from pathlib import Path
from typing import Any

import msgspec

from ..core.errors import StartError
from ..core.exits import Cause, Exit
from ..folder import write_atomically
from .gauges import Usage

log = logging.getLogger("supervisord_lite")

_FORMAT = 1
_EXITS = 20
_SAMPLES = 240
_WIDTH = 1 + len(Usage._fields)
_SAVE_AFTER = 0.05  # seconds; a burst of exits is one write


class Seat:
    """The history of one position in a service, such as processes/0, across its restarts."""

    def __init__(self) -> None:
        self.restarts = 0
        self.handled = 0  # runs handled by the seat's earlier processes
        self.exits: deque[Exit] = deque(maxlen=_EXITS)
        self.samples = array("d")

    def sample(self, usage: Usage) -> None:
        """Adds a sample. When the record is full, every second one in its older half is dropped."""
        if len(self.samples) >= _SAMPLES * _WIDTH:
            for number in reversed(range(1, _SAMPLES // 2, 2)):
                del self.samples[number * _WIDTH : (number + 1) * _WIDTH]
        self.samples.extend((time.time(), *usage))

    def series(self) -> dict[str, list[float]]:
        names = ("at", *Usage._fields)
        return {name: self.samples[i::_WIDTH].tolist() for i, name in enumerate(names)}


class History:
    """The history of all of one service's seats, and the file in which it is saved."""

    def __init__(self, path: Path) -> None:
        self.causes: Counter[Cause] = Counter()  # restarts by cause, since the node started
        self._seats: dict[str, Seat] = {}
        self._path = path
        self._saving: asyncio.Task[None] | None = None
        self._dirty = False
        try:
            self._load(path.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            log.warning("starting a new history, as %s can't be read: %s", path, error)

    def seat(self, name: str) -> Seat:
        return self._seats.get(name) or self._seats.setdefault(name, Seat())

    def exits_charged_to(self, run: str) -> list[Exit]:
        exits = (exit for seat in self._seats.values() for exit in seat.exits if exit.run == run)
        return sorted(exits, key=lambda exit: exit.at or "")

    def save_soon(self) -> None:
        self._dirty = True
        if not self._saving or self._saving.done():
            self._saving = asyncio.create_task(self._save_while_dirty())

    async def save(self) -> None:
        self.save_soon()
        assert self._saving
        await self._saving

    def _load(self, data: bytes) -> None:
        version, body = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
        if version > _FORMAT:
            raise StartError(f"{self._path} is from a newer supervisord-lite; upgrade this one")
        stored = msgspec.msgpack.decode(body, type=dict[str, tuple[list[Exit], list[float]]])
        for name, (exits, samples) in stored.items():
            self.seat(name).exits.extend(exits)
            self.seat(name).samples.extend(samples)

    async def _save_while_dirty(self) -> None:
        while self._dirty:
            await asyncio.sleep(_SAVE_AFTER)
            self._dirty = False
            seats: Any = {n: (list(s.exits), s.samples.tolist()) for n, s in self._seats.items()}
            with contextlib.suppress(OSError):  # a full disk must not stop supervision
                write_atomically(self._path, msgspec.msgpack.encode((_FORMAT, seats)))
