"""Reads back a run's events and steps from after its last checkpoint, for its next pass."""

import asyncio
from pathlib import Path

from msgspec import json

from supervisord_lite.runtime import wire

from ...core.records import Step
from ...store.read_pool import PAGE, ReadPool
from ..rules.claims import Grant

_STEPS_AT_ONCE = 2000


class Rows:
    """A buffer of encoded rows. A small one is sent with the run; a large one spills to a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._encoder = wire.Encoder()
        self._packed = bytearray()
        self._spilled = False

    async def add(self, row: wire.Logged | wire.Step) -> None:
        self._packed += self._encoder.row(row)
        if len(self._packed) > PAGE:
            await self._spill()

    async def finish(self) -> None:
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


class TailCopy:
    def __init__(self, grant: Grant, read: ReadPool, folder: Path) -> None:
        self._run, self._checkpoint = grant.work.run, grant.work.checkpoint
        name = f"{self._run.id}-{grant.session.claim}"
        self.log, self.steps = Rows(folder / name), Rows(folder / f"{name}-steps")
        self.size = 0  # bytes of events after the checkpoint
        self.next_step = self._checkpoint.steps_from if self._checkpoint else 0
        self._read = read
        self._end = grant.session.next_id

    async def load(self) -> None:
        """Reads the steps and events from the store. Raises Unavailable, Expired or OSError."""
        unfinished = await self._load_steps() if self._run.has_steps else []
        if self._run.first_id is not None:
            await self._load_log(self._run.first_id, unfinished)

    def discard(self) -> None:
        self.log.discard()
        self.steps.discard()

    async def _load_steps(self) -> list[Step]:
        """Loads the steps that the pass needs, and returns all of the run's unfinished steps."""
        table, run, first = self._read.store.steps, self._run.id, self.next_step
        ahead = json.decode((self._checkpoint and self._checkpoint.steps_ahead) or b"[]")

        def first_page() -> tuple[list[Step], list[Step], tuple[list[Step], int | None]]:
            return (
                table.unfinished(run),
                table.get(run, ahead),
                table.page(run, first, _STEPS_AT_ONCE, PAGE),
            )

        unfinished, named, (page, following) = await self._read(first_page)
        # An unfinished step from before the checkpoint is needed only if the checkpoint names it,
        # or if it has logged events.
        left_behind = [one for one in unfinished if one.number < first and one.first_id is not None]
        steps = [*(one for one in left_behind if one.name not in ahead), *named, *page]
        while True:
            for step in steps:
                await self.steps.add(step.for_the_handler)
                self.next_step = max(self.next_step, step.number + 1)
            if following is None:
                break
            steps, following = await self._read(table.page, run, following, _STEPS_AT_ONCE, PAGE)
        await self.steps.finish()
        return unfinished

    async def _load_log(self, first_id: int, unfinished: list[Step]) -> None:
        """Loads the run's events, except those of finished steps, which the pass does not need."""
        tail_from = self._checkpoint.tail_from if self._checkpoint else 0
        wanted = {step.name: step.first_id for step in unfinished if step.first_id is not None}
        start = max(first_id, min([tail_from, *wanted.values()]))
        async for batch in self._read.between(self._run.key, start, self._end):
            if batch.run == self._run.id:
                self.size += len(batch.data) * (batch.last_id >= tail_from)
                if batch.step is None or batch.step in wanted:
                    await self.log.add(batch.logged)
        await self.log.finish()
