"""Finds the processes that an attempt started, and left running when it was cut short.

The kernel does not say which of a worker's runs started a process, only when that was. So each
process that began during such an attempt is a suspect. It is a *stray* if it is still there once
all the other runs that could have started it have ended.
"""

import time

from supervisord_lite.runtime.kernel import Process

from ..processes.lineage import Lineage


class Strays:
    """Tracks one worker process's suspects. Create it once the handler has loaded."""

    def __init__(self, lineage: Lineage, tag: int) -> None:
        self._lineage = lineage
        self._tag = tag
        self._from_loading = {process.pid for process in lineage.living(tag)}
        self._suspects: set[int] = set()

    def find(self, cut_short_from: float | None, running_from: float | None) -> list[Process]:
        """Returns the strays. Call it whenever attempts have ended.

        `cut_short_from` is the earliest start of the attempts that were just cut short, and
        `running_from` that of the attempts still running. Each is a monotonic time, or None if
        there are no such attempts.
        """
        if cut_short_from is None and not self._suspects:
            return []
        suspects = [
            process
            for process in self._lineage.living(self._tag)
            if process.pid not in self._from_loading
            if process.pid in self._suspects or _began_since(process, cut_short_from)
        ]
        self._suspects = {process.pid for process in suspects}
        return [process for process in suspects if not _began_since(process, running_from)]


def _began_since(process: Process, moment: float | None) -> bool:
    return moment is not None and process.may_have_started_within(time.monotonic() - moment)
