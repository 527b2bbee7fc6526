"""Expands `${NAME}` in the configuration's strings."""

import re
from collections.abc import Mapping
from typing import Any

from .problems import DEEPEST, BadKey

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-((?:(?!\$\{)[^}])*))?\})?")


def names_in(text: str) -> set[str]:
    return {name for name, _ in _VARIABLE.findall(text) if name}


def escape(text: str) -> str:
    """Escapes the text, so that `expand` returns it unchanged."""
    return text.replace("${", "$${")


def expand(value: Any, key: str, variables: Mapping[str, str], depth: int = 0) -> Any:
    def substitute(found: re.Match[str]) -> str:
        name, default = found.groups()
        if found[0] == "$${":
            return "${"
        if name is None:
            raise BadKey(key, "write ${NAME} or ${NAME:-default}, or $${ for a literal ${")
        if default is not None:
            return variables.get(name) or default
        if name not in variables:
            raise BadKey(key, f"${{{name}}} is not set; set it, or write ${{{name}:-default}}")
        return variables[name]

    if depth > DEEPEST:
        raise BadKey(key, f"its values are nested past {DEEPEST} levels; flatten them")
    if isinstance(value, dict):
        return {
            name: expand(inner, f"{key}.{name}", variables, depth + 1)
            for name, inner in value.items()
        }
    if isinstance(value, list):
        return [expand(inner, key, variables, depth + 1) for inner in value]
    if isinstance(value, str) and "\0" in value:
        raise BadKey(key, "it holds a NUL character; remove it")
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value
