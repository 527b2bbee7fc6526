"""`run --reload`: restarts each worker whose code has changed.

A worker's processes append each file that they load to a notes file, with a stamp that changes when
the file does (runtime/sources.py). The supervisor polls those files, which also works on a folder
that is mounted into a container.

The notes are cleared before a restart, so they always describe the latest attempt to load. If that
attempt fails, they include the file that has to be fixed. If it hangs, the next change to one of
the files ends it.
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

_POLL_EVERY = 0.2  # seconds


class Sources:
    """The files that one worker has loaded."""

    def __init__(self, notes: Path, directory: Path) -> None:
        self.notes = notes
        self._folders = {directory}
        self._loaded: set[tuple[str, Stamp]] = set()
        # After a failed load, the module files that were in the worker's folders then.
        self._modules: set[str] | None = None
        self._last_seen: dict[str, Stamp] = {}
        self.clear()

    def clear(self) -> None:
        self._loaded.clear()
        self._read_up_to, self._modules = 0, None
        with contextlib.suppress(OSError):
            self.notes.parent.mkdir(exist_ok=True)
            self.notes.unlink()

    def expect_new_modules(self) -> None:
        """Also watches for new modules, because the fix for a failed load may be a new file."""
        self._read_notes()
        self._modules = self._modules_now()

    def changed(self) -> list[str]:
        """Returns the changed files, once two polls in a row agree on them.

        An editor or a checkout may be halfway through its changes at any one poll.
        """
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
                with contextlib.suppress(ValueError, TypeError):  # a full disk may truncate a line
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
        """Starts watching a worker. Returns the file in which its processes list their sources."""
        self._sources[worker] = Sources(self._folder / f"{worker}.jsonl", self._directory)
        return self._sources[worker].notes

    async def run(self, tree: Tree) -> None:
        while True:
            await asyncio.sleep(_POLL_EVERY)
            async with self._commands, asyncio.TaskGroup() as tasks:
                while self._poll(tree, tasks):  # keep polling, because a restart may hang
                    await asyncio.sleep(_POLL_EVERY)

    def _poll(self, tree: Tree, tasks: asyncio.TaskGroup) -> bool:
        """Restarts the workers whose code has changed. Returns True while any is restarting."""
        for worker in [one for one in tree.services.values() if one.kind == "worker"]:
            sources = self._sources[worker.name]
            if not worker.wanted:
                sources.clear()  # the worker's next start loads the current code anyway
            elif changed := sources.changed():
                if worker.name in self._restarting:
                    self._abort_restart(worker)
                else:
                    self._restarting[worker.name] = True
                    tasks.create_task(self._restart(worker, tree, changed))
        return bool(self._restarting)

    def _abort_restart(self, worker: Service) -> None:
        """Aborts a restart that is loading outdated code. A later poll starts a new one."""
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
