"""Reads back what a run logged after its last checkpoint, for its next attempt."""

import asyncio
from pathlib import Path

from supervisord_lite.runtime import wire

from ...store.read_pool import PAGE, ReadPool
from ..rules.claims import Grant


class TailCopy:
    """A short one travels with the run. A long one goes by a file, and so takes no memory."""

    def __init__(self, grant: Grant, read: ReadPool, folder: Path) -> None:
        self.size = 0  # of the events
        self._read = read
        self._run, checkpoint = grant.work.run, grant.work.checkpoint
        self._first_id = max(self._run.first_id or 0, checkpoint.tail_from if checkpoint else 0)
        self._end = grant.session.next_id
        self._path = folder / f"{self._run.id}-{grant.session.claim}"
        self._packed = bytearray()
        self._spilled = False

    async def load(self) -> None:
        """Raises Unavailable, Expired or OSError."""
        encoder = wire.Encoder()
        async for batch in self._read.between(self._run.key, self._first_id, self._end):
            if batch.run == self._run.id:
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
