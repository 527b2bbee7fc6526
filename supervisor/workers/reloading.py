"""`run --reload`: restarts each worker whose code has changed.

A worker's processes note the files that they load, each with its stamp at that moment
(runtime/sources.py). Those files are polled, which also works on a folder that is mounted into a
container. The notes are cleared before a restart, so they are always those of the latest attempt:
if that fails, they include the file that has to be mended. If it hangs, the next change to
one of them ends it.
"""

import asyncio
import contextlib
import json
import logging
import os
from pathlib import Path

from supervisord_lite.runtime.sources import Stamp, stamp_of

from ..core.errors import Error
from ..processes.service import Service
from ..processes.tree import Tree

log = logging.getLogger("supervisord_lite")

_LOOK_EVERY = 0.2  # seconds


class Sources:
    """The files that one worker has loaded."""

    def __init__(self, notes: Path, directory: Path) -> None:
        self.notes = notes
        self._folders = {directory}
        self._loaded: set[tuple[str, Stamp]] = set()
        self._modules: set[str] | None = None  # those in its folders, while it can't load
        self._last_seen: dict[str, Stamp] = {}
        self.clear()

    def clear(self) -> None:
        self._loaded.clear()
        self._read_up_to, self._modules = 0, None
        with contextlib.suppress(OSError):
            self.notes.parent.mkdir(exist_ok=True)
            self.notes.unlink()

    def expect_new_modules(self) -> None:
        """After a failed load: what mends that may be a file that does not exist yet."""
        self._read_notes()
        self._modules = self._modules_now()

    def changed(self) -> list[str]:
        """Nothing until two looks agree, as an editor or a checkout may be halfway through."""
        self._read_notes()
        now = {path: new for path, old in self._loaded if (new := stamp_of(path)) != old}
        if self._modules is not None:
            now |= {path: stamp_of(path) for path in self._modules_now() - self._modules}
        before, self._last_seen = self._last_seen, now
        return sorted(now) if now == before else []

    def _modules_now(self) -> set[str]:
        patterns = ("[!.]*.py", "*/__init__.py")
        return {str(path) for f in self._folders for one in patterns for path in f.glob(one)}

    def _read_notes(self) -> None:
        with contextlib.suppress(OSError), self.notes.open("rb") as file:
            file.seek(self._read_up_to)
            while (line := file.readline()).endswith(b"\n"):
                self._read_up_to += len(line)
                with contextlib.suppress(ValueError, TypeError):  # cut short by a full disk
                    path, stamp = json.loads(line)
                    self._loaded.add((path, stamp and tuple(stamp)))
                    self._folders.add(Path(path).parent)


class Reloader:
    def __init__(self, folder: Path, directory: Path, commands: asyncio.Lock) -> None:
        """`folder` is for the notes, and `directory` is the one that handlers are imported from."""
        self._folder = folder
        self._directory = Path(os.path.realpath(directory))
        self._commands = commands
        self._sources: dict[str, Sources] = {}
        self._restarting: dict[str, bool] = {}  # by worker, whether that restart is still wanted

    def watch(self, worker: str) -> Path:
        """Returns the file in which its processes are to note their sources."""
        self._sources[worker] = Sources(self._folder / f"{worker}.jsonl", self._directory)
        return self._sources[worker].notes

    async def run(self, tree: Tree) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            async with self._commands, asyncio.TaskGroup() as tasks:
                while self._look(tree, tasks):  # a restart may hang, so the looking goes on
                    await asyncio.sleep(_LOOK_EVERY)

    def _look(self, tree: Tree, tasks: asyncio.TaskGroup) -> bool:
        """Restarts the workers whose code has changed. Returns True while any is restarting."""
        for worker in [one for one in tree.services.values() if one.kind == "worker"]:
            sources = self._sources[worker.name]
            if not worker.wanted:
                sources.clear()  # its next start loads whatever is there
            elif changed := sources.changed():
                if worker.name in self._restarting:
                    self._give_up_on(worker)
                else:
                    self._restarting[worker.name] = True
                    tasks.create_task(self._restart(worker, tree, changed))
        return bool(self._restarting)

    def _give_up_on(self, worker: Service) -> None:
        """Ends its restart, which is loading old code. A later look begins the next."""
        self._restarting[worker.name] = False
        for child in worker.children:
            if not child.settled.is_set():
                child.stop(0)

    async def _restart(self, worker: Service, tree: Tree, changed: list[str]) -> None:
        sources = self._sources[worker.name]
        first = Path(changed[0])
        shown = (
            first.relative_to(self._directory) if first.is_relative_to(self._directory) else first
        )
        more = f" and {len(changed) - 1} more" if changed[1:] else ""
        log.info("%s%s changed; restarting %s", shown, more, worker.name)
        sources.clear()
        try:
            await tree.restart(worker.name, now=False)
        except Error as error:
            sources.expect_new_modules()
            if self._restarting[worker.name]:
                log.error("%s", error.message)
        finally:
            del self._restarting[worker.name]
