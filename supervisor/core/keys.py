"""A session's key, which is "worker/name"."""

import sys


def key_of(worker: str, session: str) -> str:
    return f"{worker}/{session}"


def worker_of(key: str) -> str:
    return key.partition("/")[0]


def name_of(key: str) -> str:
    return key.partition("/")[2]


def key_range(worker: str, prefix: str) -> tuple[str, str]:
    """Returns the half-open range of the keys of a worker's sessions with this name prefix."""
    first = key_of(worker, prefix)
    stem = first.rstrip(chr(sys.maxunicode))
    following = 0xE000 if stem[-1] == "\ud7ff" else ord(stem[-1]) + 1  # surrogates can't be stored
    return first, stem[:-1] + chr(following)


def key_after(key: str) -> str:
    """Returns the lowest possible key that sorts after `key`, given that no key contains a NUL."""
    return f"{key}\1"
