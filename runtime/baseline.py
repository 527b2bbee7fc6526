"""Resets the process to how it was after loading, so that one run does not affect the next.

Each attempt gets its own copy of the context variables. The working directory, the umask and a
pending alarm are shared by the whole process, so they are restored whenever no run is executing.
"""

import contextvars
import os
import signal
import sys


class Baseline:
    """A snapshot of the process. Create it once the handler has loaded."""

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._directory = os.getcwd()  # noqa: PTH109
        os.umask(mask := os.umask(0o077))
        self._umask = mask
        self._owns_the_alarm = signal.getitimer(signal.ITIMER_REAL) != (0, 0)
        decimal = sys.modules.get("decimal")
        self._decimal = decimal and decimal.getcontext().copy()

    def context(self) -> contextvars.Context:
        context = self._context.copy()
        if self._decimal:  # a decimal context is mutated in place, so each attempt needs a copy
            context.run(sys.modules["decimal"].setcontext, self._decimal.copy())
        return context

    def restore(self) -> None:
        if not self._owns_the_alarm:
            signal.alarm(0)
        os.umask(self._umask)
        try:
            os.chdir(self._directory)
        except OSError:
            return  # the release folder was deleted, but the code that is loaded still works
