"""Gathers what a run logged after its last checkpoint, for its next attempt."""

import asyncio
from pathlib import Path

from supervisord_lite.runtime import wire

from .commands import Claim
from .reading import PAGE, Reading


class TailCopy:
    """A short one travels with the job. A long one goes by a file, and so takes no memory."""

    def __init__(self, folder: Path, claim: Claim, run: str) -> None:
        self.size = 0  # of the events
        self._path = folder / f"{run}-{claim.number}"
        self._key = claim.key
        self._run = run
        self._packed = bytearray()
        self._spilled = False

    async def load(self, reading: Reading, first_id: int, end: int) -> None:
        """Raises Unavailable, Expired or OSError."""
        encoder = wire.Encoder()
        async for batch in reading.between(self._key, first_id, end):
            if batch.run == self._run:
                self.size += len(batch.data)
                self._packed += encoder.logged(batch.logged)
            if len(self._packed) > PAGE:
                await self._spill()
        if self._spilled:
            await self._spill()

    @property
    def source(self) -> bytes | str:
        return str(self._path) if self._spilled else bytes(self._packed)

    def discard(self) -> None:
        if self._spilled:
            self._path.unlink(missing_ok=True)

    async def _spill(self) -> None:
        data, self._packed, self._spilled = self._packed, bytearray(), True
        with self._path.open("ab") as file:
            await asyncio.to_thread(file.write, data)
