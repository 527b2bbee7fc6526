"""Imports a handler, after the fork, and makes it callable."""

import asyncio
import contextlib
import importlib
import inspect
import os
import sys
import time
from annotationlib import Format
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial, reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import uvloop

from .attempt import Handler
from .fork_hazards import reseed
from .models import message_decoder
from .streaming import own_loop
from .wakers import run_now
from .wire import Setup
lazy from . import sources

_TASK = asyncio.Task
_links: dict[str, str] | None = None  # set by the first `enter` in this process or its template


def load(setup: Setup) -> tuple[Handler, asyncio.AbstractEventLoop | None]:
    """Returns the handler and, if it is async, the event loop that it was built on and runs on."""
    found = find(setup)
    loop = _event_loop() if _runs_on_a_loop(found) else None
    handler = build(found, setup.options)
    _check_asyncio(handler.call)
    return handler, _event_loop(loop) if handler.is_async else None


def enter(setup: Setup) -> dict[str, str]:
    """Switches this process to the worker's directory, environment and import path.

    Returns the real path of each entry of the import path. A process that was forked from a
    template has inherited all of this, with any changes by the preloaded modules, and only sets its
    own `identity` variables.
    """
    global _links
    if _links is None:
        _links = _enter(setup)
    else:
        reseed()
    os.environ.update(setup.identity)
    return _links


def _enter(setup: Setup) -> dict[str, str]:
    os.chdir(setup.directory)
    if setup.umask is not None:
        os.umask(setup.umask)
    os.environ.update(setup.env, PWD=setup.directory)
    extra = filter(None, setup.env.get("PYTHONPATH", "").split(os.pathsep))
    # With links resolved, a later import still comes from the release that this process began with.
    sys.path[:] = resolved(given := [setup.directory, *extra, *sys.path])
    sys.argv[:] = [setup.handler.partition(":")[0]]  # a module may parse sys.argv as it is imported
    if setup.source_notes:
        sources.note_in(setup.source_notes)
    paths = zip(given, sys.path, strict=True)
    return {str(Path(entry).absolute()): real for entry, real in paths if Path(entry).exists()}


def import_modules(names: Sequence[str], directory: str) -> None:
    known = set(sys.modules)
    try:
        for name in names:
            _check_no_clash(name.partition(".")[0], directory)
            importlib.import_module(name)
    finally:
        _drop_recent_bytecode(set(sys.modules) - known)


def find(setup: Setup) -> Any:
    """Imports the modules in `preload`, and then returns the object that `setup.handler` names."""
    module, _, attributes = setup.handler.partition(":")
    import_modules([*(setup.preload or ()), module], setup.directory)
    found = reduce(getattr, attributes.split("."), sys.modules[module])
    if not callable(found):
        raise TypeError(f"{setup.handler} has type {type(found).__name__}, and can't be called")
    if setup.options and not inspect.isclass(found):
        raise TypeError(f"{setup.handler} is not a class, so it can't take `options`")
    if inspect.isclass(found):
        if not any("__call__" in vars(base) for base in found.__mro__):
            raise TypeError(f"{setup.handler} needs a method __call__(self, ctx, message)")
        # Check `__init__`, since the class's own signature may be narrower, as in pydantic.
        _check_call(
            f"`options` don't fit {setup.handler}", found.__init__, ("self",), setup.options
        )
    else:
        _check_signature(found)
    _check_asyncio(found)
    return found


def resolved(import_path: list[str]) -> list[str]:
    """Resolves symlinks. An entry that is not a file is kept, as an import hook may use it."""
    return [os.path.realpath(entry) if Path(entry).exists() else entry for entry in import_path]


def build(found: Any, options: dict[str, Any]) -> Handler:
    call: Any = found(**options) if inspect.isclass(found) else found
    _check_signature(call)
    instance, decode = call if inspect.isclass(found) else None, message_decoder(call)
    is_async = _runs_on_a_loop(call)
    if is_async and not any(map(_is_async, _call_targets(call))):
        call = _called_in_a_thread(call)
    return Handler(call, decode, is_async, instance)


