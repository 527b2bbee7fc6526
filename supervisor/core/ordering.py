"""Which services start before which."""

import itertools
from collections.abc import Iterable, Mapping, Sequence


def start_after(
    needs: Mapping[str, Iterable[str]], sequences: Iterable[Sequence[Sequence[str]]]
) -> dict[str, set[str]]:
    """Returns, for each service, the services that must start before it.

    `needs` maps each service to its dependencies, and has no cycle. Each of `sequences` is an
    ordered group, as a list of steps that each hold some services. A step starts after the step
    before it, except where that would contradict a dependency or an earlier ordering.
    """
    after = {name: set(others) for name, others in needs.items()}
    for steps in sequences:
        for earlier, later in itertools.pairwise(steps):
            for name in later:
                after[name].update(o for o in earlier if name not in reachable(after, [o]))
    return after


def reachable(links: Mapping[str, Iterable[str]], names: Iterable[str]) -> list[str]:
    """Returns `names` and every name that is reachable from them through `links`.

    The order is topological: each name comes after all the names that it links to.
    """
    found: dict[str, None] = {}
    stack = [(name, False) for name in reversed(list(names))]
    while stack:
        name, expanded = stack.pop()
        if expanded:
            found[name] = None
        elif name not in found:
            stack += [(name, True), *((other, False) for other in links[name])]
    return list(found)
