"""One running supervisor: puts its parts together, and takes them apart in the reverse order."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from .config import Config, Worker, load
from .config.releases import beside_the_link
from .core.errors import ConfigError, StartError, Unavailable, stopping
from .folder import StateFolder, resolve_state_dir
from .processes import sampler
from .processes.lineage import Lineage
from .processes.service import Host, Service
from .processes.tree import Tree
from .schedules import Schedules, changes, declaration
from .store.note import Note
from .upkeep import Upkeep
lazy from .sessions.engine import Engine
lazy from .sessions.service import Sessions
lazy from .storage import open_store
lazy from .workers.forkserver import Forkservers
lazy from .workers.reloading import Reloader
lazy from .workers.service import WorkerService

log = logging.getLogger("supervisord_lite")


class Listening(NamedTuple):
    url: str
    sign_in_link: Callable[[], str]  # makes a new sign-in link for the dashboard


#: A server for a node's clients. It runs for as long as its context manager is open.
type Frontend = Callable[[Node], AbstractAsyncContextManager[Listening | None]]


class Frontends(NamedTuple):
    control: Frontend
    local_http: Frontend  # on a socket in the state folder
    http: Frontend


class Node:
    """Owns the state folder, the tree of services, the session engine and the frontends.

    A node that only runs programs never imports the session engine or a web server.
    """

    def __init__(self, config: Config, frontends: Frontends, *, is_init: bool) -> None:
        """`is_init` means that the node is PID 1 of a container.

        A spent restart budget then stops the node by default, so the container's manager can act.
        """
        self.config = config
        self.folder = StateFolder(config.state_dir)
        self.started_at = time.monotonic()
        self.token: str | None = None
        self.scoped_tokens = config.tokens
        self.failure: str | None = None  # why the node is stopping itself, if it is
        self.should_stop = asyncio.Event()
        self.stopping = False
        # True if the settings name a PostgreSQL store, or `store copy` has moved the store there.
        self.on_postgres = False
        self.commands = asyncio.Lock()  # one start, restart or reload at a time
        self.schedules = Schedules(self._spawn)
        self._frontends = frontends
        self._is_init = is_init
        self._serves_http = False
        self._listening: Listening | None = None
        self._engine: Engine | None = None
        self._sessions: Sessions | None = None
        self._forkservers: Forkservers | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._serving = AsyncExitStack()
        self._resources = AsyncExitStack()
        self._tree: Tree | None = None
        self._reloader: Reloader | None = None

    @property
    def tree(self) -> Tree:
        if self._tree is None:
            raise Unavailable("not_running", "the supervisor is not running; use `async with`")
        return self._tree

    @property
    def sessions(self) -> Sessions:
        if self._sessions is None:
            state = "is not running; use `async with`" if self.config.workers else "has no worker"
            raise Unavailable("not_running", f"the supervisor {state}")
        return self._sessions

    @property
    def url(self) -> str | None:
        return self._listening.url if self._listening else None

    def sign_in_link(self) -> str | None:
        return self._listening.sign_in_link() if self._listening else None

    def check_running(self) -> None:
        if self.stopping:
            raise stopping()

    async def start(self, *, watch_code: bool = False) -> None:
        """Returns once the node accepts messages. Its processes may still be starting.

        With `watch_code`, the node restarts each worker whose code changes.
        """
        await self.commands.acquire()  # a SIGHUP could otherwise start a reload at any time
        try:
            _check_sigchld(self.config)
            settings, identity = self.config.settings, self._lock_folder()
            move = Note(self.folder.path).move
            self.on_postgres = bool(settings.store or move)
            # Load the file again, so that the note's URL is treated as a secret too.
            if move and move.url and not settings.store:
                self.config = load(self.config.path, move.url)
            self._lineage = Lineage(identity, self.folder.register, leased=self.on_postgres)
            self._resources.callback(self._lineage.close)
            await self._lineage.kill_leftovers()
            self._spawn(self._lineage.guard())
            self._load_tokens(self.config)
            await self._open_sessions(self.config)
            if watch_code:
                self._reloader = Reloader(
                    self.folder.path / "sources", self.config.directory, self.commands
                )
            self._tree = Tree(
                self.config,
                self.folder,
                self._lineage,
                self._make_worker,
                self._fail,
                exits_by_default=self._is_init,
            )
            await self._upkeep.serve(self.folder.socket, partial(self._frontends.control, self))
            await self._listen()
            self.tree.start([n for n, service in self.config.services.items() if service.autostart])
            self.schedules.configure(self.config, self.folder, self.tree, self._engine)
            self._spawn(self._upkeep.run())
            if self._reloader:
                self._spawn(self._reloader.run(self.tree))
            self._spawn(sampler.record_usage(self.tree, self._lineage))
            self._spawn(sampler.enforce_memory(self.tree, self._lineage))
        except BaseException:
            await self.stop(now=True)
            raise
        finally:
            self.commands.release()

    async def stop(self, *, now: bool = False) -> None:
        """Refuses new work, and gives the runs in progress `stop.timeout` to end.

        Runs that have not ended by then stay in the store for the next start.
        """
        self.stopping = True
        self.schedules.close()
        try:
            if self._engine:
                self._engine.refuse_new_work()
            await self.stop_processes(now=now)
        finally:
            await self.stop_processes(now=True)  # even if the graceful stop was cancelled
            async with self._resources, self._serving:
                self._resources.push_async_callback(self._end_tasks)
                if self._engine:
                    await self._engine.stop()
                if self._tree:
                    await asyncio.gather(*(s.history.save() for s in self.tree.services.values()))

    async def stop_processes(self, *, now: bool) -> None:
        if self._tree:
            await self._tree.close(now=now)

    async def restart(self, *names: str, now: bool = False) -> None:
        """Returns once the new processes of those workers, programs and groups are ready."""
        async with self.commands:
            self.check_running()
            await self.tree.restart(*names, now=now)

    async def reload(self) -> dict[str, list[str]]:
        """Applies the changes in the configuration file. An invalid file changes nothing."""
        async with self.commands:
            self.check_running()
            config = load(self.config.path, self.config.moved_to)
            for key in config.settings.__struct_fields__:
                is_changed = getattr(config.settings, key) != getattr(self.config.settings, key)
                if is_changed and key != "token":
                    problem = "this can't change in a reload; restart the supervisor"
                    raise ConfigError(f"{config.path}: supervisor.{key}: {problem}")
            _check_sigchld(config)
            await self._open_sessions(config)  # first, because this step can fail
            self._load_tokens(config)  # before workers are stopped, which is slow
            removed = await self.tree.remove_missing(config)
            self.check_running()
            if self._engine:
                self._engine.configure(config.workers)
            self.schedules.configure(config, self.folder, self.tree, self._engine)
            of_schedules, self.config = changes(self.config, config), config
            try:
                of_services = await self.tree.reload(config, removed)
                return {what: names + of_schedules[what] for what, names in of_services.items()}
            finally:
                await self._listen()

    def _load_tokens(self, config: Config) -> None:
        given, kept = config.settings.token, self._upkeep.token
        self._upkeep.token = self.folder.own_token(kept) if given is True else None
        self.token = self._upkeep.token if isinstance(given, bool) else given
        self.scoped_tokens = config.tokens

    def _lock_folder(self) -> str:
        """Locks the state folder, and returns the lock file's identity."""
        state_dir = self.config.state_dir
        lasting = beside_the_link(self.config.directory, state_dir)
        self.folder = StateFolder(resolve_state_dir(state_dir, lasting))
        identity = self._resources.enter_context(self.folder.locked())
        self._upkeep = Upkeep(self.folder, state_dir if self.folder.path == lasting else None)
        self._serving.push_async_callback(self._upkeep.close)
        return identity

    async def _open_sessions(self, config: Config) -> None:
        if not self._sessions and (config.workers or config.listen):
            if not self._forkservers:
                self._forkservers = Forkservers(self._lineage)
                self._resources.callback(self._forkservers.close)
            # Start the forkservers first, so they load while this process imports the engine.
            for worker in config.workers.values():
                if worker.processes and worker.autostart:
                    with suppress(OSError):  # the worker's launch reports the error
                        self._forkservers.for_env(worker.env).warm_up()

            with ExitStack() as opened:  # the node outlives a reload that fails here
                store = await asyncio.to_thread(open_store, config.settings, self.folder)
                opened.callback(store.close)
                engine = Engine(
                    store, config.settings, self.folder.spool, self._lineage.kill_workers_at
                )
                opened.callback(engine.read.close)
                engine.configure(config.workers)
                engine.lease.schedules = declaration(config)
                await engine.start(self._spawn)
                self._resources.enter_context(opened.pop_all())
            self._engine, self._sessions = engine, Sessions(engine)

    async def _listen(self) -> None:
        if self._sessions and not self._serves_http:
            self._listening = await self._serving.enter_async_context(self._frontends.http(self))
            local = partial(self._frontends.local_http, self)
            await self._upkeep.serve(self.folder.http_socket, local)
            self._serves_http = True

    def _make_worker(self, name: str, config: Worker, host: Host) -> Service:
        assert self._engine and self._forkservers
        notes = self._reloader.watch(name) if self._reloader else None
        return WorkerService(name, config, host, self._engine, self._forkservers, notes)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a background task that the node can't do without.

        If the task raises, the node stops, and its next start recovers as it would after a kill.
        """

        def ended(task: asyncio.Task[None]) -> None:
            if task.cancelled() or not (error := task.exception()):
                return
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, StartError):  # as when another node has upgraded the store
                self._fail(error.message)
            else:
                log.critical("internal error", exc_info=error)
                self._fail(f"internal error: {error!r}")

        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task

    def _fail(self, why: str) -> None:
        self.failure = self.failure or why
        self.should_stop.set()

    async def _end_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def _check_sigchld(config: Config) -> None:
    if config.programs and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        raise StartError(
            "this application ignores SIGCHLD, so a program that crashes would seem to have "
            "succeeded; call signal.signal(signal.SIGCHLD, signal.SIG_DFL) before starting the node"
        )
