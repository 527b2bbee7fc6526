"""Records the libraries that a handler imports as it loads, so that a template can preload them.

A template imports them before any of the handler's code has run. That gives the same result only if
the handler had not configured anything for them first. So the list ends once the handler changes
the environment or the import path, or patches the standard library. Only installed packages are
listed, and never the handler's own package.
"""

import os
import re
import sys
from collections.abc import Sequence
from typing import Self

from .fork_hazards import is_patched
from .wire import Imports, Setup
lazy from .sources import is_installed

_AGENTS = f"{__package__}.agents"
# The packages that `durable` agents are built from, with their HTTP clients. Any other package may
# do anything as it is imported, so it is preloaded only if `preload` names it.
_FRAMEWORKS = re.compile(
    r"(langchain|langgraph|pydantic)(_\w+)?|agents|anthropic|langsmith|openai"
    r"|(httpx|httpcore)2?|anyio|h11|h2|hpack|hyperframe|truststore"
)


class ImportWatch:
    """A context manager that installs itself as an import hook, only to observe each import."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._began: list[str] = []
        self._change: str | None = None
        self._began_before_change = 0

    def __enter__(self) -> Self:
        self._variables, self._path = dict(_variables()), list(sys.path)
        if self._setup.preload != ():
            sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        self._began.append(name)
        self._change = self._change or self._find_change()
        if not self._change:
            self._began_before_change = len(self._began)

    def imports(self) -> Imports:
        """Returns the imports to preload: those from `preload`'s packages or agent frameworks."""
        early = self._began[: self._began_before_change]
        late = self._began[self._began_before_change :]
        first_late = next(filter(self._is_wanted, late), None)
        left_out = first_late and f"it {self._change} before it imports {first_late}"
        return Imports(list(filter(self._is_wanted, dict.fromkeys(early))), left_out)

    def _find_change(self) -> str | None:
        if _variables() != self._variables:
            return "changes os.environ"
        if sys.path != self._path:
            return "changes sys.path"
        return "patches the standard library" if is_patched() else None

    def _is_wanted(self, name: str) -> bool:
        if not (module := sys.modules.get(name)):
            return False  # the import was tried, but the module did not load
        is_agent = f"{_AGENTS}.turn" in sys.modules  # every framework's module imports this one
        if is_agent and _is_inside(name, _AGENTS):
            return True
        package = name.partition(".")[0]
        is_framework = is_agent and _FRAMEWORKS.fullmatch(package)
        if not is_framework and not any(_is_inside(name, one) for one in self._setup.preload or ()):
            return False
        own_package = self._setup.handler.replace(":", ".").partition(".")[0]
        return package != own_package and is_installed(str(getattr(module, "__file__", "")))


def _is_inside(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _variables() -> dict[bytes, bytes]:
    """Returns the dict behind `os.environ`, which is many times quicker to compare."""
    return getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]
