"""Notices any change to the state between two yields, however deep it is.

The watch lists every dict and list in the state, and every object that they hold. If they still
hold the very same objects, nothing has changed. So a check compares pointers, and its cost follows
the number of items in the state and not their size.
"""

from itertools import chain
from operator import is_
from typing import Any

from ..values import Codec, containers_in


class StateWatch:
    def __init__(self, state: dict[Any, Any], codec: Codec) -> None:
        self._codec = codec
        self._watch(state)

    def changed(self, state: dict[Any, Any]) -> bool:
        lengths, items = self._contents(state)
        if lengths != self._lengths:
            return True
        if all(map(is_, items, self._items, strict=True)):
            return False
        # Something was assigned, which is no change if the value is the same as before.
        replaced = [pair for pair in zip(items, self._items, strict=True) if not is_(*pair)]
        if any(self._pack(new) != self._pack(old) for new, old in replaced):
            return True
        self._watch(state)
        return False

    def _watch(self, state: dict[Any, Any]) -> None:
        found: dict[int, Any] = {}
        level = [state]
        while level := list({id(one): one for one in level if id(one) not in found}.values()):
            found.update((id(one), one) for one in level)
            level = containers_in(level)
        self._containers = list(found.values())
        self._dicts = [one for one in self._containers if isinstance(one, dict)]
        self._lengths, self._items = self._contents(state)

    def _contents(self, state: dict[Any, Any]) -> tuple[list[int], list[Any]]:
        """The length of each watched container, and all that they hold now."""
        items_and_keys = chain.from_iterable(self._containers)
        values = chain.from_iterable(map(dict.values, self._dicts))
        return list(map(len, self._containers)), [state, *items_and_keys, *values]

    def _pack(self, value: Any) -> bytes:
        return self._codec.pack(value, "ctx.state")
