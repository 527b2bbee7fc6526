"""A long job that writes a file, and goes on from its last checkpoint after a crash."""

import math
import os
from pathlib import Path

from supervisord_lite.runtime import Event

STEP = 20_000


def primes(ctx, message):
    """Takes {"below": 1000000}, and attaches the primes below that as primes.txt."""
    below = (message or {}).get("below", 1_000_000)
    start, size, count = ctx.progress or (2, 0, 0)
    # A run may move to another machine, so with several nodes this must be a shared folder.
    path = Path(f"{ctx.run}.part")
    with path.open("ab") as file:
        file.truncate(size)  # whatever came after the checkpoint is done again
        for first in range(start, below, STEP):
            end = min(first + STEP, below)
            found = [n for n in range(first, end) if is_prime(n)]
            size += file.write(b"".join(b"%d\n" % n for n in found))
            count += len(found)
            file.flush()
            os.fsync(file.fileno())  # the file must never be behind the checkpoint
            yield Event({"checked": end, "found": count}, "progress", checkpoint=(end, size, count))
    ctx.attach(path, "primes.txt")
    ctx.send("tidy", "parts", path.name)  # sent with `done`, after which no retry needs the file
    return count


def tidy(ctx, name):
    Path(Path(name).name).with_suffix(".part").unlink(missing_ok=True)


def is_prime(n):
    return all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