@contextlib.asynccontextmanager
async def entered(handler: Handler) -> AsyncIterator[None]:
    """Enters and exits the handler's instance, if that is a context manager."""
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(handler.instance, contextlib.AbstractAsyncContextManager):
            await stack.enter_async_context(handler.instance)
        elif isinstance(handler.instance, contextlib.AbstractContextManager):
            stack.enter_context(handler.instance)
        yield


@contextlib.contextmanager
def entered_by_blocking(handler: Handler) -> Iterator[None]:
    """`entered` for a sync handler.

    An async context manager runs on the loop of its async steps.
    """
    is_async = isinstance(handler.instance, contextlib.AbstractAsyncContextManager)
    run: Callable[[Any], Any] = own_loop().run_until_complete if is_async else run_now
    manager = entered(handler)
    run(manager.__aenter__())
    yield
    run(manager.__aexit__(None, None, None))


def _runs_on_a_loop(found: Any) -> bool:
    """Whether the handler is async, even behind a sync decorator."""
    targets = [found.__call__] if inspect.isclass(found) else _call_targets(found)
    return any(_is_async(target) or _is_async(inspect.unwrap(target)) for target in targets)


def _check_asyncio(found: Any) -> None:
    if "nest_asyncio" in sys.modules and asyncio.Task is not _TASK and _runs_on_a_loop(found):
        raise RuntimeError(
            "nest_asyncio.apply() breaks timeouts, task groups and cancels on this Python; "
            "use the nest-asyncio2 package in its place, or make the handler a plain function"
        )


def _event_loop(earlier: asyncio.AbstractEventLoop | None = None) -> asyncio.AbstractEventLoop:
    """Returns the event loop that the handler's code has set, or else sets and returns our own.

    `earlier` is our loop from before, which a call of `asyncio.run` in that code may have unset.
    """
    with contextlib.suppress(RuntimeError):
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    # nest_asyncio and its forks can patch only the standard library's loop.
    library = asyncio if any(name.startswith("nest_asyncio") for name in sys.modules) else uvloop
    loop = earlier if earlier and not earlier.is_closed() else library.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _check_no_clash(name: str, directory: str) -> None:
    own = PathFinder.find_spec(name, [directory]) if name in sys.modules else None
    if own and own.origin and own.origin != getattr(sys.modules[name], "__file__", None):
        raise ImportError(f"{own.origin} has the name of a module that is in use; rename it")


def _call_targets(handler: Any) -> tuple[Any, Any]:
    """Returns the handler and its type's `__call__`, since either may be the async function."""
    while isinstance(handler, partial):
        handler = handler.func
    return handler, type(handler).__call__


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _called_in_a_thread(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an async handler that has a sync decorator, so the decorator is called in a thread.

    Such a decorator may return the coroutine, or may block while it runs the coroutine itself.
    """

    async def handler(ctx: Any, message: Any) -> Any:
        output = await asyncio.to_thread(wrapper, ctx, message)
        return await output if inspect.isawaitable(output) else output

    return handler


def _check_signature(handler: Any) -> None:
    _check_call("a handler is called as handler(ctx, message)", handler, ("ctx", "message"), {})


def _check_call(problem: str, target: Any, args: tuple[str, ...], options: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(
            target, follow_wrapped=False, annotation_format=Format.FORWARDREF
        )
    except ValueError:
        return  # compiled code may have no signature
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        raise TypeError(f"{problem}: {error}") from None


def namespace_of(name: str) -> dict[str, Any]:
    """Returns the globals of an entry in `sys.modules`, without making a lazy module load.

    An entry that is not a module, such as the None that blocks an import, has none.
    """
    if not issubclass(type(module := sys.modules.get(name)), ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def _drop_recent_bytecode(modules: set[str]) -> None:
    """Deletes the cached bytecode of modules whose source has only just been modified.

    Python checks a cache by the source's size and its mtime in whole seconds, so it would miss
    another edit within the same second.
    """
    recently = time.time() - 2
    for name in modules:
        spec = namespace_of(name).get("__spec__")
        try:
            if spec and spec.cached and Path(spec.origin).stat().st_mtime > recently:
                Path(spec.cached).unlink()
        except OSError:
            continue
