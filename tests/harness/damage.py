"""Hypothesis strategies that spoil good input, and a guard against a parser that hangs."""

import contextlib
import copy
import signal

from hypothesis import settings
from hypothesis import strategies as st

_REPEATS = 100_000  # work that grows with the square of this takes a minute or more
_HANG = 10  # seconds of this process's own CPU time, so a busy machine makes no difference

ODD_TEXT = st.text(max_size=8) | st.sampled_from(["", "\0", "\ud800", "a/b", "..", "x" * 3000])
ODD_JSON = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, -1, 1.5, 2**63, 10**30, 1e308]) | ODD_TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ODD_TEXT, inner, max_size=2),
    max_leaves=3,
)


def examples(share):
    """A test's settings for that share of the usual number, which the long run raises."""
    return settings(max_examples=round(share * settings().max_examples))


@st.composite
def stretched(draw, texts, extra=" \t\n0.a"):
    """One of the texts with a piece repeated very often, and at times a stray character after."""
    text = draw(texts)
    start = draw(st.integers(0, len(text)))
    piece = draw(st.sampled_from([*extra, text[start : start + 1], text[start : start + 2]]))
    return _Long(text[:start] + piece * _REPEATS + draw(st.sampled_from(["", "!"])) + text[start:])


@st.composite
def altered(draw, values):
    """One of the JSON values, with up to three of its parts removed, replaced or copied."""
    root = [copy.deepcopy(draw(values))]
    for _ in range(draw(st.integers(1, 3))):
        places = list(_places(root))
        holder, key = draw(st.sampled_from(places[::-1]))
        match draw(st.sampled_from(["replace", "replace", "remove", "copy"])):
            case "remove" if holder is not root:
                del holder[key]
            case "copy":
                source, name = draw(st.sampled_from(places))
                holder[key] = copy.deepcopy(source[name])
            case _:
                holder[key] = copy.deepcopy(draw(ODD_JSON))
    return root[0]


@contextlib.contextmanager
def no_hang():
    def interrupt(*_):
        raise AssertionError(f"the parser was still at work after {_HANG} s of CPU time")

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _HANG)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


class _Long(str):
    """A failure's report shows just its ends."""

    def _repr_pretty_(self, printer, _):
        printer.text(f"{self[:300]!r} ... {self[-300:]!r}")


def _places(value):
    """The container and the key of each part."""
    if isinstance(value, list | dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
