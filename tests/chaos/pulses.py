"""Follows the file in which handlers leave their signs of life."""

from harness import wait_for

from .history import Fault, Pulse
from .inside.notes import LAPSE


def whole_lines(text):
    """Returns the lines that handlers have appended, without any that a kill cut short."""
    return [line.rpartition("\0")[2] for line in text.decode().split("\n")[:-1]]


class Pulses:
    def __init__(self, path, history):
        path.touch()
        self.path = path
        self._history = history
        self._offset = 0
        self._runs = set()  # all that have begun
        self._latest = {}  # of each session with an attempt under way

    def catch_up(self):
        with self.path.open("rb") as file:
            file.seek(self._offset)
            text = file.read()
        text = text[: text.rfind(b"\n") + 1]
        self._offset += len(text)
        for line in whole_lines(text):
            if line == LAPSE:
                self._history.lapses.append(len(self._history.pulses))
                continue
            session, run, attempt, pid, birth, sign = line.split()
            pulse = Pulse(session, run, attempt, int(pid), sign, int(birth))
            if pulse != self._latest.pop(session, None):
                self._history.pulses.append(pulse)
            if sign in ("step", "lingering"):
                self._runs.add(run)
                self._latest[session] = pulse

    def count(self):
        self.catch_up()
        return len(self._history.pulses)

    def since(self, place):
        return self._history.pulses[place : self.count()]

    def note_fault(self, kind, began):
        self._history.faults.append(Fault(kind, began, self.count()))

    def attempts(self):
        """The latest pulse of each session that was inside a handler when last heard of."""
        self.catch_up()
        return list(self._latest.values())

    def wait_for_new_runs(self, count):
        self.catch_up()
        enough = len(self._runs) + count
        wait_for(lambda: self.catch_up() or len(self._runs) >= enough, 90, "new runs to begin")

    def busy(self):
        return sorted({pulse.pid for pulse in self.attempts()})

    def forget(self, pid):
        self._latest = {name: last for name, last in self._latest.items() if last.pid != pid}
