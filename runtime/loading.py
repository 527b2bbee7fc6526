"""Imports a handler, after the fork, and makes it callable."""

import importlib
import inspect
import os
import sys
import time
from functools import partial, reduce
from pathlib import Path
from typing import Any

from .attempt import Handler
from .wire import Setup


def find(setup: Setup) -> Any:
    """Takes on the worker's folder and environment, and imports what `setup.handler` names."""
    os.chdir(setup.directory)
    os.environ.update(setup.env)
    extra = setup.env.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [setup.directory, *filter(None, extra)]
    module, _, attributes = setup.handler.partition(":")
    known = set(sys.modules)
    try:
        found = reduce(getattr, attributes.split("."), importlib.import_module(module))
    finally:
        _drop_young_bytecode(set(sys.modules) - known)
    if not callable(found):
        raise TypeError(f"{setup.handler} has type {type(found).__name__}, and can't be called")
    if setup.options and not inspect.isclass(found):
        raise TypeError(f"{setup.handler} is not a class, so it can't take `options`")
    if not inspect.isclass(found):
        _check_signature(found)
    return found


def build(found: Any, options: dict[str, Any]) -> Handler:
    handler: Handler = found
    if inspect.isclass(handler):
        handler = found(**options)
    _check_signature(handler)
    return handler


def is_async(handler: Handler) -> bool:
    while isinstance(handler, partial):
        handler = handler.func
    return any(
        inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        for function in (handler, inspect.unwrap(handler), type(handler).__call__)
    )


def _check_signature(handler: Any) -> None:
    try:
        inspect.signature(handler, follow_wrapped=False).bind("ctx", "message")
    except TypeError as error:
        raise TypeError(f"a handler is called as handler(ctx, message): {error}") from None


def _drop_young_bytecode(modules: set[str]) -> None:
    """Bytecode is checked by size and whole seconds, so it would hide an edit made just now."""
    recently = time.time() - 2
    for name in modules:
        spec = vars(sys.modules[name]).get("__spec__") if name in sys.modules else None
        try:
            if spec and spec.cached and Path(spec.origin).stat().st_mtime > recently:
                Path(spec.cached).unlink()
        except OSError:
            continue
