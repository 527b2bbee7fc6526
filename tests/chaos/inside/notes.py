"""What handlers write down for the checker, in files that all nodes share."""

import functools
import json
import os
import time

LAPSE = "lapse"  # what a supervisor writes among the pulses when it has lost its lease


def note(ctx, subject, what, value=None):
    """Its time is the machine's monotonic clock, which the harness reads too."""
    append("CHAOS_NOTES", json.dumps([subject, what, time.monotonic(), value, ctx.run]))


def append(variable, line):
    """In one write, so the file's order is the true one.

    A kill can still cut a write short at a page boundary, so a NUL marks where each line begins.
    """
    os.write(_opened(variable), f"\0{line}\n".encode())


def noise():
    return int.from_bytes(os.urandom(3))


@functools.cache
def _opened(variable):
    return os.open(os.environ[variable], os.O_WRONLY | os.O_APPEND)
