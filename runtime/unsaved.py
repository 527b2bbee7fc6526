"""Notices a change to the state between two yields, at a cost that does not grow with the state."""

import time
from typing import Any

from .values import Codec, containers_in

_SLOTS = 500  # items compared at every yield
_PATIENCE = 20  # a full comparison may take one part in this many of the run's time


class StateWatch:
    """A small state is compared exactly, each time.

    Of a larger one, the outer levels and the lengths of the big containers are, and the rest is
    compared whenever events come slowly enough to pay for it.
    """

    def __init__(self, state: dict[Any, Any], codec: Codec) -> None:
        self._state = state
        self._codec = codec
        self._small: list[Any] = []
        self._big: list[Any] = []
        room, level = _SLOTS, [state]
        while level:
            opened = []
            for container in level:
                if len(container) <= room:
                    room -= len(container)
                    opened.append(container)
                else:
                    self._big.append(container)
            self._small += opened
            level = containers_in(opened)
        # Shallow copies share their items, so comparing them is a walk over pointers, in C.
        self._copies = [
            item.copy() if isinstance(item, dict | list) else item for item in self._small
        ]
        self._lengths = list(map(len, self._big))
        self._packed = codec.pack(state, "ctx.state") if self._big else None
        self._due = 0.0

    def changed(self, state: dict[Any, Any]) -> bool:
        if state is not self._state or self._small != self._copies:
            return True
        if not self._big:
            return False
        if list(map(len, self._big)) != self._lengths:
            return True
        began = time.monotonic()
        if began < self._due:
            return False
        packed = self._codec.pack(self._state, "ctx.state")
        self._due = began + (time.monotonic() - began) * _PATIENCE
        return packed != self._packed
