"""Which services start before which."""

import itertools
from collections.abc import Iterable, Mapping, Sequence


def start_after(
    needs: Mapping[str, Iterable[str]], sequences: Iterable[Sequence[Sequence[str]]]
) -> dict[str, set[str]]:
    """For each service, those that come before it.

    `needs` has no cycle. In a sequence each step comes after the one before it, except where
    that would contradict what is already settled.
    """
    after = {name: set(others) for name, others in needs.items()}
    for steps in sequences:
        for earlier, later in itertools.pairwise(steps):
            for name in later:
                after[name].update(o for o in earlier if name not in reachable(after, [o]))
    return after


def reachable(links: Mapping[str, Iterable[str]], names: Iterable[str]) -> list[str]:
    """These and all that they lead to, each after all that it leads to."""
    found: dict[str, None] = {}
    stack = [(name, False) for name in reversed(list(names))]
    while stack:
        name, expanded = stack.pop()
        if expanded:
            found[name] = None
        elif name not in found:
            stack += [(name, True), *((other, False) for other in links[name])]
    return list(found)
