"""Python imports this at start-up. It sets a node's wall clock wrong, and may plant a bug."""

import gc
import os
import signal
import sys
import time
lazy import logging

lazy import notes

_skew = int(os.environ.get("CHAOS_SKEW", "0"))
_time_ns = time.time_ns
time.time_ns = lambda: _time_ns() + _skew * 10**9
time.time = lambda: time.time_ns() / 10**9


def _note_a_lapse(record):
    if "could not renew its lease" in str(record.msg):
        notes.append("CHAOS_PULSES", notes.LAPSE)
    return True


if sys.orig_argv[-1] == "run":
    signal.signal(signal.SIGURG, lambda *_: gc.collect())  # for the census
    logging.getLogger("supervisord_lite").addFilter(_note_a_lapse)

if _bug := os.environ.get("CHAOS_BUG"):
    import bugs

    getattr(bugs, _bug)()
